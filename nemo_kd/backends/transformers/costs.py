"""What a plan needs to know of a model that `transformers` runs, from the shapes of its modules."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from nemo_kd.backends import anatomy
from nemo_kd.backends.transformers.architecture import TransformersArchitecture
from nemo_kd.config.models import LoraConfig, Target
from nemo_kd.config.schema import RunConfig

_RECURRENCE = 18  # what torch's own scans keep, in fp32, for each channel that they mix; fitted to Qwen3.5


def adapted_linears(
    model: nn.Module, arch: TransformersArchitecture, lora: LoraConfig
) -> Iterator[tuple[int, Target, list[Any]]]:
    """For each layer and target, those that read the same input. A recurrence counts as attention."""
    targets = lora.targets_in(has_experts=bool(arch.num_moe_experts))
    for index, layer in enumerate(anatomy.layers_of(model)):
        for block in anatomy.blocks(layer, arch.state_width):
            kinds: tuple[Target, Target] = (
                ("linear_fc1", "linear_fc2") if block.is_mlp else ("linear_qkv", "linear_proj")
            )
            owner = type(layer.get_submodule(block.owner)).__name__
            writers = [] if "Mamba" in owner or "Mixer" in owner else [block.writer]  # their kernels bypass its call
            for target, names in zip(kinds, (block.readers, writers), strict=True):
                if target in targets and names:
                    yield index, target, list(map(layer.get_submodule, names))


def adapter_parameters(arch: TransformersArchitecture, lora: LoraConfig) -> int:
    groups = (list(map(anatomy.matrix, linears)) for *_, linears in adapted_linears(arch.skeleton, arch, lora))
    return (lora.rank or 0) * sum(matrices[0].size(1) + sum(map(len, matrices)) for matrices in groups)


def frozen_parameters(arch: TransformersArchitecture, shards: int) -> int:
    """On one rank, with the embedding or the two layers that it has gathered. The rest is whole."""
    model = arch.skeleton
    total = sum(weight.numel() for name, weight in model.named_parameters() if not anatomy.is_in_a_tower(name))
    embedding = model.get_input_embeddings().weight.numel() * (not arch.share_embeddings_and_output_weights)
    layers = [sum(weight.numel() for weight in layer.parameters()) for layer in anatomy.layers_of(model)]
    if shards == 1:
        return total
    gathered = max([embedding, *map(sum, zip(layers, [*layers[1:], 0], strict=False))])
    return total - (embedding + sum(layers)) * (shards - 1) // shards + gathered


def kept_values(arch: TransformersArchitecture, index: int, config: RunConfig, size: int, recompute: str) -> float:
    """For each token, what a layer keeps for the backward pass, counted in values of `size` bytes."""
    layers, width, in_fp32 = anatomy.layers_of(arch.skeleton), arch.state_width, 4 / size
    length, is_selective = config.data.seq_length, recompute == "selective"
    if not layers:
        return 30 * width
    layer, total = layers[index], 0.0
    norms = [each for name, each in layer.named_modules() if "Norm" in type(each).__name__ and "." not in name]
    # Gemma's and Qwen3.5's norms apply their gain in fp32.
    for_the_gain = 0 if config.student.lora.rank else in_fp32 if arch.model_type.startswith(("gemma", "qwen3_5")) else 1
    total += len(norms) * width * (in_fp32 + for_the_gain)
    for block in anatomy.blocks(layer, width):
        owner, inner = layer.get_submodule(block.owner), anatomy.matrix(layer.get_submodule(block.writer)).size(1)
        read = sum(len(anatomy.matrix(layer.get_submodule(name))) for name in block.readers)
        total += width
        if block.is_mlp:
            total += 0 if is_selective else 2 * read
        elif hasattr(owner, "A_log"):
            total += read + _RECURRENCE * inner * in_fp32
        else:
            has_scores = arch.skeleton.config._attn_implementation == "eager" and hasattr(owner, "head_dim")
            total += (
                read
                + (2 if hasattr(owner, "head_dim") else 3) * inner
                + has_scores * arch.num_attention_heads * length * (1 + in_fp32 * (size == 2))
            )
            total += hasattr(owner, "q_norm") * read * (1 + in_fp32)
    if anatomy.experts_name(layer) and not is_selective:
        total += arch.moe_router_topk * (4 * (arch.ffn_hidden_size or width) + 3 * width)
    return total
