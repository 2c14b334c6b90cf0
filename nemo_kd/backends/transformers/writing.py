"""Writing a model that `transformers` runs: as a Hugging Face folder, and as the context of a checkpoint."""

import json
from pathlib import Path

from nemo_kd.backends.transformers.architecture import TransformersArchitecture, blaming
from nemo_kd.backends.transformers.opening import NOTES, VERSION, load_module, without_quantization
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.formats.hf import write_for_generating
from nemo_kd.checkpoints.storage.stored import write_json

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
    values = without_quantization(json.loads(model.architecture.config_json))
    for part in (values, *(inner for inner in values.values() if isinstance(inner, dict))):
        stated = [key for key in ("dtype", "torch_dtype") if key in part or part is values]
        part.update(dict.fromkeys(stated, str(model.dtype).removeprefix("torch.")))
        for key in _NOT_OURS:
            part.pop(key, None)
    write_json(folder / "config.json", values)
    for name, settings in model.hf_settings["processors"].items():
        write_json(folder / name, settings)
    write_for_generating(model, folder)
