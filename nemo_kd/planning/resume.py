"""Whether a checkpoint and a config belong to the same run."""

from __future__ import annotations

import dataclasses
import json
import logging
from typing import TYPE_CHECKING, Any

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.costs import parameter_count
from nemo_kd.architecture.description import BY_LAYER
from nemo_kd.backends import has_fingerprint
from nemo_kd.checkpoints.identity import STAMP_HINT, is_stamp
from nemo_kd.config.budget import LEAST_SHARE
from nemo_kd.config.prune import AXES, PruneConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.validation import values_of
from nemo_kd.errors import UserError
from nemo_kd.files.hashing import digest
from nemo_kd.runs.folder import Progress
from nemo_kd.runs.retention import retention_of

if TYPE_CHECKING:
    from nemo_kd.planning.spec import RunSpec

log = logging.getLogger(__name__)

# Any other key must stay as it was. These have no part in the weights, or only by rounding.
_MAY_CHANGE = (
    *("parallel.*", "checkpoint.*", "resume.*", "log.*", "export.*"),
    *("cache_dir", "out_dir", "dry_run", "distill_file"),
    *("trainer.max_steps", "trainer.devices", "trainer.num_nodes", "trainer.accelerator", "trainer.local_layers"),
    *("trainer.device_memory_gb", "trainer.timeout_minutes", "trainer.val_check_interval", "trainer.max_epochs"),
    *("data.micro_batch_size", "data.val_path", "data.val_fraction", "data.val_max_tokens", "data.skip_sequences"),
    *("on_policy.batch_size", "teacher.backend"),
)
# These count by what they lead to: the data's and the recording's fingerprints, and the student's shape.
_BY_THEIR_RESULT = (
    *("teacher.tokenizer", "student.tokenizer", "data.tokenizer", "data.chat_template", "data.pack"),
    *("data.text_column", "data.messages_column", "data.prompt_column", "data.completion_column"),
    *("data.chat_template_kwargs", "data.reasoning", "data.split_turns", "data.accept_lost", "data.rename"),
    *("record.*", "student.architecture", "student.architecture_file"),
)
_CONTENTS = ("teacher.path", "teacher.logits", "student.path")
_BY_A_HASH = ("teacher.tokenizer", "teacher.system_prompt")


def fixed_settings(config: RunConfig) -> dict[str, Any]:
    free = {*_MAY_CHANGE, *_BY_THEIR_RESULT}
    return {key: value for key, value in values_of(config).items() if not free & {key, f"{key.split('.')[0]}.*"}}


def _run_settings(spec: RunSpec) -> dict[str, Any]:
    """Inputs count by their content, wherever they lie."""
    teacher, prompt = spec.teacher_source, spec.config.teacher.system_prompt
    return fixed_settings(spec.config) | {
        "teacher.path": teacher and teacher.identity.fingerprint,
        "teacher.logits": spec.recording and spec.recording.fingerprint,
        "student.path": spec.student_source.identity.fingerprint if spec.config.student.path else None,
        "data.path": spec.data.training_fingerprint,
        "trainer.precision": str(spec.dtype).removeprefix("torch."),
        "projections": _projections(spec),
        "lora_tokens": spec.lora_tokens,
        "teacher.tokenizer": spec.data.teacher_tokenizer,
        "teacher.system_prompt": prompt and digest(prompt),  # a checkpoint may be published
    }


def _in_todays_terms(saved: dict[str, Any], settings: dict[str, Any], spec: RunSpec) -> dict[str, Any]:
    """Release 0.1.0 had other fingerprints for models and data, and none for the teacher's tokenizer."""
    models = {"teacher.path": spec.teacher_source, "student.path": spec.student_source}
    same = [
        key
        for key, model in models.items()
        if model and saved[key] and has_fingerprint(model, saved[key], spec.config.cache)
    ]
    same += ["data.path"] if saved["data.path"] == spec.data.fingerprint else []
    same += [] if saved.get("teacher.tokenizer") else ["teacher.tokenizer"]
    return saved | {key: settings[key] for key in same}


def _projections(spec: RunSpec) -> list[int]:
    """The width that each one maps to."""
    pairs, width = spec.objective.pairs, spec.teacher.hidden_size if spec.teacher else 0
    if not pairs or width == spec.student.hidden_size:
        return []
    return [width] * (1 if spec.objective.shared_projection else len(pairs))


def continue_from(spec: RunSpec) -> Progress:
    config, saved, data, settings = spec.config, spec.saved, spec.data, _run_settings(spec)
    if spec.source_is_checkpoint:
        settings["student.path"] = saved.settings["student.path"]
    rules = {
        "split": dataclasses.asdict(data.split),
        "retention": retention_of(config),
        "source_dtype": spec.source_dtype,
    }
    start = dataclasses.replace(saved, settings=settings, max_steps=spec.max_steps, is_last=False, **rules)  # type: ignore[arg-type]
    if not saved.step:
        return start

    # A key that the checkpoint doesn't know is newer than it, and so had its default.
    before = fixed_settings(RunConfig()) | _in_todays_terms(saved.settings, settings, spec)
    changed = [
        key for key, value in settings.items() if key not in ("projections", "lora_tokens") and before[key] != value
    ]
    changes = [_describe(key, before[key], settings[key]) for key in changed]
    where = f"out_dir={config.out_dir} holds step {saved.step} of a run with other settings"
    if changes and not config.resume.allow_changes:
        by_stamp = any(
            key in changed and before[key] and is_stamp(before[key]) for key in ("teacher.path", "student.path")
        )
        way_out = STAMP_HINT if by_stamp else "Choose another out_dir, or go on with resume.allow_changes=true."
        raise UserError(f"{where}: {'; '.join(changes)}. {way_out}")
    if key := next((key for key in changed if key.startswith(("student.quantize", "student.lora."))), None):
        raise UserError(f"{where}: {key} can't change within a run. {_afresh(config.out_dir)}")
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
    if config.data.held_out_share not in (0, kept := data.split.fraction):
        log.info("The run keeps the split that it began with, so data.val_fraction is %g.", kept)
    return start


def check_same_student(spec: RunSpec, saved: Architecture) -> None:
    # Which layers have a window, or no rotary positions, is known only once they have been chosen.
    prune = PruneConfig() if spec.source_is_checkpoint else spec.config.student.prune
    budget = prune.budget(spec.student_source.architecture)
    chosen = [*BY_LAYER, "sliding_window", "local_rotary_base"] if prune.num_layers or budget else []
    chosen += [axis for axis in AXES if budget and not getattr(prune, axis)]
    is_in_budget = not budget or LEAST_SHARE * budget <= parameter_count(saved) <= budget
    if not is_in_budget or saved != dataclasses.replace(
        spec.shapes[0], **{name: getattr(saved, name) for name in chosen}
    ):
        raise UserError(
            f"out_dir={spec.config.out_dir} holds a student of another shape. {_afresh(spec.config.out_dir)}"
        )


def _afresh(out_dir: str | None) -> str:
    return f"Choose another out_dir; student.path={out_dir} starts from these weights."


def _describe(key: str, old: Any, new: Any) -> str:
    if key == "data.path":
        return "the data (data.path, or how it is tokenized and cut) has changed"
    if key in _CONTENTS:
        return f"the {key.partition('.')[0]} ({key}) has changed"
    if key in _BY_A_HASH:
        return f"{key} has changed"
    return f"{key} was {json.dumps(old)} and is now {json.dumps(new)}"
