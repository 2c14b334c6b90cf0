"""Choosing channels, neurons, heads and groups, by the size of what each contributes in one forward pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.checkpoints import Model
from nemo_kd.pruning.calibration import Sample, calibration_batches
from nemo_kd.pruning.forward import Piece, require_finite
from nemo_kd.pruning.plan import Width
from nemo_kd.pruning.progress import counted


def choose_width(
    model: Model, target: Architecture, layers: Sequence[int], samples: Iterable[Sample], tokens: int, device: str
) -> Width:
    """Measures the model made of `layers`, since that is the one to be narrowed."""
    arch, importance = model.architecture, _Importance(model.architecture)
    batches = calibration_batches(samples, tokens, device, arch.short_length)
    states = list(map(Piece(model, device).embed, batches))
    for layer in counted(layers, "Measuring width", "layer"):
        piece = Piece(model, device, importance.observe)
        for index, batch in enumerate(batches):
            states[index] = piece.layer(layer, states[index], batch)
    piece = Piece(model, device)
    for state in states:
        importance.observe("output_layer", require_finite(piece.final_norm(state)), piece.output_weight())

    width = Width()
    if target.hidden_size < arch.hidden_size:
        width.channels = _top(importance.channels(), target.hidden_size)
    if target.ffn_hidden_size < arch.ffn_hidden_size:
        width.neurons = {layer: _top(importance.neurons(layer), target.ffn_hidden_size) for layer in layers}
    if target.num_attention_heads < arch.num_attention_heads:
        width.heads = {layer: _top_heads(*importance.attention(layer), target) for layer in layers}
    return width


class _Importance:
    """Sums over tokens, by linear module."""

    def __init__(self, arch: Architecture) -> None:
        self._arch = arch
        self._inputs: dict[str, Tensor] = defaultdict(_zero)
        self._heads: dict[str, Tensor] = defaultdict(_zero)
        self._groups: dict[str, Tensor] = defaultdict(_zero)

    def observe(self, module: str, x: Tensor, weight: Tensor) -> None:
        if module.endswith("linear_proj"):
            self._heads[module] = self._heads[module] + _written(x, weight, self._arch.num_attention_heads)
            self._groups[module] = self._groups[module] + _written(x, weight, self._arch.num_query_groups)
        else:
            # The squared length of what each input adds to the module's output.
            added = x.square().sum(0) * torch.linalg.vector_norm(weight, dim=0).square()
            self._inputs[module] = self._inputs[module] + added.cpu()

    def channels(self) -> Tensor:
        """Each module that reads the hidden state shares one vote among the channels."""
        readers = torch.stack([sums for module, sums in self._inputs.items() if not module.endswith("linear_fc2")])
        return torch.nn.functional.normalize(readers, p=1, dim=1).sum(0)

    def neurons(self, layer: int) -> Tensor:
        return self._inputs[f"decoder.layers.{layer}.mlp.linear_fc2"]

    def attention(self, layer: int) -> tuple[Tensor, Tensor]:
        module = f"decoder.layers.{layer}.self_attention.linear_proj"
        return self._heads[module], self._groups[module]


def _zero() -> Tensor:
    return torch.zeros(())


def _written(x: Tensor, weight: Tensor, parts: int) -> Tensor:
    """The length of what each of `parts` equal runs of inputs adds to the output, summed over tokens."""
    x, weight = x.unflatten(1, (parts, -1)), weight.unflatten(1, (parts, -1))
    gram = torch.einsum("dpi,dpj->pij", weight, weight)  # avoids a [tokens, parts, hidden] tensor
    return (torch.einsum("tpi,pij->tpj", x, gram) * x).sum(-1).clamp(min=0).sqrt().sum(0).cpu()


def _top(scores: Tensor, count: int) -> list[int]:
    return sorted(scores.argsort(descending=True, stable=True)[:count].tolist())


def _top_heads(heads: Tensor, groups: Tensor, target: Architecture) -> list[int]:
    heads = heads.view(len(groups), -1)
    return [
        group * heads.shape[1] + place
        for group in _top(groups, target.num_query_groups)
        for place in _top(heads[group], target.num_attention_heads // target.num_query_groups)
    ]
