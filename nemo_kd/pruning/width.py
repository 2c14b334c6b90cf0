"""Choosing the channels, neurons, heads and experts to keep."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.backends import anatomy
from nemo_kd.backends.hollow import Experts
from nemo_kd.data import Sample
from nemo_kd.pruning.calibration import batched, calibration_documents
from nemo_kd.pruning.plan import Width
from nemo_kd.pruning.progress import with_progress
from nemo_kd.pruning.stack import Flow, Stack, require_finite


def choose_width(
    source: Stack, target: Architecture, layers: Sequence[int], samples: Iterable[Sample], tokens: int
) -> Width:
    """By the size of what each part contributes in one forward pass.

    It measures the model made of `layers`, since that is the one to be narrowed.
    """
    arch, width, votes = source.arch, Width(), list[Tensor]()
    flows = list(map(source.start, batched(calibration_documents(samples, tokens, arch.short_length))))
    shapes, prefix = tensor_shapes(target), anatomy.layers_name(source.module)
    for place, index in enumerate(with_progress(layers, "Measuring width", "layer")):
        with source.loaded(index) as layer:
            measured = _Importance(source, layer, has_heads=target.num_attention_heads < arch.num_attention_heads)
            flows = [measured.observe(index, flow) for flow in flows]
        votes += (measured.inputs[name] for block in measured.blocks for name in block.readers[:1])
        for block in measured.blocks:
            if block.is_mlp:
                writer = layer.get_submodule(block.writer)
                shape = shapes.get(f"{prefix}.{place}.{block.writer}.weight", writer.weight.shape)  # or it is shared
                scores, count = measured.inputs[block.writer], shape[not anatomy.is_transposed(writer)]
                if scores.ndim and count < len(scores):
                    width.neurons[index] = _top(scores, count)
            elif measured.has_heads:
                width.heads[index] = _top_heads(measured.heads, measured.groups, target)
        if measured.experts:
            kept = list(range(measured.experts.count))
            if target.num_experts < arch.num_experts:
                width.experts[index] = kept = _top_experts(measured.saliency(), target)
            if target.ffn_hidden_size < arch.ffn_hidden_size:
                width.expert_neurons[index] = [_top(measured.inputs[each], target.ffn_hidden_size) for each in kept]
    finals = [require_finite(source.final(flow)) for flow in flows]
    if target.hidden_size < arch.hidden_size:  # each module that reads the hidden state shares one vote among them
        votes.append(sum(_added(final, source.hollow.head(final).weight) for final in finals))  # type: ignore[arg-type]
        width.channels = _top(F.normalize(torch.stack(votes), p=1, dim=1).sum(0), target.hidden_size)
    return width


class _Importance:
    """Sums over tokens, for one layer."""

    def __init__(self, source: Stack, layer: Any, has_heads: bool) -> None:
        self._source, self._layer, self.has_heads = source, layer, has_heads
        self.blocks, self.experts = anatomy.blocks(layer, source.hollow.width), source.hollow.experts(layer)
        self.inputs: dict[str | int, Tensor] = defaultdict(lambda: torch.zeros(()))  # by module, or by expert
        self.heads = self.groups = torch.zeros(())
        self._lengths, self._picks = torch.zeros(2, self.experts.count if self.experts else 0)

    def observe(self, index: int, flow: Flow) -> Flow:
        names, routed = (
            [name for block in self.blocks for name in (*block.readers[:1], block.writer)],
            dict[str, Tensor](),
        )
        with self.experts.watching(routed) if self.experts else contextlib.nullcontext():
            seen = self._source.watch(index, flow, names)
        for name in filter(seen.__contains__, names):
            self.inputs[name] = self.inputs[name] + _added(seen[name], anatomy.matrix(self._layer.get_submodule(name)))
        for block in (block for block in self.blocks if self.has_heads and not block.is_mlp):
            arch, weight = self._source.arch, self._layer.get_submodule(block.writer).weight
            self.heads = self.heads + _contributions(seen[block.writer], weight, arch.num_attention_heads)
            self.groups = self.groups + _contributions(seen[block.writer], weight, arch.num_query_groups)
        if self.experts:
            self._observe_experts(self.experts, flow.rows(routed["inputs"]), flow.rows(routed["gates"]))
        return flow.at(seen[""])

    def saliency(self) -> Tensor:
        """REAP's (arXiv 2510.13999): over an expert's own tokens, the mean of its gate times its output's length."""
        return self._lengths / self._picks.clamp(min=1)

    def _observe_experts(self, experts: Experts, inputs: Tensor, gates: Tensor) -> None:
        for expert in range(experts.count):
            rows, (_, weight, bias) = gates[:, expert].nonzero()[:, 0], experts.writer(expert)
            activations, gate = experts.activations(expert, inputs[rows]), gates[rows, expert, None]
            self.inputs[expert] = self.inputs[expert] + _added(activations * gate, weight)
            self._lengths[expert] += (F.linear(activations, weight, bias) * gate).norm(dim=1).sum().item()
            self._picks[expert] += len(rows)


def _added(x: Tensor, weight: Tensor) -> Tensor:
    """The squared length of what each input adds to a matrix's output."""
    return (x.square().sum(0) * torch.linalg.vector_norm(weight, dim=0).square()).cpu()


def _contributions(x: Tensor, weight: Tensor, parts: int) -> Tensor:
    """The length of what each of `parts` equal runs of inputs adds to the output, summed over tokens."""
    x, weight = x.unflatten(1, (parts, -1)), weight.unflatten(1, (parts, -1))
    gram = torch.einsum("dpi,dpj->pij", weight, weight)  # avoids a [tokens, parts, hidden] tensor
    return (torch.einsum("tpi,pij->tpj", x, gram) * x).sum(-1).clamp(min=0).sqrt().sum(0).cpu()


def _top(scores: Tensor, count: int) -> list[int]:
    return sorted(scores.argsort(descending=True, stable=True)[:count].tolist())


def _top_in_groups(scores: Tensor, groups: Iterable[int], each: int) -> list[int]:
    """`scores` is [groups, members]."""
    return [group * scores.size(1) + place for group in groups for place in _top(scores[group], each)]


def _top_heads(heads: Tensor, groups: Tensor, target: Architecture) -> list[int]:
    each = target.num_attention_heads // target.num_query_groups
    return _top_in_groups(heads.view(len(groups), -1), _top(groups, target.num_query_groups), each)


def _top_experts(saliency: Tensor, target: Architecture) -> list[int]:
    """A router that first picks groups of experts needs groups of one size."""
    groups = target.expert_groups
    return _top_in_groups(saliency.view(groups, -1), range(groups), target.num_experts // groups)
