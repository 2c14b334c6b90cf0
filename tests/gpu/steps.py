"""What the simulated GPU's ledger holds for one training step, of four layers and four micro-batches."""

import collections
import functools
import pickle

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
    """The last rank's, as {kind: {what and where: count}}."""
    write_inputs(case, folder)
    keys = ["trainer.max_steps=3", "trainer.val_check_interval=9", "optim.lr=1e-3", "optim.clip_grad=1"]
    with simulated_gpus(functools.partial(_note_the_second_step, folder), *on_start):
        train_quietly(planned([*arguments_for(case, folder), *keys], case.ranks), case.ranks)
    ledger = collections.defaultdict(collections.Counter)
    for (kind, what, where), count in pickle.loads((folder / f"ledger_{case.ranks - 1}").read_bytes()).items():
        ledger[kind][f"{what} in {where}"] = count
    return ledger


def assert_within_budget(ledger, waits, copies):
    assert ledger["wait"].total() == waits, f"The host waits for: {dict(ledger['wait'])}"
    assert ledger["copy"].total() == copies, f"The copies are: {dict(ledger['copy'])}"
