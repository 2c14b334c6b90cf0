"""Choosing layers: remove the one whose absence moves the predictions least, measure again, and repeat.

Layers cover for each other, so a ranking made once removes sets that are only harmless one at a time.
"""

from collections.abc import Collection, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.checkpoints import Model
from nemo_kd.pruning.calibration import Sample, calibration_batches
from nemo_kd.pruning.forward import Piece, capped, likeliest_rows, require_finite
from nemo_kd.pruning.plan import Removal
from nemo_kd.pruning.progress import counted

_CANDIDATES = 4  # after the first round, only the layers that were cheapest when last tried are tried again
_VOCABULARY = 4096  # predictions are compared on this many of the likeliest entries


def choose_removals(model: Model, count: int, samples: Iterable[Sample], tokens: int, device: str) -> list[Removal]:
    arch, trial = model.architecture, _Trial(model, samples, tokens, device)
    costs = dict.fromkeys(range(arch.num_layers), 0.0)  # by remaining layer: the KL that its removal last added
    removals: list[Removal] = []
    for _ in counted(range(count), "Choosing layers", "layer"):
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
        arch, self._new_piece = model.architecture, lambda: Piece(model, device)
        # Short passages from several documents say more than one long passage.
        window = min(max(64, tokens // 8), arch.short_length)
        self._batches = calibration_batches(samples, tokens, device, window)
        self._embedded = list(map(self._new_piece().embed, self._batches))

        states = self._embedded
        for layer in range(arch.num_layers):
            states = self._apply(self._new_piece(), layer, states)
        final, weight = require_finite(self._final(states)), self._new_piece().output_weight()
        self._cap = arch.final_logit_softcapping
        self._head = weight[likeliest_rows(final, weight, self._cap, _VOCABULARY)]
        self._target = self._logits(final, self._head).log_softmax(-1)

    def kl_without_each(self, candidates: Collection[int], layers: Sequence[int]) -> dict[int, float]:
        """One pass over the weights serves every candidate: each branches off the shared state at its own layer."""
        shared = self._embedded
        branches: dict[int, list[Tensor]] = {}
        for layer in layers:
            piece = self._new_piece()
            for skipped, states in branches.items():
                branches[skipped] = self._apply(piece, layer, states)
            if layer in candidates:
                branches[layer] = shared
            if len(branches) < len(candidates):
                shared = self._apply(piece, layer, shared)
        return {layer: self._kl(states) for layer, states in branches.items()}

    def _apply(self, piece: Piece, layer: int, states: list[Tensor]) -> list[Tensor]:
        return [piece.layer(layer, state, batch) for state, batch in zip(states, self._batches, strict=True)]

    def _final(self, states: list[Tensor]) -> Tensor:
        kept = [state[batch.counted] for state, batch in zip(states, self._batches, strict=True)]
        return self._new_piece().final_norm(torch.cat(kept))

    def _logits(self, final: Tensor, weight: Tensor) -> Tensor:
        return capped(F.linear(final, weight), self._cap)

    def _kl(self, states: list[Tensor]) -> float:
        predicted = self._logits(self._final(states), self._head).log_softmax(-1)
        return F.kl_div(predicted, self._target, reduction="batchmean", log_target=True).item()
