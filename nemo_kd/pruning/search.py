"""Planning cuts of one model, and comparing them. What they have in common is measured once."""

import functools
import logging
from collections import ChainMap
from collections.abc import Reversible, Sequence

import torch.nn.functional as F
from torch import Tensor

from nemo_kd.checkpoints import Model
from nemo_kd.config.prune import WIDTH_AXES, PruneConfig
from nemo_kd.data import Sample
from nemo_kd.pruning.calibration import Documents, calibration_batches, last_tokens
from nemo_kd.pruning.cut import cut_model, with_weights
from nemo_kd.pruning.depth import choose_removals
from nemo_kd.pruning.forward import Piece, capped
from nemo_kd.pruning.plan import Candidate, Plan, Removal, Width, describe_cut, sizes_of
from nemo_kd.pruning.refit import refit
from nemo_kd.pruning.width import choose_width
from nemo_kd.pruning.writing import written_samples

logger = logging.getLogger(__name__)
_WINDOW = 1024  # the most tokens that a refit takes from one document
_TRIAL_SHARE, _FEWEST_TRIAL_TOKENS, _SCORED_TOKENS = 8, 4096, 2048


class Search:
    """The cuts differ only in their sizes."""

    def __init__(self, model: Model, cuts: Sequence[PruneConfig], samples: Reversible[Sample], device: str) -> None:
        self._model, self._arch, self._device = model, model.architecture, device
        self._cuts, self._samples = cuts, samples
        self.refit_tokens = cuts[0].tokens_to_refit(self._arch)

    def plan(self, cut: PruneConfig, width_tokens: int) -> Plan:
        arch, target = self._arch, cut.pruned_architecture(self._arch)
        removals = self._removals[: arch.num_layers - target.num_layers]
        layers = sorted(set(range(arch.num_layers)) - {removal.layer for removal in removals})
        width = Width()
        if any(getattr(arch, axis) != getattr(target, axis) for axis in WIDTH_AXES):
            width = choose_width(self._model, target, layers, self._samples, width_tokens, self._device)
        return Plan(before=sizes_of(arch), after=sizes_of(target), layers=layers, removals=removals, width=width)

    def refit_text(self, tokens: int) -> tuple[list[Documents], list[Documents]]:
        """Half is from the corpus, and the source writes the rest."""
        corpus = self._corpus(tokens // 2)
        return corpus, calibration_batches(self._written, tokens - tokens // 2, self._device)

    def best(self) -> tuple[PruneConfig, list[Candidate]]:
        """Each cut is made in full, on fewer tokens, and scored on the next tokens of the corpus."""
        tokens = min(max(self.refit_tokens // _TRIAL_SHARE, _FEWEST_TRIAL_TOKENS), self.refit_tokens)
        scored = last_tokens(self._corpus(tokens + _SCORED_TOKENS), _SCORED_TOKENS)
        target, candidates = _final_states(self._model, scored, self._device), []
        batches = [batch for part in self.refit_text(tokens) for batch in part] if self._cuts[0].refit else []
        logger.info("Comparing %d shapes by their KL from the source, after a short calibration:", len(self._cuts))
        for cut in self._cuts:
            plan = self.plan(cut, min(cut.width_tokens, tokens))
            student = cut_model(self._model, plan)
            if cut.refit:
                fitted = ChainMap(*refit(self._model, plan, batches, self._device))
                student = with_weights(student, {name: tensor.clone for name, tensor in fitted.items()})
            candidates.append(Candidate(sizes=plan.after, kl=self._kl(student, scored, target)))
            shape = describe_cut(self._arch, student.architecture)
            logger.info("  %6.3f  %s parameters: %s", candidates[-1].kl, f"{plan.after['parameters']:,}", shape)
        return min(zip(self._cuts, candidates, strict=True), key=lambda pair: pair[1].kl)[0], candidates

    @functools.cached_property
    def _removals(self) -> list[Removal]:
        """For the shallowest cut. The search is greedy, so the others' removals are the first of these."""
        count = self._arch.num_layers - min(cut.num_layers or self._arch.num_layers for cut in self._cuts)
        tokens = self._cuts[0].depth_tokens
        return choose_removals(self._model, count, self._samples, tokens, self._device) if count else []

    @functools.cached_property
    def _written(self) -> list[Sample]:
        return written_samples(self._model, self.refit_tokens - self.refit_tokens // 2, self._device)

    def _corpus(self, tokens: int) -> list[Documents]:
        """From the end of the epoch. A short run would learn little from tokens that it was already fitted on."""
        return calibration_batches(reversed(self._samples), tokens, self._device, min(_WINDOW, self._arch.short_length))

    def _kl(self, student: Model, batch: Documents, target: Tensor) -> float:
        heads = [Piece(model, self._device).output_weight() for model in (student, self._model)]
        cap, total = self._arch.final_logit_softcapping, 0.0
        for states in zip(_final_states(student, batch, self._device).split(256), target.split(256), strict=True):
            ours, theirs = (
                capped(F.linear(x, head), cap).log_softmax(-1) for x, head in zip(states, heads, strict=True)
            )
            total += F.kl_div(ours, theirs, reduction="sum", log_target=True).item()
        return total / len(target)


def _final_states(model: Model, batch: Documents, device: str) -> Tensor:
    state = Piece(model, device).embed(batch)
    for layer in range(model.architecture.num_layers):
        state = Piece(model, device).layer(layer, state, batch)
    return Piece(model, device).final_norm(state[batch.counted])
