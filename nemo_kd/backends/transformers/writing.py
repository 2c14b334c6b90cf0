"""Writing a model that `transformers` runs: as a Hugging Face folder, and as the context of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from nemo_kd.backends.transformers.architecture import TransformersArchitecture, blaming
from nemo_kd.backends.transformers.opening import NOTES, VERSION, load_module, without_quantization
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.formats.hf import write_for_generating
from nemo_kd.checkpoints.storage.stored import write_json

_TYPES = ("dtype", "torch_dtype")
_NOT_OURS = ("_name_or_path", "auto_map")  # a path on someone's machine, and code that is not copied


def write_hf(model: Model, folder: Path) -> None:
    """`transformers` writes the weights, as it knows how its modules' tensors are split and named in files."""
    assert isinstance(model.architecture, TransformersArchitecture)
    module = load_module(model.architecture, model.tensors, model.dtype)
    module._weight_conversions = None  # it would undo only those that this load needed, which were none
    with blaming("the student"):
        module.save_pretrained(folder, max_shard_size="5GB")
    (folder / "generation_config.json").unlink(missing_ok=True)
    _write_settings(model, folder)


def write_context(model: Model, folder: Path) -> None:
    folder.mkdir(parents=True)
    _write_settings(model, folder)
    write_json(folder / NOTES, {"version": VERSION})


def _write_settings(model: Model, folder: Path) -> None:
    """The config keeps its source's spelling: transformers 4.57 would silently misread what 5 writes."""
    assert isinstance(model.architecture, TransformersArchitecture)
    dtype = str(model.dtype).removeprefix("torch.")

    def ours(section: dict[str, Any]) -> dict[str, Any]:
        return {key: dtype if key in _TYPES else value for key, value in _without_notes(section).items()}

    values = without_quantization(json.loads(model.architecture.config_json, object_hook=ours))
    write_json(folder / "config.json", values | dict.fromkeys(_TYPES, dtype))
    for name, settings in model.hf_settings["processors"].items():
        write_json(folder / name, json.loads(json.dumps(settings), object_hook=_without_notes))
    write_for_generating(model, folder)


def _without_notes(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in _NOT_OURS}
