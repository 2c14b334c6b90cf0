"""Cutting a model's tensors by a plan, before any refit. Each is cut when it is asked for, and keeps its type."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.architecture.tensors import Shape
from nemo_kd.backends import anatomy
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.storage.stored import LazyTensors
from nemo_kd.errors import UserError
from nemo_kd.pruning.plan import VERSION, Width

_OF_AN_EXPERT = re.compile(r"(?<=local_experts\.)\d+")
# What each of Megatron's modules' dimensions index. A bias runs along the first.
_DIMENSIONS: dict[str, tuple[str | None, ...]] = {
    "word_embeddings": (None, "channels"),
    "position_embeddings": (None, "channels"),
    "input_layernorm": ("channels",),
    "linear_qkv": ("qkv", "channels"),
    "linear_proj": ("channels", "heads"),
    "pre_mlp_layernorm": ("channels",),
    "post_layernorm": ("channels",),
    "linear_fc1": ("gate_and_up", "channels"),
    "linear_fc2": ("channels", "neurons"),
    "router": ("experts", "channels"),
    "shared_experts": (None, "channels"),  # its gate
    "final_layernorm": ("channels",),
    "output_layer": (None, "channels"),
}


def cut_model(model: Model, target: Architecture, layers: Sequence[int], width: Width) -> Model:
    source, tensors, origins = model.architecture, LazyTensors(), {}
    prefix = "decoder.layers" if source.is_native else anatomy.layers_name(source.skeleton)  # type: ignore[attr-defined]
    for name, shape in tensor_shapes(target).items():
        layer, origins[name], inner = -1, name, name
        if match := re.fullmatch(rf"{prefix}\.(\d+)\.(.+)", name):
            layer, inner = layers[int(match[1])], match[2]
            origins[name] = f"{prefix}.{layer}.{inner}"
            if (expert := _OF_AN_EXPERT.search(inner)) and layer in width.experts:
                origins[name] = _OF_AN_EXPERT.sub(str(width.experts[layer][int(expert[0])]), origins[name])
        if origins[name] not in model.tensors:
            raise _unknown(name)
        cut = (
            partial(_native, source, inner, layer, width)
            if source.is_native
            else partial(_by_shape, source, inner, layer, width, layers, shape)
        )
        tensors[name] = partial(_read, model.tensors, origins[name], cut)
    return replace(
        model,
        architecture=target,
        tensors=tensors,
        full_precision=frozenset(name for name in origins if origins[name] in model.full_precision),
        path=None,
        layout=None,  # the new sizes need not divide as the source's did
        identity=model.identity.derived(VERSION, list(layers), width.model_dump()),
    )


def _read(tensors: Mapping[str, Tensor], name: str, cut: Callable[[Tensor], Tensor]) -> Tensor:
    return cut(tensors[name])


def _native(arch: Architecture, name: str, layer: int, width: Width, tensor: Tensor) -> Tensor:
    *_, module, part = ["", *name.split(".")]
    neurons = width.neurons.get(layer)
    if (expert := _OF_AN_EXPERT.search(name)) and layer in width.expert_neurons:
        neurons = width.expert_neurons[layer][int(expert[0])]
    heads = width.heads.get(layer)
    kept = {"channels": width.channels, "neurons": neurons, "experts": width.experts.get(layer)}
    kept["gate_and_up"] = neurons and _in_each_part(neurons, arch.ffn_hidden_size, 1 + arch.gated_linear_unit)
    kept |= (
        {"heads": _runs(heads, arch.kv_channels), "qkv": _runs(_qkv_blocks(arch, heads), arch.kv_channels)}
        if heads
        else {}
    )
    for dimension, axis in enumerate(_DIMENSIONS.get(module, ())[: tensor.dim()]):
        if indices := kept.get(axis or ""):
            tensor = tensor.index_select(dimension, torch.tensor(indices))
    if not width.channels or part != "weight":
        return tensor
    scale = math.sqrt(arch.hidden_size / len(width.channels))
    if module == "word_embeddings" and arch.scales_embedding:  # the model's own factor shrinks with its width
        return (tensor.float() * scale).to(tensor.dtype)
    # A tied output layer has then grown by as much as the final norm's gain would.
    has_grown = module == "final_layernorm" and arch.scales_embedding and arch.share_embeddings_and_output_weights
    if _DIMENSIONS.get(module) == ("channels",) and not has_grown:
        # A norm divides by a mean over the width. With the weak channels gone that mean is larger.
        offset = float(arch.layernorm_zero_centered_gamma)
        tensor = ((tensor.float() + offset) * scale - offset).to(tensor.dtype)
    return tensor


def _by_shape(
    arch: Any, name: str, layer: int, width: Width, layers: Sequence[int], shape: Shape, tensor: Tensor
) -> Tensor:
    """For any family: a dimension that the smaller config shortens is one that lists layers, experts or neurons."""
    modules = anatomy.layers_of(arch.skeleton)[layer]
    experts, kept = anatomy.experts_name(modules), width.experts.get(layer)
    if layer >= 0 and name.startswith(f"{experts}."):
        tensor = tensor[kept] if kept and len(tensor) != shape[0] else tensor
        if tensor.shape == shape:
            return tensor
        is_woven = not modules.get_submodule(str(experts)).is_concatenated  # gate, up, gate, up
        own = zip(tensor, width.expert_neurons[layer], strict=True)
        return torch.stack(
            [_narrowed(name, each, shape[1:], rows, arch.ffn_hidden_size, is_woven) for each, rows in own]
        )
    if tensor.shape == shape:
        return tensor
    if layer < 0:  # such as Gemma 4's embeddings for each layer
        return _narrowed(name, tensor, shape, layers, arch.num_layers, is_woven=True)
    for block in anatomy.blocks(modules, arch.state_width):
        if block.is_mlp and layer in width.neurons and name.startswith((block.owner, *block.readers)):
            whole = anatomy.matrix(modules.get_submodule(block.writer)).size(1)
            if not (kept and name.startswith(str(anatomy.router_name(modules, arch.state_width)))):
                return _narrowed(name, tensor, shape, width.neurons[layer], whole)
    return _narrowed(name, tensor, shape, kept or (), arch.num_experts)


def _narrowed(
    name: str, tensor: Tensor, shape: Shape, kept: Sequence[int], whole: int, is_woven: bool = False
) -> Tensor:
    """The dimension may hold several entries for each of the `whole`: side by side if woven, and else in parts."""
    for dimension, (have, wanted) in enumerate(zip(tensor.shape, shape, strict=True)):
        if have != wanted:
            if not kept or have * len(kept) != wanted * whole:
                raise _unknown(name)
            indices = _runs(kept, have // whole) if is_woven else _in_each_part(kept, whole, have // whole)
            tensor = tensor.index_select(dimension, torch.tensor(indices))
    return tensor


def _unknown(name: str) -> UserError:
    return UserError(f"Pruning doesn't know how to cut this family's {name}. Cut along another axis.")


def _runs(kept: Iterable[int], length: int) -> list[int]:
    return [each * length + offset for each in kept for offset in range(length)]


def _in_each_part(kept: Sequence[int], whole: int, parts: int) -> list[int]:
    return [part * whole + each for part in range(parts) for each in kept]


def _qkv_blocks(arch: Architecture, heads: Sequence[int]) -> list[int]:
    """The head-sized blocks of rows that these heads need: each one's query, and its group's key and value."""
    per_group = arch.num_attention_heads // arch.num_query_groups
    blocks = set()
    for head in heads:
        group, place = divmod(head, per_group)
        blocks |= {group * (per_group + 2) + offset for offset in (place, per_group, per_group + 1)}
    return sorted(blocks)
