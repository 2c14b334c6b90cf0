"""What release 0.1.0 stored of a run or of `generate`, in today's terms. Below, "it" is that release.

A `run.json` that is damaged is made anew in the same way.
"""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_kd.config.keys import flattened
from nemo_kd.config.prune import AXES
from nemo_kd.config.training import TORCH_NAMES
from nemo_kd.errors import UserError
from nemo_kd.files.hashing import checksums_for, digest
from nemo_kd.files.hub import CARD
from nemo_kd.files.owned import RUN_OUTPUTS, SCORES
from nemo_kd.files.text import read_object, read_text, read_yaml

if TYPE_CHECKING:
    from nemo_kd.checkpoints import Model
    from nemo_kd.data import PreparedData

READING = "way of reading rows"
_CHECKSUMS = {"hf": "exported_weights", "hf_quantized": "packed_weights", "adapter": "adapter_weights", "base": ""}
_STILL_NOTED = ("exported_step", "best_step", "has_saved", "origins", "sizes")
# How each line of its model cards began.
_CARD_LINE = re.compile(
    r"$|---$|\||- |(library_name|pipeline_tag|tags|base_model|datasets):|## (Origin|Results|Size|Weights)$"
    r"|# A (distilled )?language model$|This model was trained with NeMo-KD|Each licence is the one|No validation ran"
    r"|These (were measured on|are means over)|FLOPs are those|The (linear layers are|weights (are|of)|format is) "
    r"|`modelopt\.torch"
)


def run_state(folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """It didn't note which files it wrote, so those are taken to be the ones that its config calls for."""
    try:
        config = flattened(read_yaml(folder / "config.yaml"))
    except UserError:
        config = {}
    has_adapters = bool(config.get("student.lora.rank")) and any(folder.glob("checkpoints/step_*"))
    outputs = [*RUN_OUTPUTS, *["adapter"] * has_adapters, *["base"] * (has_adapters and not stored.get("adapter_base"))]
    outputs += [SCORES] * any(folder.glob(f"{SCORES}/step_*.json"))
    written = [name for name in outputs if os.path.lexists(folder / name)]
    has_variables = any(key.startswith("data.chat_template_kwargs.") for key in config)
    is_quantized, has_card = (folder / "hf/modelopt_state.pth").exists(), (folder / "hf" / CARD).exists()
    return {key: stored[key] for key in _STILL_NOTED if key in stored} | {
        "id": digest(folder),
        "written": written,
        "exported_dtype": TORCH_NAMES.get(stored.get("exported_dtype") or ""),
        "unlisted_exports": {name: stored.get(key) or {} for name, key in _CHECKSUMS.items() if name in written},
        "export_is_outdated": has_adapters or has_variables or is_quantized or not has_card,
        "earlier_retention": {
            "keep": config.get("checkpoint.keep") or 1,
            "keep_every": config.get("checkpoint.keep_every"),
            "best": config.get("export.step") == "best",
        },
        "earlier_last_step": _last_step(folder, stored),
    }


def _last_step(folder: Path, stored: dict[str, Any]) -> int | None:
    """A run that a callback had ended shows it only by its export."""
    newest = max((step.name for step in folder.glob("checkpoints/step_[0-9]*")), default="")
    return int(newest[5:]) if stored.get("best_step") and newest[5:].isdecimal() else stored.get("exported_step")


def progress(stored: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Progress`."""
    settings = dict(stored.get("settings", {}))
    fraction, prompt = settings.pop("held_out", None), settings.get("teacher.system_prompt")
    return stored | {
        "settings": settings | {"teacher.system_prompt": prompt and digest(prompt)},
        "split": {"by_content": False} | ({} if fraction is None else {"fraction": fraction}),
        "retention": state.get("earlier_retention", {}),
        "source_dtype": None,
        "is_last": stored.get("step") == state.get("earlier_last_step") != stored.get("max_steps"),
    }


def settings(stored: dict[str, Any], data: "PreparedData") -> dict[str, Any]:
    """It took the validation rows into the data's fingerprint, and had none for the teacher's tokenizer."""
    same = {"data.path": data.training_fingerprint} if stored["data.path"] == data.fingerprint else {}
    return stored | same | {"teacher.tokenizer": stored.get("teacher.tokenizer") or data.teacher_tokenizer}


def damage(checkpoint: Path) -> str | None:
    """It took no checksums, but each of torch's chunks has a CRC."""
    from nemo_kd import checkpoints

    try:
        checkpoints.open_model(checkpoint)
        checkpoints.check_tensors(checkpoint / "weights")
    except checkpoints.DamagedError as error:
        return error.fault
    return None


def config_values(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a `config.yaml`, by dotted key. It only cut a student, and never refitted one."""
    is_cut = any(stored.get(f"student.prune.{axis}") for axis in AXES)
    return {"student.prune.refit": False} | stored if is_cut else stored


def contents(folder: Path) -> dict[str, Any]:
    """It noted the teacher's fingerprint only in checkpoints, and the validation data's nowhere."""
    newest = max(folder.glob("checkpoints/step_*/progress.json"), default=None)
    stored = (read_object(newest) or {}).get("settings", {}) if newest else {}
    return {"teacher": stored["teacher.path"]} if stored.get("teacher.path") else {}


def add_val_kl(columns: dict[str, dict[int, float]]) -> None:
    """It logged none, but in a run that trains on the plain KL, another column holds it."""
    if "val_kd_logits" in columns:
        columns["val_kl"] = columns["val_kd_logits"] | columns.get("val_kl", {})


def is_first_journal(stored: dict[str, Any]) -> bool:
    """By the settings in a journal of `generate`."""
    return bool(stored) and READING not in stored


def student_to_export(student: "Model", folder: Path, cache: Path) -> "Model":
    """Its checkpoints hold the chat template without the variables that training gave it."""
    from nemo_kd.data.tokenizer import with_template_defaults

    variables = read_yaml(folder / "config.yaml").get("data", {}).get("chat_template_kwargs") or {}
    tokenizer = student.tokenizer_dir and with_template_defaults(student.tokenizer_dir, variables, cache)
    return replace(student, tokenizer_dir=tokenizer)


def export_listing(folder: Path, weights: dict[str, str]) -> dict[str, list[str]]:
    """Only its weights had checksums. Its other files are known by their names, and the card by its lines."""
    from nemo_kd.checkpoints.formats.hf import FILES

    patterns = [*FILES, "adapter_config.json", "adapter_model.safetensors"]
    names = {file.relative_to(folder).as_posix() for pattern in patterns for file in folder.glob(pattern)}
    if (folder / CARD).is_file() and all(map(_CARD_LINE.match, read_text(folder / CARD, "replace").splitlines())):
        names.add(CARD)
    return {name: [checksum] for name, checksum in (checksums_for(folder, names - set(weights)) | weights).items()}


def copy_before_replacing(folder: Path, names: list[str], copies: Path) -> None:
    """The user may have edited any of these."""
    for name in names:
        (copies / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / name, copies / name)
