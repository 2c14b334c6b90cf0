"""What the simulated GPU's ledger holds for one training step, of four layers and four micro-batches."""

import collections
import functools
import itertools
import pickle

from nemo_kd import record
from nemo_kd.verification.check import arguments_for, planned, train_quietly, write_inputs
from tests.simulation import simulated_gpus
from tests.simulation.card import gpu


def _note_the_second_step(folder):
    """The first makes what later ones reuse."""
    from nemo_kd.jobs.train.loop import Loop

    start = Loop.on_train_batch_start

    def note(loop, trainer, *more):
        if trainer.global_step == 2:
            (folder / f"ledger_{trainer.global_rank}").write_bytes(pickle.dumps(gpu.ledger))
        gpu.ledger.clear()
        start(loop, trainer, *more)

    Loop.on_train_batch_start = note


def ledger_of_a_step(case, folder, *on_start):
    """As {kind: {what and where: count}}, each kind from the rank that has most of it."""
    write_inputs(case, folder)
    keys = ["trainer.max_steps=3", "trainer.val_check_interval=9", "optim.lr=1e-3", "optim.clip_grad=1"]
    with simulated_gpus(functools.partial(_note_the_second_step, folder), *on_start):
        if "teacher.logits" in case.overrides:
            keys.append(f"teacher.logits={folder / 'logits'}")
            assert record.main([*arguments_for(case, folder), *keys]) == 0
        train_quietly(planned([*arguments_for(case, folder), *keys], case.ranks), case.ranks)
    ledger = collections.defaultdict(collections.Counter)
    for file, kind in itertools.product(folder.glob("ledger_*"), ("wait", "copy", "kernel")):
        entries = pickle.loads(file.read_bytes()).items()
        own = collections.Counter({f"{what} in {where}": count for (of, what, where), count in entries if of == kind})
        ledger[kind] = max(ledger[kind], own, key=collections.Counter.total)
    return ledger


def assert_within_budget(ledger, waits, copies):
    assert ledger["wait"].total() == waits, f"The host waits for: {dict(ledger['wait'])}"
    assert ledger["copy"].total() == copies, f"The copies are: {dict(ledger['copy'])}"
