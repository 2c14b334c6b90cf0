"""Choosing the layers to remove, and the channels, neurons and heads to keep."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.checkpoints import Model
from nemo_kd.data.batching.samples import Sample
from nemo_kd.pruning.calibration import calibration_batches, with_progress
from nemo_kd.pruning.forward import (
    LazyModules,
    at_loss_tokens,
    embed,
    final_states,
    likeliest_rows,
    logits,
    require_finite,
    run_layers,
)
from nemo_kd.pruning.plan import Removal, Width

_CANDIDATES = 4  # after the first round, only the layers that were cheapest when last tried are tried again
_VOCABULARY = 4096  # predictions are compared on this many of the likeliest entries


def choose_removals(model: Model, count: int, samples: Iterable[Sample], tokens: int, device: str) -> list[Removal]:
    """Remove the layer whose absence moves the predictions least, measure again, and repeat.

    Layers cover for each other, so a ranking made once removes sets that are only harmless one at a time.
    """
    arch, trial = model.architecture, _Trial(model, samples, tokens, device)
    costs = dict.fromkeys(range(arch.num_layers), 0.0)  # by remaining layer: the KL that its removal last added
    removals: list[Removal] = []
    for _ in with_progress(range(count), "Choosing layers", "layer"):
        candidates = sorted(costs, key=costs.__getitem__)[: _CANDIDATES if removals else None]
        kl = trial.kl_without_each(candidates, layers=list(costs))
        reached = removals[-1].kl if removals else 0.0
        costs.update({layer: value - reached for layer, value in kl.items()})
        best = min(kl, key=kl.__getitem__)
        removals.append(Removal(layer=best, kl=kl[best]))
        del costs[best]
    return removals


class _Trial:
    """Measures the KL from the whole model to models with fewer layers."""

    def __init__(self, model: Model, samples: Iterable[Sample], tokens: int, device: str) -> None:
        self._model, self._device, arch = model, device, model.architecture
        # Short passages from several documents say more than one long passage.
        window = min(max(64, tokens // 8), arch.short_length)
        self._batches = calibration_batches(samples, tokens, device, window)
        self._embedded = embed(model, self._batches, device)
        final = require_finite(final_states(model, self._batches, device))
        weight = LazyModules(model, device).output_weight()
        self._output_weight = weight[likeliest_rows(arch, final, weight, _VOCABULARY)]
        self._target = logits(arch, final, self._output_weight).log_softmax(-1)

    def kl_without_each(self, candidates: Collection[int], layers: Sequence[int]) -> dict[int, float]:
        """One pass over the weights serves every candidate: each branches off the shared state at its own layer."""
        shared = self._embedded
        branches: dict[int, list[Tensor]] = {}
        for layer in layers:
            modules = LazyModules(self._model, self._device)
            for skipped, states in branches.items():
                branches[skipped] = self._apply(modules, layer, states)
            if layer in candidates:
                branches[layer] = shared
            if len(branches) < len(candidates):
                shared = self._apply(modules, layer, shared)
        return {layer: self._kl(states) for layer, states in branches.items()}

    def _apply(self, modules: LazyModules, layer: int, states: list[Tensor]) -> list[Tensor]:
        return [modules.layer(layer, state, batch) for state, batch in zip(states, self._batches, strict=True)]

    def _kl(self, states: list[Tensor]) -> float:
        final = at_loss_tokens(self._model, states, self._batches)
        predicted = logits(self._model.architecture, final, self._output_weight).log_softmax(-1)
        return F.kl_div(predicted, self._target, reduction="batchmean", log_target=True).item()


def choose_width(
    model: Model, target: Architecture, layers: Sequence[int], samples: Iterable[Sample], tokens: int, device: str
) -> Width:
    """By the size of what each channel, neuron, head and group contributes in one forward pass.

    It measures the model made of `layers`, since that is the one to be narrowed.
    """
    arch, importance = model.architecture, _Importance(model.architecture)
    batches = calibration_batches(samples, tokens, device, arch.short_length)
    states = embed(model, batches, device)
    run_layers(model, with_progress(layers, "Measuring width", "layer"), states, batches, importance.observe)
    last = LazyModules(model, device)
    for state in states:
        importance.observe("output_layer", require_finite(last.final_norm(state)), last.output_weight())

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
        self._inputs: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
        self._heads: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
        self._groups: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    def observe(self, module: str, x: Tensor, weight: Tensor) -> None:
        if module.endswith("linear_proj"):
            self._heads[module] = self._heads[module] + _contributions(x, weight, self._arch.num_attention_heads)
            self._groups[module] = self._groups[module] + _contributions(x, weight, self._arch.num_query_groups)
        else:
            # The squared length of what each input adds to the module's output.
            added = x.square().sum(0) * torch.linalg.vector_norm(weight, dim=0).square()
            self._inputs[module] = self._inputs[module] + added.cpu()

    def channels(self) -> Tensor:
        """Each module that reads the hidden state shares one vote among the channels."""
        readers = torch.stack([sums for module, sums in self._inputs.items() if not module.endswith("linear_fc2")])
        return F.normalize(readers, p=1, dim=1).sum(0)

    def neurons(self, layer: int) -> Tensor:
        return self._inputs[f"decoder.layers.{layer}.mlp.linear_fc2"]

    def attention(self, layer: int) -> tuple[Tensor, Tensor]:
        module = f"decoder.layers.{layer}.self_attention.linear_proj"
        return self._heads[module], self._groups[module]


def _contributions(x: Tensor, weight: Tensor, parts: int) -> Tensor:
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
