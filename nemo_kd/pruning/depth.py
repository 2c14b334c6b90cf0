"""Choosing the layers to remove."""

import itertools
from collections.abc import Collection, Iterable, Sequence

import torch.nn.functional as F

from nemo_kd.data import Sample
from nemo_kd.errors import UserError
from nemo_kd.pruning.calibration import batched, calibration_documents
from nemo_kd.pruning.plan import Removal
from nemo_kd.pruning.progress import with_progress
from nemo_kd.pruning.stack import Flow, Stack, require_finite

_CANDIDATES = 4  # after the first round, only the layers that were cheapest when last tried are tried again
_VOCABULARY = 4096  # predictions are compared on this many of the likeliest entries


def choose_removals(source: Stack, count: int, samples: Iterable[Sample], tokens: int, to_size: bool) -> list[Removal]:
    """Remove the layer whose absence moves the predictions least, measure again, and repeat.

    Layers cover for each other, so a ranking made once removes sets that are only harmless one at a time. A budget
    has counted on the last layers going, so with `to_size`, each round prefers layers as large as the next of those.
    """
    arch, trial = source.arch, _Trial(source, samples, tokens)
    sizes = [sum(weight.numel() for weight in layer.parameters()) * to_size for layer in source.layers]
    costs = dict.fromkeys(range(arch.num_layers), 0.0)  # by remaining layer: the KL that its removal last added
    removals: list[Removal] = []

    def removable(layers: Iterable[int]) -> list[int]:
        allowed = (layer for layer in layers if arch.can_keep([other for other in costs if other != layer]))
        return list(itertools.islice(allowed, _CANDIDATES if removals else None))

    for _ in with_progress(range(count), "Choosing layers", "layer"):
        cheapest = sorted(costs, key=costs.__getitem__)
        candidates = removable(each for each in cheapest if sizes[each] == sizes[len(costs) - 1]) or removable(cheapest)
        if not candidates:
            raise UserError(
                f"No more than {len(removals)} of this model's layers can be removed: its config can't describe the "
                "others without one more, or they depend on it. Keep more layers."
            )
        kl = trial.kl_without_each(candidates, layers=list(costs))
        reached = removals[-1].kl if removals else 0.0
        costs.update({layer: value - reached for layer, value in kl.items()})
        best = min(kl, key=kl.__getitem__)
        removals.append(Removal(layer=best, kl=kl[best]))
        del costs[best]
    return removals


class _Trial:
    """Measures the KL from the whole model to models with fewer layers."""

    def __init__(self, source: Stack, samples: Iterable[Sample], tokens: int) -> None:
        # Short passages from several documents say more than one long passage.
        window = min(max(64, tokens // 8), source.arch.short_length)
        self._source, self._batches = source, batched(calibration_documents(samples, tokens, window))
        final = require_finite(source.predict(self._batches))
        self._entries = source.likeliest(final, _VOCABULARY)
        self._target = source.logits(final, self._entries).log_softmax(-1)

    def kl_without_each(self, candidates: Collection[int], layers: Sequence[int]) -> dict[int, float]:
        """One pass over the weights serves every candidate: each branches off the shared state at its own layer."""
        source, branches = self._source, dict[int, list[Flow]]()
        shared = list(map(source.start, self._batches))
        for layer in layers:
            with source.loaded(layer):
                for flows in branches.values():
                    source.run_all([layer], flows)
                if layer in candidates:
                    branches[layer] = list(map(Flow.branch, shared))
                if len(branches) < len(candidates):
                    source.run_all([layer], shared)
        return {layer: self._kl(flows) for layer, flows in branches.items()}

    def _kl(self, flows: list[Flow]) -> float:
        predicted = self._source.logits(self._source.at_loss_tokens(flows), self._entries).log_softmax(-1)
        return F.kl_div(predicted, self._target, reduction="batchmean", log_target=True).item()
