"""The record of what a pruning keeps and how it chose, and cutting a model's tensors by it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Final

import torch
from pydantic import BaseModel
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.storage.stored import LazyTensors
from nemo_kd.config.prune import AXES

VERSION: Final = 1
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")

# What each module's dimensions index. A bias runs along the first.
_DIMENSIONS: dict[str, tuple[str | None, ...]] = {
    "word_embeddings": (None, "channels"),
    "position_embeddings": (None, "channels"),
    "input_layernorm": ("channels",),
    "linear_qkv": ("qkv", "channels"),
    "q_layernorm": (None,),
    "k_layernorm": (None,),
    "linear_proj": ("channels", "heads"),
    "pre_mlp_layernorm": ("channels",),
    "post_layernorm": ("channels",),
    "linear_fc1": ("gate_and_up", "channels"),
    "linear_fc2": ("channels", "neurons"),
    "final_layernorm": ("channels",),
    "output_layer": (None, "channels"),
}


class Removal(BaseModel):
    layer: int
    kl: float  # from the source, on the calibration tokens, once this layer and those before it in the list are gone


class Width(BaseModel):
    """Indices are the source's, in its order. An axis that is not cut has no entry."""

    channels: list[int] | None = None
    neurons: dict[int, list[int]] = {}  # by layer
    heads: dict[int, list[int]] = {}  # by layer; a group is kept with its heads


class Candidate(BaseModel):
    sizes: dict[str, int]
    kl: float  # from the source, after a short calibration


class RefitRecord(BaseModel):
    corpus_tokens: int
    written_tokens: int  # that the source generated
    checksum: str  # of the fitted weights


class PruningPlan(BaseModel):
    version: int = VERSION
    before: dict[str, int]  # the size of each axis, and `parameters`
    after: dict[str, int]
    layers: list[int]
    removals: list[Removal]
    width: Width
    candidates: list[Candidate] = []  # the shapes that were compared for a budget
    refit: RefitRecord | None = None


def sizes_of(arch: Architecture) -> dict[str, int]:
    return {**{axis: getattr(arch, axis) for axis in AXES}, "parameters": parameter_count(arch)}


def describe_cut(source: Architecture, student: Architecture) -> str:
    """Empty if nothing is cut."""
    sizes = ((axis, getattr(source, axis), getattr(student, axis)) for axis in AXES)
    return ", ".join(f"{axis} {before} -> {after}" for axis, before, after in sizes if before != after)


def cut_model(model: Model, plan: PruningPlan) -> Model:
    """With the source's weights as they are, before any refit."""
    origins, sizes = source_names(model.tensors, plan.layers), {axis: plan.after[axis] for axis in AXES}
    return replace(
        model,
        architecture=replace(model.architecture.with_layers(plan.layers), **sizes),  # type: ignore[arg-type]
        tensors=cut_tensors(model.architecture, model.tensors, plan.layers, plan.width),
        full_precision=frozenset(name for name in origins if origins[name] in model.full_precision),
        path=None,
        layout=None,  # the new sizes need not divide as the source's did
        identity=model.identity.derived(VERSION, plan.layers, plan.width.model_dump()),
    )


def source_names(source: Iterable[str], layers: Sequence[int]) -> dict[str, str]:
    """For each tensor of a student that keeps these layers, the one that it is cut from."""
    names = {}
    for name in source:
        if not (match := _IN_LAYER.fullmatch(name)):
            names[name] = name
        elif int(match[1]) in layers:
            names[f"decoder.layers.{layers.index(int(match[1]))}.{match[2]}"] = name
    return names


def cut_tensors(arch: Architecture, source: Mapping[str, Tensor], layers: Sequence[int], width: Width) -> LazyTensors:
    """The student's tensors. Each is cut from the source when asked for, and keeps its dtype."""
    origins = source_names(source, layers)
    return LazyTensors({name: partial(_cut, arch, source, origins[name], width) for name in origins})


def _cut(arch: Architecture, source: Mapping[str, Tensor], name: str, width: Width) -> Tensor:
    *_, module, part = name.split(".")
    tensor, layer = source[name], int(match[1]) if (match := _IN_LAYER.fullmatch(name)) else -1
    for dimension, axis in enumerate(_DIMENSIONS[module][: tensor.dim()]):
        if (indices := kept_indices(arch, width, axis, layer)) is not None:
            tensor = tensor.index_select(dimension, indices)
    if not width.channels or part != "weight":
        return tensor
    scale = math.sqrt(arch.hidden_size / len(width.channels))
    if module == "word_embeddings" and arch.scales_embedding:  # the model's own factor shrinks with its width
        return (tensor.float() * scale).to(tensor.dtype)
    # A tied output layer has then grown by as much as the final norm's gain would.
    has_grown = module == "final_layernorm" and arch.scales_embedding and arch.share_embeddings_and_output_weights
    if _DIMENSIONS[module] == ("channels",) and not has_grown:
        # A norm divides by a mean over the width. With the weak channels gone that mean is larger.
        offset = float(arch.layernorm_zero_centered_gamma)
        tensor = ((tensor.float() + offset) * scale - offset).to(tensor.dtype)
    return tensor


def kept_indices(arch: Architecture, width: Width, axis: str | None, layer: int) -> Tensor | None:
    """`None` if the axis is kept whole."""
    if axis == "channels" and width.channels:
        return torch.tensor(width.channels)
    if axis in ("neurons", "gate_and_up") and layer in width.neurons:
        neurons = torch.tensor(width.neurons[layer])
        doubled = axis == "gate_and_up" and arch.gated_linear_unit
        return torch.cat([neurons, neurons + arch.ffn_hidden_size]) if doubled else neurons
    if axis in ("heads", "qkv") and layer in width.heads:
        blocks = torch.tensor(width.heads[layer] if axis == "heads" else _qkv_blocks(arch, width.heads[layer]))
        return (blocks[:, None] * arch.kv_channels + torch.arange(arch.kv_channels)).flatten()
    return None


def _qkv_blocks(arch: Architecture, heads: Sequence[int]) -> list[int]:
    """The head-sized blocks of rows that these heads need: each one's query, and its group's key and value."""
    per_group = arch.num_attention_heads // arch.num_query_groups
    blocks = set()
    for head in heads:
        group, place = divmod(head, per_group)
        blocks |= {group * (per_group + 2) + offset for offset in (place, per_group, per_group + 1)}
    return sorted(blocks)
