"""On a rank: choosing among cuts of a model, and refitting the chosen one."""

import functools
import hashlib
from collections import ChainMap
from collections.abc import Callable, Reversible, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.model import with_weights
from nemo_kd.checkpoints.storage.stored import as_bytes
from nemo_kd.config.prune import LEAST_SHARE, WIDTH_AXES, PruneConfig
from nemo_kd.data import Sample
from nemo_kd.errors import UserError
from nemo_kd.pruning import progress
from nemo_kd.pruning.calibration import Documents, Passage, batched, calibration_documents, last_tokens
from nemo_kd.pruning.cutting import cut_model
from nemo_kd.pruning.depth import choose_removals
from nemo_kd.pruning.generating import generated_samples
from nemo_kd.pruning.plan import (
    Candidate,
    PruningPlan,
    RefitRecord,
    Removal,
    Width,
    describe_cut,
    planned_architecture,
    sizes_of,
)
from nemo_kd.pruning.refit import Weights, refit
from nemo_kd.pruning.stack import Stack
from nemo_kd.pruning.width import choose_width

_WINDOW = 1024  # the most tokens that a refit takes from one document
_TRIAL_SHARE, _FEWEST_TRIAL_TOKENS, _SCORED_TOKENS = 8, 4096, 2048


@torch.no_grad()
def measure(
    source: Stack, cuts: Sequence[PruneConfig], samples: Reversible[Sample], keep: Callable[[Weights], None]
) -> PruningPlan:
    """The refitted weights go to `keep` as they arise, since together they may not fit the memory."""
    search = Search(source, cuts, samples)
    cut, candidates = search.best()
    if changes := describe_cut(source.arch, cut.pruned_architecture(source.arch)):
        progress.report(f"Pruning on {'cuda' if torch.cuda.is_available() else 'cpu'}: {changes}")
    plan = search.plan(cut, cut.width_tokens).model_copy(update={"candidates": candidates})
    if not (changes and cut.refit):
        return plan

    corpus, generated = search.refit_text(search.refit_tokens)
    checksum, batches = hashlib.sha256(), [*batched(corpus), *batched(generated)]
    for weights in filter(None, refit(source, cut_by(source.model, plan), plan.layers, plan.width, batches)):
        for tensor in weights.values():
            checksum.update(as_bytes(tensor).numpy().data)
        keep(weights)
    from_corpus, from_source = (sum(len(ids) for ids, _ in documents) for documents in (corpus, generated))
    plan.refit = RefitRecord(corpus_tokens=from_corpus, written_tokens=from_source, checksum=checksum.hexdigest())
    return plan


def cut_by(model: Model, plan: PruningPlan) -> Model:
    return cut_model(model, planned_architecture(model.architecture, plan), plan.layers, plan.width)


class Search:
    """Plans and compares cuts of one model that differ only in their sizes. What they share is measured once."""

    def __init__(self, source: Stack, cuts: Sequence[PruneConfig], samples: Reversible[Sample]) -> None:
        self._source, self._arch, self._cuts, self._samples = source, source.arch, cuts, samples
        self.refit_tokens = cuts[0].tokens_to_refit(self._arch)

    def plan(self, cut: PruneConfig, width_tokens: int) -> PruningPlan:
        arch, layers, width = self._arch, self._layers(cut), Width()
        target, removals = cut.pruned_architecture(arch, layers), self._removals[: arch.num_layers - len(layers)]
        if any(getattr(arch, axis) != getattr(target, axis) for axis in WIDTH_AXES):
            width = choose_width(self._source, target, layers, self._samples, width_tokens)
        return PruningPlan(before=sizes_of(arch), after=sizes_of(target), layers=layers, removals=removals, width=width)

    def refit_text(self, tokens: int) -> tuple[list[Passage], list[Passage]]:
        """Half is from the corpus, and the source generates the rest."""
        return self._corpus(tokens // 2), calibration_documents(self._generated, tokens - tokens // 2)

    def best(self) -> tuple[PruneConfig, list[Candidate]]:
        """Each cut is made in full, on fewer tokens, and scored on the next tokens of the corpus."""
        if not (cuts := list(filter(self._meets_its_budget, self._cuts))):
            raise UserError("With the layers that matter most, no shape meets the budget. Give the sizes in its place.")
        if not cuts[1:]:
            return cuts[0], []
        tokens = min(max(self.refit_tokens // _TRIAL_SHARE, _FEWEST_TRIAL_TOKENS), self.refit_tokens)
        scored = batched(last_tokens(self._corpus(tokens + _SCORED_TOKENS), _SCORED_TOKENS))
        target, candidates = self._source.predict(scored), []
        batches = [batch for part in self.refit_text(tokens) for batch in batched(part)] if cuts[0].refit else []
        progress.report(f"Comparing {len(cuts)} shapes by their KL from the source, after a short calibration:")
        for cut in cuts:
            plan = self.plan(cut, min(cut.width_tokens, tokens))
            student = cut_by(self._source.model, plan)
            if cut.refit:
                fitted = ChainMap(*refit(self._source, student, plan.layers, plan.width, batches))
                student = with_weights(student, {name: tensor.clone for name, tensor in fitted.items()})
            candidates.append(Candidate(sizes=plan.after, kl=(kl := self._kl(Stack(student), scored, target))))
            shape = describe_cut(self._arch, student.architecture)
            progress.report(f"  {kl:6.3f}  {plan.after['parameters']:,} parameters: {shape}")
        return min(zip(cuts, candidates, strict=True), key=lambda pair: pair[1].kl)[0], candidates

    def _layers(self, cut: PruneConfig) -> list[int]:
        removed = {removal.layer for removal in self._removals[: self._arch.num_layers - self._depth(cut)]}
        return [layer for layer in range(self._arch.num_layers) if layer not in removed]

    def _depth(self, cut: PruneConfig) -> int:
        return cut.num_layers or self._arch.num_layers

    def _meets_its_budget(self, cut: PruneConfig) -> bool:
        """Where layers differ in size, that depends on which are kept."""
        if not (budget := cut.budget(self._arch)):
            return True
        return LEAST_SHARE * budget <= parameter_count(cut.pruned_architecture(self._arch, self._layers(cut))) <= budget

    @functools.cached_property
    def _removals(self) -> list[Removal]:
        """For the shallowest cut. The search is greedy, so the others' removals are the first of these."""
        count, first = self._arch.num_layers - min(map(self._depth, self._cuts)), self._cuts[0]
        arguments = (self._source, count, self._samples, first.depth_tokens)
        return choose_removals(*arguments, to_size=bool(first.parameters)) if count else []

    @functools.cached_property
    def _generated(self) -> list[Sample]:
        return generated_samples(self._source, self.refit_tokens - self.refit_tokens // 2)

    def _corpus(self, tokens: int) -> list[Passage]:
        """From the end of the epoch. A short run would learn little from tokens that it was already fitted on."""
        return calibration_documents(reversed(self._samples), tokens, min(_WINDOW, self._arch.short_length))

    def _kl(self, student: Stack, batches: list[Documents], target: Tensor) -> float:
        total = 0.0
        for ours, theirs in zip(student.predict(batches).split(256), target.split(256), strict=True):
            predicted, wanted = student.logits(ours).log_softmax(-1), self._source.logits(theirs).log_softmax(-1)
            total += F.kl_div(predicted, wanted, reduction="sum", log_target=True).item()
        return total / len(target)
