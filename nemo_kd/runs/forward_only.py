"""The jobs that only run models forward: `record` and `evaluate`."""

import contextlib
import functools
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
from nemo_kd.errors import UserError, refuse
from nemo_kd.files import clear_partial_files, staged_folder, write_text
from nemo_kd.runs import inputs
from nemo_kd.runs.children import Rank, warm_up
from nemo_kd.runs.devices import ranks_for, uses_gpu
from nemo_kd.runs.placement import Placement
from nemo_kd.runs.plan import Plan, make_plan, recorded_teacher_problems
from nemo_kd.runs.ranks import CachedInputs
from nemo_kd.runs.team import Team
from nemo_kd.runs.work import ForwardWork

log = logging.getLogger(__name__)


def evaluate(config: RunConfig, placement: Placement, team: Team | None) -> dict[str, float]:
    """A validation of `student.path`, as a run would make it."""
    warm_up(uses_gpu(config))
    return _on_ranks("evaluate", functools.partial(_evaluation, config, placement), placement, team, print)


def _evaluation(config: RunConfig, placement: Placement) -> tuple[ForwardWork]:
    plan = make_plan(config, list(rank_problems(config, placement.world_size)), trains=False)
    return (inputs.forward_work(plan, inputs.prepared_data(plan), plan.student_source),)


def record(config: RunConfig, placement: Placement, team: Team | None) -> None:
    plan, data = _with_live_teacher(config, placement)
    log.info("%s", data.summary())
    wanted = _describe(plan, data, Path(config.teacher.logits or "").expanduser().absolute())
    if config.dry_run:
        print(f"{wanted.samples:,} sequences would go to {wanted.folder}. Nothing was recorded.")
        return

    recording = _begin(wanted, plan)
    if missing := recording.missing_shards():
        warm_up(uses_gpu(config))
        arguments = functools.partial(_recording, config, placement, recording, missing)
        with tqdm(desc="Recording", total=len(missing), unit="file", mininterval=5) as bar:
            _on_ranks(
                "record", arguments, placement, team, bar.update, (_teacher_alone(plan, data), recording, missing)
            )
    size = sum(file.stat().st_size for file in recording.folder.glob("shard_*"))
    print(f"{recording.folder} holds all {recording.samples:,} sequences, in {size / 1e6:,.1f} MB.")


def _with_live_teacher(config: RunConfig, placement: Placement) -> tuple[Plan, PreparedData]:
    no_student = {"student": StudentConfig(path=config.student.path, tokenizer=config.student.tokenizer)}
    live = config.model_copy(update=no_student | {"teacher": config.teacher.model_copy(update={"logits": None})})
    plan = make_plan(live, list(rank_problems(config, placement.world_size)), trains=False)
    return plan, inputs.prepared_data(plan)  # a student has a say in the tokenizer, if one is named


def _teacher_alone(plan: Plan, data: PreparedData) -> ForwardWork:
    """The ranks hold one model, which stands where the student would."""
    assert plan.teacher is not None
    alone = plan.config.model_copy(update={"teacher": TeacherConfig(), "balancer": BalancerConfig(alpha=0)})
    teacher = Plan(alone, plan.data, None, plan.teacher, plan.teacher.architecture, alone.objective())
    return replace(inputs.forward_work(teacher, data, plan.teacher), vocab_size=plan.vocab_size)


def _recording(config: RunConfig, placement: Placement, *rest: object) -> tuple[Any, ...]:
    return _teacher_alone(*_with_live_teacher(config, placement)), *rest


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
        teacher=plan.teacher.identity.fingerprint if plan.teacher else "",
    )


def _begin(wanted: Recording, plan: Plan) -> Recording:
    folder = wanted.folder
    if not (folder / MANIFEST).exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"teacher.logits={folder} exists, and is no recording. Choose another folder.")
        # An empty folder is filled in place, as it may be a mount point or a link.
        with contextlib.nullcontext(folder) if folder.exists() else staged_folder(folder) as target:
            if plan.teacher_tokenizer:
                copy_tokenizer(plan.teacher_tokenizer, target / TOKENIZER)
            write_text(target / MANIFEST, json.dumps(wanted.manifest, indent=2) + "\n")  # last: it marks a recording
    found = Recording.open(folder)
    clear_partial_files(folder, older_than_seconds=600)  # a newer one may be another job's
    if changes := wanted.changes_from(found):
        raise UserError(f"teacher.logits={folder} was begun with another {', '.join(changes)}. Choose another folder.")
    refuse(recorded_teacher_problems(found, plan.teacher, plan.config))
    return found


def _on_ranks(
    job: str,
    make_arguments: Callable[[], tuple[Any, ...]],
    placement: Placement,
    team: Team | None,
    on_message: Callable[[Any], object],
    arguments: tuple[Any, ...] = (),
) -> Any:
    """The first of the arguments is a `ForwardWork`. A node with a cache of its own makes them anew."""
    arguments = arguments or make_arguments()
    config, logs = arguments[0].config, Path(tempfile.mkdtemp(prefix=f"nemo_kd_{job}_"))
    results = ranks_for(config, placement, team, logs).run(
        functools.partial(_start, job),
        *arguments,
        on_message=on_message,
        inputs=CachedInputs(config.cache, make_arguments),
    )
    shutil.rmtree(logs)  # after a failure, the message points to them
    return results[0]


def _start(job: str, rank: Rank, *args: Any) -> Any:
    from nemo_kd.training import forward_only

    return getattr(forward_only, job)(rank, *args)
