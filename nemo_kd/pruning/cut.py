"""Applying a plan to a model's tensors."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.pruning.plan import Width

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
    "linear_fc1": ("gate_and_up", "channels"),
    "linear_fc2": ("channels", "neurons"),
    "final_layernorm": ("channels",),
    "output_layer": (None, "channels"),
}


class CutTensors(Mapping[str, Tensor]):
    """The student's tensors. Each is cut from the source when asked for, and keeps its dtype."""

    def __init__(self, arch: Architecture, source: Mapping[str, Tensor], layers: Sequence[int], width: Width) -> None:
        self._arch, self._source, self._width = arch, source, width
        renumbered = {layer: index for index, layer in enumerate(layers)}
        self._origins: dict[str, tuple[str, int]] = {}  # the source's name and layer (-1 outside the layers)
        for name in source:
            if not (match := _IN_LAYER.fullmatch(name)):
                self._origins[name] = name, -1
            elif (layer := int(match[1])) in renumbered:
                self._origins[f"decoder.layers.{renumbered[layer]}.{match[2]}"] = name, layer

    def __iter__(self) -> Iterator[str]:
        return iter(self._origins)

    def __len__(self) -> int:
        return len(self._origins)

    def __contains__(self, name: object) -> bool:
        return name in self._origins

    def __getitem__(self, name: str) -> Tensor:
        origin, layer = self._origins[name]
        *_, module, part = origin.split(".")
        tensor = self._source[origin]
        for dimension, axis in enumerate(_DIMENSIONS[module][: tensor.dim()]):
            if (indices := self._indices(axis, layer)) is not None:
                tensor = tensor.index_select(dimension, indices)
        if self._width.channels and part == "weight" and _DIMENSIONS[module] == ("channels",):
            # A norm divides by a mean over the width. With the weak channels gone that mean is larger.
            scale = math.sqrt(self._arch.hidden_size / len(self._width.channels))
            offset = float(self._arch.layernorm_zero_centered_gamma)
            tensor = ((tensor.float() + offset) * scale - offset).to(tensor.dtype)
        return tensor

    def source_name(self, name: str) -> str:
        return self._origins[name][0]

    def _indices(self, axis: str | None, layer: int) -> Tensor | None:
        arch, width = self._arch, self._width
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
