"""What can run a model: Megatron-Core, or `transformers`."""

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_kd import checkpoints
from nemo_kd.architecture import Architecture
from nemo_kd.backends.base import Backend, FrozenModel, ModelFiles, TrainedModel
from nemo_kd.backends.megatron import MegatronBackend
from nemo_kd.backends.transformers import TransformersBackend
from nemo_kd.backends.transformers.opening import may_stand_in
from nemo_kd.checkpoints import Model, NotNativeError
from nemo_kd.checkpoints.migrate import matches
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError

if TYPE_CHECKING:
    from nemo_kd.modeling.payload import Slot

log = logging.getLogger(__name__)

BACKENDS: dict[str, Backend] = {"megatron": MegatronBackend(), "transformers": TransformersBackend()}


def backend_of(arch: Architecture) -> Backend:
    return BACKENDS[arch.backend]


def frozen_model(files: ModelFiles, config: RunConfig, slot: "Slot", length: int | None = None) -> FrozenModel:
    """On a rank. `length` is that of the model's longest example, if that is not `data.seq_length`."""
    return backend_of(files.architecture).frozen(files, config, length or config.data.seq_length, slot)


def open_for(backend: str, name: str, tokenizer: str | None = None, cache_dir: Path | None = None) -> Model:
    """`auto` takes Megatron-Core if a native family computes the model, and `transformers` otherwise."""
    if backend != "auto":
        return BACKENDS[backend].open(name, tokenizer, cache_dir)
    try:
        return open_for("megatron", name, tokenizer, cache_dir)
    except NotNativeError as refusal:
        try:
            model = open_for("transformers", name, tokenizer, cache_dir)
        except UserError as error:
            raise UserError(*refusal.problems, *error.problems) from error
        if not may_stand_in(model.architecture):
            raise
        if model.format == "hf":
            log.info("transformers will run %s, as Megatron-Core can't: %s", name, refusal.problems[0].text)
        return model


def open_any(name: str | Path, tokenizer: str | None = None, cache_dir: Path | None = None, **options: Any) -> Model:
    """As `checkpoints.open_model`, of any kind, or else a language model that only `transformers` knows."""
    try:
        return checkpoints.open_model(name, tokenizer=tokenizer, cache_dir=cache_dir, **options)
    except NotNativeError:
        return open_for("auto", str(name), tokenizer, cache_dir)


def write_any(model: Model, folder: Path, format_name: str) -> None:
    """Only `hf` holds a model that `transformers` runs."""
    if format_name == "hf":
        backend_of(model.architecture).write_hf(model, folder)
    else:
        checkpoints.write_model(model, folder, format_name)


def has_fingerprint(model: Model, stored: str, cache_dir: Path) -> bool:
    """Under any backend, as a run outlives a change of backend, also by a release that makes its teacher native."""
    if checkpoints.is_same_model(model, stored, cache_dir):
        return True
    for other in (backend for backend in BACKENDS.values() if backend is not backend_of(model.architecture)):
        with contextlib.suppress(UserError):
            if model.format == "hf" and model.path and matches(other.identity(model.path, cache_dir), stored):
                return True
    return False
