"""A run's inputs in the form that ranks read: tokenized, pruned and converted, once, into the cache."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_kd.checkpoints import Model, sharded_weights
from nemo_kd.data import PreparedData, prepare_data
from nemo_kd.pruning import pruned_student
from nemo_kd.runs.plan import Plan, run_dtype
from nemo_kd.runs.work import ForwardWork


@dataclass(frozen=True)
class Student:
    model: Model
    kept: dict[str, Any] | None = None  # what pruning kept


def prepared_data(plan: Plan) -> PreparedData:
    data = prepare_data(
        plan.data,
        teacher_tokenizer=plan.teacher_tokenizer,
        student_tokenizer=plan.student_source.tokenizer_dir,
        vocab_size=plan.vocab_size,
        cache_dir=plan.config.cache,
        seed=plan.config.seed,
    )
    if plan.recording:
        plan.recording.check_data(data)
    return data


def starting_student(plan: Plan, data: PreparedData) -> Student:
    if not plan.config.student.prune.requested:
        return Student(plan.student_source)
    pruned = pruned_student(plan.student_source, plan.config.student.prune, data, plan.config.cache)
    return Student(pruned.model, pruned.kept)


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
