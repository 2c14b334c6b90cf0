"""Models of the native families, in Megatron-Core's layers."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_kd.architecture import Architecture, pair_layers, tensor_shapes
from nemo_kd.architecture.tensors import OUTPUT, split_axis
from nemo_kd.backends.base import Backend, FrozenModel, ModelFiles
from nemo_kd.checkpoints import Model, open_model, sharded_weights
from nemo_kd.checkpoints.model import Identity
from nemo_kd.config.layout import model_problems
from nemo_kd.config.schema import ParallelConfig, RunConfig
from nemo_kd.errors import Problem, UserError

if TYPE_CHECKING:
    from nemo_kd.modeling.payload import Slot


class MegatronBackend(Backend):
    splits_models = True

    def open(self, name: str, tokenizer: str | None = None, cache_dir: Path | None = None) -> Model:
        model = open_model(name, tokenizer=tokenizer, cache_dir=cache_dir)
        if model.kind != "lm":
            raise UserError(f"{model.path} is a {model.kind} model. Distillation needs a language model.")
        return model

    def identity(self, folder: Path, cache_dir: Path) -> Identity:
        return open_model(folder, cache_dir=cache_dir).identity

    def layout_problems(self, role: str, arch: Architecture, config: RunConfig, leads: bool) -> Iterator[Problem]:
        return model_problems(role, arch, config.parallel, packed=config.data.pack)

    def pair_layers(self, arch: Architecture) -> list[str]:
        return pair_layers(arch)

    def held_parameters(self, arch: Architecture, parallel: ParallelConfig, stage: int) -> tuple[int, int]:
        layers, is_last, shapes = layers_on(arch, parallel, stage), stage == parallel.pp - 1, tensor_shapes(arch)
        if stage > 0:  # a tied output layer is a copy
            shapes[OUTPUT] = (arch.vocab_size, arch.hidden_size)
        counts = [0, 0]
        for name, shape in shapes.items():
            layer = re.match(r"decoder\.layers\.(\d+)", name)
            if int(layer[1]) in layers if layer else stage == 0 if name.startswith("embedding") else is_last:
                counts[".experts." in name] += math.prod(shape) // (1 if split_axis(name) is None else parallel.tp)
        return counts[0], counts[1] // parallel.ep

    def weights_for_ranks(self, model: Model, cache_dir: Path) -> Path:
        return sharded_weights(model, cache_dir)

    def frozen(self, files: ModelFiles, parallel: ParallelConfig, length: int, slot: "Slot") -> FrozenModel:
        from nemo_kd.backends.megatron.model import MegatronModel

        return MegatronModel.of(files, parallel, length, slot)


def layers_on(arch: Architecture, parallel: ParallelConfig, stage: int) -> list[int]:
    chunks = parallel.pp * (parallel.vpp or 1)
    each, extra = divmod(arch.num_layers, chunks)
    starts = ((chunk * each + min(chunk, extra), each + (chunk < extra)) for chunk in range(stage, chunks, parallel.pp))
    return [layer for start, count in starts for layer in range(start, start + count)]
