"""A run's inputs in the form that ranks read: tokenized, pruned and converted, once, into the cache."""

import functools
import logging
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_kd.checkpoints import Model, sharded_weights
from nemo_kd.config.prune import PruneConfig
from nemo_kd.data import PreparedData, prepare_data
from nemo_kd.errors import refuse
from nemo_kd.pruning import pruned_student
from nemo_kd.runs.children import Rank
from nemo_kd.runs.devices import run_dtype, uses_gpu
from nemo_kd.runs.placement import Placement
from nemo_kd.runs.plan import Plan
from nemo_kd.runs.ranks import Ranks
from nemo_kd.runs.work import ForwardWork

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Student:
    model: Model
    kept: dict[str, Any] | None = None  # what pruning kept


def prepared_data(plan: Plan) -> PreparedData:
    prepare = functools.partial(
        prepare_data,
        plan.data,
        teacher_tokenizer=plan.teacher_tokenizer,
        student_tokenizer=plan.student_source.tokenizer_dir,
        vocab_size=plan.vocab_size,
        cache_dir=plan.config.cache,
        seed=plan.config.seed,
    )
    data, saved = prepare(), plan.saved.settings
    if plan.recording:
        plan.recording.check_data(data)
    elif not data.held_out and saved.get("held_out") and saved["data.path"] == data.training_fingerprint:
        data = prepare(held_out=saved["held_out"])  # only validation has changed, so training keeps its rows
    count = data.train.num_ids + len(data.val)
    refuse(
        f"data.skip_sequences has {number}, and the data's sequences end at {count - 1}. Remove it."
        for number in plan.data.skip_sequences
        if number >= count
    )
    return data


def starting_student(plan: Plan, data: PreparedData) -> Student:
    config = plan.config
    if not config.student.prune.requested:
        return Student(plan.student_source)
    arguments = (plan.student_source, config.student.prune, data, config.cache)
    if uses_gpu(config):  # in a process of its own, as a CUDA context keeps its memory until its process ends
        log.info("Pruning on the first GPU.")
        logs = Path(tempfile.mkdtemp(prefix="nemo_kd_prune_"))
        Ranks(Placement.alone(1), logs, on_gpu=True).run(_prune_on_gpu, *arguments)
        shutil.rmtree(logs)  # after a failure, the message points to them
    pruned = pruned_student(*arguments)
    return Student(pruned.model, pruned.kept)


def _prune_on_gpu(rank: Rank, model: Model, config: PruneConfig, data: PreparedData, cache: Path) -> None:
    pruned_student(model, config, data, cache, "cuda")  # into the cache


def teacher_weights(plan: Plan) -> Path | None:
    return sharded_weights(plan.teacher, plan.config.cache) if plan.teacher else None


def forward_work(plan: Plan, data: PreparedData, student: Model | None) -> ForwardWork:
    """With no `student`, its weights are left to a checkpoint of the run."""
    return ForwardWork(
        config=plan.config,
        objective=plan.objective,
        dtype=run_dtype(plan.config),
        vocab_size=plan.vocab_size,
        student=plan.student,
        student_weights=sharded_weights(student, plan.config.cache) if student else None,
        teacher=plan.teacher.architecture if plan.teacher else None,
        teacher_weights=teacher_weights(plan),
        recording=plan.recording,
        data=data,
    )


def as_trained(student: Model, data: PreparedData) -> Model:
    """The student with the tokenizer, template and stop tokens that training uses."""
    known = student.generation_config.get("eos_token_id")
    known = [known] if isinstance(known, int) else known or []
    stops = list(dict.fromkeys([*data.stop_token_ids, *known]))
    changed = {} if set(stops) == set(known) else {"eos_token_id": stops if len(stops) > 1 else stops[0]}
    return replace(
        student,
        tokenizer_dir=data.tokenizer_dir or student.tokenizer_dir,
        generation_config=student.generation_config | changed,
    )
