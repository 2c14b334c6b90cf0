"""The jobs that only run models forward: `record` and `evaluate`."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nemo_kd.checkpoints.tokenizer import copy_tokenizer
from nemo_kd.config.layout import rank_problems
from nemo_kd.config.models import StudentConfig, TeacherConfig
from nemo_kd.config.objective import BalancerConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import PreparedData
from nemo_kd.data.recording import MANIFEST, TOKENIZER, Recording
from nemo_kd.errors import UserError
from nemo_kd.files import cached_folder, write_text
from nemo_kd.runs import inputs
from nemo_kd.runs.placement import Placement
from nemo_kd.runs.plan import Plan, make_plan, uses_gpu
from nemo_kd.runs.ranks import Rank, Ranks, warm_up
from nemo_kd.runs.work import ForwardWork

log = logging.getLogger(__name__)


def evaluate(config: RunConfig, placement: Placement) -> dict[str, float]:
    """A validation of `student.path`, as a run would make it."""
    warm_up(uses_gpu(config))
    plan = make_plan(config, list(rank_problems(config, placement.world_size)), trains=False)
    work = inputs.forward_work(plan, inputs.prepared_data(plan), plan.student_source)
    return _on_ranks("evaluate", work, placement, print)


def record(config: RunConfig, placement: Placement) -> None:
    no_student = {"student": StudentConfig(path=config.student.path, tokenizer=config.student.tokenizer)}
    live = config.model_copy(update=no_student | {"teacher": config.teacher.model_copy(update={"logits": None})})
    plan = make_plan(live, list(rank_problems(config, placement.world_size)), trains=False)
    data = inputs.prepared_data(plan)  # a student has a say in the tokenizer, if one is named
    log.info("%s", data.summary())
    assert plan.teacher is not None
    wanted = _describe(plan, data, Path(config.teacher.logits or "").expanduser().absolute())
    if config.dry_run:
        print(f"{wanted.samples:,} sequences would go to {wanted.folder}. Nothing was recorded.")
        return

    recording = _begin(wanted, plan.teacher.tokenizer_dir)
    if missing := recording.missing_shards():
        warm_up(uses_gpu(config))
        # The ranks hold one model, which stands where the student would.
        alone = live.model_copy(update={"teacher": TeacherConfig(), "balancer": BalancerConfig(alpha=0)})
        teacher = Plan(alone, plan.data, None, plan.teacher, plan.teacher.architecture, alone.objective())
        work = replace(inputs.forward_work(teacher, data, plan.teacher), vocab_size=plan.vocab_size)
        with tqdm(desc="Recording", total=len(missing), unit="file", disable=not placement.leads, mininterval=5) as bar:
            _on_ranks("record", work, placement, bar.update, recording, missing)
    if placement.leads:
        size = sum(file.stat().st_size for file in recording.folder.glob("shard_*"))
        print(f"{recording.folder} holds all {recording.samples:,} sequences, in {size / 1e6:,.1f} MB.")


def _describe(plan: Plan, data: PreparedData, folder: Path) -> Recording:
    config = plan.config
    return Recording(
        folder=folder,
        kind=config.record.kind,
        k=min(config.record.k, plan.vocab_size) if config.record.kind == "top_k" else config.record.k,
        temperature=config.loss.temperature,
        vocab_size=plan.vocab_size,
        samples=data.train.num_ids + len(data.val),
        shard_size=config.record.shard_size,
        seed=config.seed,
        data=data.fingerprint,
        teacher=plan.teacher.fingerprint if plan.teacher else "",
    )


def _begin(wanted: Recording, tokenizer_dir: Path | None) -> Recording:
    def start(folder: Path) -> None:
        if tokenizer_dir:
            copy_tokenizer(tokenizer_dir, folder / TOKENIZER)
        write_text(folder / MANIFEST, json.dumps(wanted.manifest, indent=2) + "\n")  # last: it makes this a recording

    folder = wanted.folder
    if folder.is_dir() and not any(folder.iterdir()):
        start(folder)
    elif folder.exists() and not (folder / MANIFEST).exists():
        raise UserError(f"teacher.logits={folder} exists, and is no recording. Choose another folder.")
    found = Recording.open(cached_folder(folder, start))
    if changes := wanted.changes_from(found):
        raise UserError(f"teacher.logits={folder} was begun with another {', '.join(changes)}. Choose another folder.")
    return found


def _on_ranks(
    job: str, work: ForwardWork, placement: Placement, on_message: Callable[[Any], object], *args: Any
) -> Any:
    logs = Path(tempfile.mkdtemp(prefix=f"nemo_kd_{job}_"))
    results = Ranks(placement, logs, on_gpu=uses_gpu(work.config)).run(_start, job, work, *args, on_message=on_message)
    shutil.rmtree(logs)  # after a failure, the message points to them
    return results[0]


def _start(rank: Rank, job: str, work: ForwardWork, *args: Any) -> Any:
    from nemo_kd.training import forward_only

    return getattr(forward_only, job)(rank, work, *args)
