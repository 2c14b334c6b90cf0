"""Whether a checkpoint and a config belong to the same run."""

import dataclasses
import json
import logging
import math
from fractions import Fraction
from typing import Any

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.description import BY_LAYER
from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.backends import has_fingerprint, open_any
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.migrate import STAMP_HINT, is_stamp
from nemo_kd.config.keys import fixed_settings
from nemo_kd.config.prune import AXES, LEAST_SHARE, PruneConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import for_teacher
from nemo_kd.data import PreparedData
from nemo_kd.errors import UserError
from nemo_kd.files.hashing import digest
from nemo_kd.jobs.train.lora_tokens import choose_tokens
from nemo_kd.jobs.train.plan import TrainingPlan
from nemo_kd.planning.devices import run_dtype
from nemo_kd.planning.plan import Plan
from nemo_kd.runs import migrate
from nemo_kd.runs.folder import Progress
from nemo_kd.runs.retention import retention_of
from nemo_kd.served.server import is_same_model

log = logging.getLogger(__name__)

_BY_CONTENT = (".path", ".logits", ".url")
_BY_A_HASH = (".tokenizer", ".system_prompt")


def continue_from(plan: TrainingPlan, data: PreparedData) -> Progress:
    """Where training starts. Raises if the settings have changed and the user has not accepted that."""
    config, saved, settings = plan.config, plan.saved, _run_settings(plan, data)
    start = dataclasses.replace(
        saved,
        settings=settings | {"lora_tokens": saved.lora_tokens if saved.step else choose_tokens(plan, data)},
        max_steps=count_steps(config, data),
        split=dataclasses.asdict(data.split),
        retention=retention_of(config),
        source_dtype=saved.source_dtype or _source_dtype(plan),
        is_last=False,
    )
    if not saved.step:
        return start

    # A key that the checkpoint doesn't know is newer than it, and so had its default.
    before: dict[str, Any] = (
        dict.fromkeys(settings) | fixed_settings(RunConfig()) | migrate.settings(saved.settings, data)
    )
    models = {for_teacher(name, "teacher.path"): own.teacher for name, own in plan.by_teacher.items()}
    for key, model in (models | {"student.path": plan.student}).items():
        if model and before[key] and has_fingerprint(model, before[key], config.cache):
            before[key] = settings[key]
    for key in (key for key in settings if key.endswith(".url") and before[key] and settings[key]):
        if is_same_model(before[key], settings[key]):  # the first signature stays, so that none can drift
            settings[key] = start.settings[key] = before[key]
    changed = [key for key, value in settings.items() if before[key] != value]
    changes = [_describe(key, before[key], settings[key]) for key in changed]
    where = f"out_dir={config.out_dir} holds step {saved.step} of a run with other settings"
    if changes and not config.resume.allow_changes:
        by_stamp = any(
            key in changed and before[key] and is_stamp(before[key]) for key in ("teacher.path", "student.path")
        )
        way_out = STAMP_HINT if by_stamp else "Choose another out_dir, or go on with resume.allow_changes=true."
        raise UserError(f"{where}: {'; '.join(changes)}. {way_out}")
    if fixed := next((key for key in changed if key.startswith(("student.quantize", "student.lora."))), None):
        raise UserError(f"{where}: {fixed} can't change within a run. {_afresh(config.out_dir)}")
    needed = projections(plan, expected_student(plan))
    if needed != saved.settings["projections"][: len(needed)]:
        raise UserError(f"{where}, without the projections that these pairs need. {_afresh(config.out_dir)}")
    for change in changes:
        log.info("Going on though %s.", change)
    if any(key.startswith(("student.path", "student.prune")) for key in changed):
        log.info("The student's weights still come from the checkpoint.")
    if start.max_steps != saved.max_steps and start.max_steps > saved.step:
        old, new = (config.optim.rate(saved.step + 1, steps) for steps in (saved.max_steps, start.max_steps))
        log.info(
            f"trainer.max_steps went from {saved.max_steps} to {start.max_steps}. The learning-rate schedule "
            + (
                "is the same at this step."
                if old == new
                else f"follows it: step {saved.step + 1} has {new:.3g}, not {old:.3g}."
            )
        )
    if "data.path" in changed:
        log.warning(
            "The new data is read from its start: the position of %d sequences is reset.", saved.consumed_samples
        )
        return dataclasses.replace(start, consumed_samples=0)
    if config.data.held_out_share not in (0, kept := data.split.fraction):
        log.info("The run keeps the split that it began with, so data.val_fraction is %g.", kept)
    return start


