"""Any causal model of `transformers`, frozen, in its own class and from its own files."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.backends.base import Backend, FrozenModel, ModelFiles
from nemo_kd.backends.transformers.opening import TransformersArchitecture, check_config, identity_of, read_model
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.model import Identity
from nemo_kd.checkpoints.opening import find_hf_folder
from nemo_kd.config.schema import ParallelConfig, RunConfig
from nemo_kd.errors import Problem, UserError, unused
from nemo_kd.files.cache import default_cache_dir

if TYPE_CHECKING:
    from nemo_kd.modeling.payload import Slot


class TransformersBackend(Backend):
    splits_models = False

    def open(self, name: str, tokenizer: str | None = None, cache_dir: Path | None = None) -> Model:
        cache_dir = cache_dir or default_cache_dir()
        try:
            return read_model(*find_hf_folder(name, tokenizer, cache_dir, check_config), cache_dir)
        except OSError as error:
            raise UserError(f"Can't read {error.filename or name}: {error.strerror or error}.") from error

    def identity(self, folder: Path, cache_dir: Path) -> Identity:
        return identity_of(folder, cache_dir)

    def layout_problems(self, role: str, arch: Architecture, config: RunConfig, leads: bool) -> Iterator[Problem]:
        reason = "on a model that transformers runs whole. Use trainer.devices instead."
        axes = [axis for axis in ("tp", "pp", "cp", "ep") if leads and getattr(config.parallel, axis) > 1]
        return (unused(f"parallel.{axis}", reason) for axis in axes)

    def pair_layers(self, arch: Architecture) -> list[str]:
        return []

    def held_parameters(self, arch: Architecture, parallel: ParallelConfig, stage: int) -> tuple[int, int]:
        return parameter_count(arch) if stage == parallel.pp - 1 else 0, 0

    def values_at_work(self, arch: Architecture, length: int) -> float:
        assert isinstance(arch, TransformersArchitecture)
        scores = 3 * arch.num_attention_heads * length if arch.builds_scores else 0
        return 4 * arch.hidden_size + max(3 * arch.ffn_hidden_size, scores)

    def weights_for_ranks(self, model: Model, cache_dir: Path) -> Path | None:
        return model.path

    def frozen(self, files: ModelFiles, parallel: ParallelConfig, length: int, slot: "Slot") -> FrozenModel:
        from nemo_kd.backends.transformers.model import LastStageModel

        assert files.weights
        return LastStageModel(files.weights)
