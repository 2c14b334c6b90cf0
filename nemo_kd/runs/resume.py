"""Whether a checkpoint and a config belong to the same run."""

import dataclasses
import json
import logging
from typing import Any

from nemo_kd.architecture import Architecture
from nemo_kd.checkpoints import is_same_model
from nemo_kd.checkpoints.identity import STAMP_HINT, is_stamp
from nemo_kd.data import PreparedData
from nemo_kd.errors import UserError
from nemo_kd.runs.devices import run_dtype
from nemo_kd.runs.folder import Progress
from nemo_kd.runs.plan import Plan

log = logging.getLogger(__name__)
_CONTENTS = ("teacher.path", "teacher.logits", "student.path")
_NOT_COMPARED = ("projections", "held_out", "teacher_cache_key")


def _run_settings(plan: Plan, data: PreparedData) -> dict[str, Any]:
    """All that decides the weights. The layout and the micro-batch size don't, and inputs count by content."""
    config = plan.config
    groups = config.model_dump(mode="json", by_alias=True, include={"loss", "pairs", "balancer", "optim"})
    settings = {f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()}
    settings |= {f"student.prune.{key}": value for key, value in config.student.prune}
    settings |= {
        "teacher.path": plan.teacher and plan.teacher.identity.fingerprint,
        "teacher.logits": plan.recording and plan.recording.fingerprint,
        "student.path": plan.student_source.identity.fingerprint if config.student.path else None,
        "student.quantize": config.student.quantize,
        "student.calibration_sequences": config.student.calibration_sequences,
        "student.router_loss_weight": config.student.router_loss_weight,
        "data.path": data.training_fingerprint,
        "data.seq_length": config.data.seq_length,
        "data.global_batch_size": config.data.global_batch_size,
        "student.hidden_dropout": config.student.hidden_dropout,
        "student.attention_dropout": config.student.attention_dropout,
        "trainer.precision": str(run_dtype(config)).removeprefix("torch."),
        "seed": config.seed,
    }
    return settings | {
        "projections": _projections(plan),
        "held_out": data.held_out,
        "teacher_cache_key": plan.teacher and plan.teacher.identity.cache_key,
    }


def _in_todays_terms(saved: dict[str, Any], settings: dict[str, Any], plan: Plan, data: PreparedData) -> dict[str, Any]:
    """Release 0.1.0 stored stamps for the models, and one fingerprint of the training and validation data together."""
    models = {"teacher.path": plan.teacher, "student.path": plan.student_source}
    same = [
        key
        for key, model in models.items()
        if model and saved[key] and is_same_model(model, saved[key], plan.config.cache)
    ]
    same += ["data.path"] if saved["data.path"] == data.fingerprint else []
    return saved | {key: settings[key] for key in same}


def _projections(plan: Plan) -> list[int]:
    """The width that each one maps to."""
    pairs, width = plan.objective.pairs, plan.teacher.architecture.hidden_size if plan.teacher else 0
    if not pairs or width == plan.student.hidden_size:
        return []
    return [width] * (1 if plan.objective.shared_projection else len(pairs))


def continue_from(saved: Progress, plan: Plan, data: PreparedData) -> Progress:
    """Where this job starts. Raises if the settings have changed and the user has not accepted that."""
    config, settings = plan.config, _run_settings(plan, data)
    if plan.source_is_checkpoint:
        settings["student.path"] = saved.settings["student.path"]
    start = dataclasses.replace(saved, settings=settings, max_steps=config.trainer.max_steps or 0)
    if not saved.step:
        return start

    before = _in_todays_terms(saved.settings, settings, plan, data)
    # A key that the checkpoint doesn't know is newer than it.
    changed = [key for key, value in settings.items() if before.get(key, value) != value and key not in _NOT_COMPARED]
    changes = [_describe(key, before[key], settings[key]) for key in changed]
    where = f"out_dir={config.out_dir} holds step {saved.step} of a run with other settings"
    if changes and not config.resume.allow_changes:
        by_stamp = any(
            key in changed and before[key] and is_stamp(before[key]) for key in ("teacher.path", "student.path")
        )
        way_out = STAMP_HINT if by_stamp else "Choose another out_dir, or go on with resume.allow_changes=true."
        raise UserError(f"{where}: {'; '.join(changes)}. {way_out}")
    if "student.quantize" in changed:
        raise UserError(f"{where}: student.quantize can't change within a run. {_afresh(config.out_dir)}")
    projections = settings["projections"]
    if projections != saved.settings["projections"][: len(projections)]:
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
    if before.get("held_out", data.held_out) != data.held_out:
        log.warning(
            f"The share that is held out went from {before['held_out']:g} to {data.held_out:g}. The run keeps its "
            "position, but the training rows are shuffled anew, and validation may now read rows that were trained on."
        )
    return start


def check_same_student(plan: Plan, saved: Architecture) -> None:
    if saved != plan.student:
        raise UserError(
            f"out_dir={plan.config.out_dir} holds a student of another shape. {_afresh(plan.config.out_dir)}"
        )


def _afresh(out_dir: str | None) -> str:
    return f"Choose another out_dir; student.path={out_dir} starts from these weights."


def _describe(key: str, old: Any, new: Any) -> str:
    if key == "data.path":
        return "the data (data.path, or how it is tokenized and cut) has changed"
    if key in _CONTENTS:
        return f"the {key.partition('.')[0]} ({key}) has changed"
    return f"{key} was {json.dumps(old)} and is now {json.dumps(new)}"