def count_steps(config: RunConfig, data: PreparedData) -> int:
    if not config.trainer.max_epochs:
        return config.trainer.max_steps or 0
    sequences = Fraction(str(config.trainer.max_epochs)) * len(data.train.by_id)
    return math.ceil(sequences / config.data.global_batch_size)


def _run_settings(plan: TrainingPlan, data: PreparedData) -> dict[str, Any]:
    """Inputs count by their content, wherever they lie."""
    config = plan.config
    if plan.student_is_checkpoint:
        student: str | None = plan.saved.settings["student.path"]
    else:
        student = plan.student.identity.fingerprint if config.student.path else None
    teachers = {
        for_teacher(name, key): value
        for name, own in plan.by_teacher.items()
        for key, value in _teacher_settings(own, data.seen_by(name)).items()
    }
    return (
        fixed_settings(config)
        | teachers
        | {
            "student.path": student,
            "data.path": data.training_fingerprint,
            "trainer.precision": str(run_dtype(config)).removeprefix("torch."),
        }
    )


def _teacher_settings(plan: Plan, data: PreparedData) -> dict[str, Any]:
    prompt = plan.config.teacher.system_prompt
    return {
        "teacher.path": plan.teacher and plan.teacher.identity.fingerprint,
        "teacher.logits": plan.recording and plan.recording.fingerprint,
        "teacher.url": plan.server and plan.server.signature,
        "teacher.tokenizer": data.teacher_tokenizer,
        "teacher.system_prompt": prompt and digest(prompt),  # a checkpoint may be published
    }


def _source_dtype(plan: TrainingPlan) -> str | None:
    """The type of the model that the student came from, which its export has by default."""
    source = plan.teacher if plan.config.student.from_scratch else plan.student
    if plan.student_is_checkpoint or not source or source.dtype.itemsize < 2:
        return None
    return str(source.dtype).removeprefix("torch.")


def projections(plan: TrainingPlan, student: Architecture) -> list[int]:
    """The width that each of the pairs' projections maps to."""
    objective, width = plan.objective(student), plan.teacher.architecture.hidden_size if plan.teacher else 0
    if not objective.pairs or width == student.hidden_size:
        return []
    return [width] * (1 if objective.shared_projection else len(objective.pairs))


def expected_student(plan: TrainingPlan) -> Architecture:
    """As far as it is known without pruning. Under a budget, only a checkpoint tells which shape the search chose."""
    is_searched = plan.config.student.prune.parameters and plan.saved.step
    return saved_student(plan).architecture if is_searched else plan.shapes[0]


def saved_student(plan: TrainingPlan) -> Model:
    """Raises if the checkpoint's is not the planned one."""
    student = open_any(plan.folder.checkpoint(plan.saved.step))
    saved, out_dir = student.architecture, plan.config.out_dir
    prune = PruneConfig() if plan.student_is_checkpoint else plan.config.student.prune
    budget = prune.budget(plan.student.architecture)
    if saved.backend != plan.shapes[0].backend:
        raise UserError(f"out_dir={out_dir} holds a student of another backend. Set student.backend={saved.backend}.")
    # Which layers have a window, or no rotary positions, is known only once they have been chosen.
    by_layer = [*BY_LAYER, "sliding_window", "local_rotary_base", "hybrid_override_pattern"]
    chosen = (
        by_layer + ["kv_channels", "num_query_groups"] * (not saved.is_native) if prune.num_layers or budget else []
    )
    chosen += [axis.replace("experts", "moe_experts") for axis in AXES if budget and not getattr(prune, axis)]
    planned = dataclasses.replace(plan.shapes[0], **{name: getattr(saved, name) for name in chosen})
    if saved != planned or (budget and not LEAST_SHARE * budget <= parameter_count(saved) <= budget):
        raise UserError(f"out_dir={out_dir} holds a student of another shape. {_afresh(out_dir)}")
    return student


def _afresh(out_dir: str | None) -> str:
    return f"Choose another out_dir; student.path={out_dir} starts from these weights."


def _describe(key: str, old: Any, new: Any) -> str:
    if key == "data.path":
        return "the data (data.path, or how it is tokenized and cut) has changed"
    if key.endswith(_BY_CONTENT):
        return f"the {key.partition('.')[0].rstrip('s')} ({key}) has changed"
    if key.endswith(_BY_A_HASH):
        return f"{key} has changed"
    return f"{key} was {json.dumps(old)} and is now {json.dumps(new)}"
