"""Models of the native families, in Megatron-Core's layers."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_kd.architecture import Architecture, pair_layers, tensor_shapes
from nemo_kd.architecture.description import ATTENTION, MAMBA, MLP
from nemo_kd.architecture.tensors import OUTPUT, sections, split_axis
from nemo_kd.backends.base import Backend, FrozenModel, ModelFiles, TrainedModel
from nemo_kd.backends.hollow import HollowModel
from nemo_kd.checkpoints import Model, open_model, sharded_weights, write_hf, write_nemo_context
from nemo_kd.checkpoints.distributed import read_distributed
from nemo_kd.checkpoints.model import Identity
from nemo_kd.checkpoints.storage.stored import CheckpointFiles, Stored
from nemo_kd.config.layout import model_problems
from nemo_kd.config.models import ATTENTION_TARGETS
from nemo_kd.config.schema import ParallelConfig, RunConfig
from nemo_kd.errors import Problem, UserError, unused

if TYPE_CHECKING:
    from nemo_kd.modeling.payload import Slot


class MegatronBackend(Backend):
    def open(self, name: str, tokenizer: str | None = None, cache_dir: Path | None = None) -> Model:
        model = open_model(name, tokenizer=tokenizer, cache_dir=cache_dir)
        if model.kind != "lm":
            raise UserError(f"{model.path} is a {model.kind} model. Distillation needs a language model.")
        return model

    def identity(self, folder: Path, cache_dir: Path) -> Identity:
        return open_model(folder, cache_dir=cache_dir).identity

    def layout_problems(self, role: str, arch: Architecture, config: RunConfig, leads: bool) -> Iterator[Problem]:
        return model_problems(role, arch, config.parallel, packed=config.data.pack)

    def student_problems(self, arch: Architecture, config: RunConfig) -> Iterator[Problem]:
        lora, parallel = config.student.lora, config.parallel
        if arch.num_moe_experts and parallel.tp > 1 and not parallel.sp:
            yield parallel.invalid("parallel.tp", "trains experts only with parallel.sp=true. Add that.")
        if arch.hybrid_override_pattern and parallel.recompute != "none":
            yield unused("parallel.recompute", "on a student that is a Mamba stack. Remove it.")
        if not lora.rank:
            return
        if arch.hybrid_override_pattern:
            yield config.invalid("student.lora.rank", "can't adapt a student that is a Mamba stack. Remove it.")
        elif arch.num_moe_experts and set(lora.targets or ()) - set(ATTENTION_TARGETS):
            reason = f"can't adapt experts. Choose from {', '.join(ATTENTION_TARGETS)}."
            yield config.invalid("student.lora.targets", reason)
        if arch.num_layers < (chunks := parallel.pp * (parallel.vpp or 1)):
            reason = f"leaves some of its {chunks} chunks with no layer, and so with no adapter to train. Lower it."
            yield parallel.invalid("parallel.pp", reason)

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

    def frozen_linears(self, arch: Architecture, config: RunConfig, stage: int, world_size: int) -> tuple[float, float]:
        parallel, counts = config.parallel, dict.fromkeys(layers_on(arch, config.parallel, stage), 0.0)
        for name, shape in tensor_shapes(arch).items():
            layer = re.match(r"decoder\.layers\.(\d+)", name)
            if layer and int(layer[1]) in counts and len(shape) == 2 and split_axis(name) is not None:
                counts[int(layer[1])] += math.prod(shape) / parallel.tp / (parallel.ep if ".experts." in name else 1)
        return sum(counts.values()), max(counts.values(), default=0)

    def adapter_parameters(self, arch: Architecture, config: RunConfig, stage: int) -> float:
        """One of an adapter's two matrices is split as its weight is, and each rank has the other whole."""
        lora, count = config.student.lora, 0.0
        adapted = tuple(f"{target}.weight" for target in lora.targets_in(has_experts=bool(arch.num_moe_experts)))
        for name, shape in tensor_shapes(arch).items():
            if name.startswith("decoder.layers.0.") and name.endswith(adapted):
                axis = split_axis(name) or 0
                count += (lora.rank or 0) * (shape[axis] / config.parallel.tp + shape[1 - axis])
        return count * len(layers_on(arch, config.parallel, stage))

    def kept_values(self, arch: Architecture, config: RunConfig, layer: int, size: int, recompute: str) -> float:
        parallel = config.parallel
        queries, keys = arch.num_attention_heads * arch.kv_channels, arch.num_query_groups * arch.kv_channels
        neurons = arch.ffn_hidden_size * (arch.moe_router_topk if arch.num_moe_experts else 1)
        neurons += arch.moe_shared_expert_intermediate_size or 0
        # Each token is copied for each of its experts, and whole on every tensor-parallel rank.
        sent = arch.moe_router_topk * arch.hidden_size * parallel.tp if arch.num_moe_experts else 0
        recomputed = recompute == "selective" and not arch.num_moe_experts
        inside = {
            ATTENTION: 3 * queries + 2 * keys * parallel.cp,
            MLP: 0 if recomputed else neurons * (3 if arch.gated_linear_unit else 2) + sent,
            MAMBA: 3 * sum(sections(arch, "mixer.in_proj.weight").values()),
        }
        stream = arch.hidden_size / (parallel.tp if parallel.sp else 1)
        return sum((2 + arch.post_norms) * stream + inside[block] / parallel.tp for block in arch.blocks(layer))

    def weights_for_ranks(self, model: Model, cache_dir: Path) -> Path:
        return sharded_weights(model, cache_dir)

    def write_context(self, model: Model, folder: Path) -> None:
        write_nemo_context(model, folder)

    def write_hf(self, model: Model, folder: Path) -> None:
        write_hf(model, folder)

    def adapter_tensors(self, checkpoint: Path) -> dict[str, Stored]:
        files = CheckpointFiles.of(checkpoint / "weights")
        found, _ = read_distributed(files, lambda key: ".lora." in key and not key.startswith("optimizer."))
        return {name: stored for name, ((stored,),) in found.items()}

    def frozen(self, files: ModelFiles, config: RunConfig, length: int, slot: "Slot") -> FrozenModel:
        from nemo_kd.backends.megatron.model import MegatronModel

        return MegatronModel.of(files, config.parallel, length, slot)

    def trained(self, files: ModelFiles, config: RunConfig) -> TrainedModel:
        from nemo_kd.backends.megatron.student import MegatronStudent

        return MegatronStudent.of(files, config)

    def hollow(self, arch: Architecture) -> HollowModel:
        from nemo_kd.backends.megatron.hollow import HollowMegatron

        return HollowMegatron(arch)


def layers_on(arch: Architecture, parallel: ParallelConfig, stage: int) -> list[int]:
    chunks = parallel.pp * (parallel.vpp or 1)
    each, extra = divmod(arch.num_layers, chunks)
    starts = ((chunk * each + min(chunk, extra), each + (chunk < extra)) for chunk in range(stage, chunks, parallel.pp))
    return [layer for start, count in starts for layer in range(start, start + count)]
