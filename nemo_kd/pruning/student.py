"""From a model and calibration data to a smaller model."""

import functools
import hashlib
import logging
from collections import ChainMap
from collections.abc import Callable, Mapping, Reversible, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.model import with_weights
from nemo_kd.checkpoints.storage.safetensors_file import read_safetensors, write_safetensors
from nemo_kd.checkpoints.storage.stored import Span, as_bytes
from nemo_kd.config.prune import WIDTH_AXES, PruneConfig
from nemo_kd.data import PreparedData, Sample
from nemo_kd.errors import UserError
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest
from nemo_kd.portable.speed import fastest_products
from nemo_kd.pruning.calibration import Documents, calibration_batches, last_tokens, lines_in_a_log
from nemo_kd.pruning.forward import LazyModules, final_states, logits
from nemo_kd.pruning.generating import AnsweredPrompts, generated_samples
from nemo_kd.pruning.importance import choose_removals, choose_width
from nemo_kd.pruning.plan import (
    VERSION,
    Candidate,
    PruningPlan,
    RefitRecord,
    Removal,
    Width,
    cut_model,
    describe_cut,
    sizes_of,
)
from nemo_kd.pruning.refit import Weights, refit

logger = logging.getLogger(__name__)
_WINDOW = 1024  # the most tokens that a refit takes from one document
_TRIAL_SHARE, _FEWEST_TRIAL_TOKENS, _SCORED_TOKENS = 8, 4096, 2048


@dataclass(frozen=True)
class Pruned:
    model: Model
    kept: dict[str, Any]  # a `PruningPlan` as JSON values


def pruned_student(
    model: Model, cuts: Sequence[PruneConfig], data: PreparedData, cache_dir: Path, device: str = "cpu"
) -> Pruned:
    """The best of `cuts`, by the training data. It is cached, so that every rank and restart gets the same student."""

    def build(folder: Path) -> None:
        def keep(weights: Weights) -> None:
            write_safetensors(folder / f"{next(iter(weights))}.safetensors", weights)

        samples: Reversible[Sample] = data.train if data.has_answers else AnsweredPrompts(model, data, device)
        (folder / "plan.json").write_text(measure(model, cuts, samples, device, keep).model_dump_json())

    order = [data.train.sample_id(position) for position in range(64)]  # the fingerprint leaves out the seed
    key = digest(VERSION, model.identity.fingerprint, [cut.model_dump() for cut in cuts], data.fingerprint, order)
    folder = cached_folder(cache_dir / "pruning" / key, build)
    files = (read_safetensors(Span.of(file)) for file in folder.glob("*.safetensors"))
    fitted = {name: stored.load for file in files for name, stored in file.items()}
    return apply_plan(model, PruningPlan.model_validate_json((folder / "plan.json").read_bytes()), fitted)


@torch.no_grad()
@fastest_products()
@lines_in_a_log()
def measure(
    model: Model, cuts: Sequence[PruneConfig], samples: Reversible[Sample], device: str, keep: Callable[[Weights], None]
) -> PruningPlan:
    """The refitted weights go to `keep` as they arise, since together they may not fit the memory."""
    if model.kind != "lm":
        raise UserError(f"{model.path} is a {model.kind} model. Only causal language models can be pruned.")
    search = Search(model, cuts, samples, device)
    cut, candidates = search.best() if cuts[1:] else (cuts[0], [])
    if changes := describe_cut(model.architecture, cut.pruned_architecture(model.architecture)):
        logger.info("Pruning on %s: %s", device, changes)
    plan = search.plan(cut, cut.width_tokens).model_copy(update={"candidates": candidates})
    if not (changes and cut.refit):
        return plan

    corpus, generated = search.refit_text(search.refit_tokens)
    checksum = hashlib.sha256()
    for weights in filter(None, refit(model, plan, [*corpus, *generated], device)):
        for tensor in weights.values():
            checksum.update(as_bytes(tensor).numpy().data)
        keep(weights)
    from_corpus, from_source = (sum(len(batch.tokens) for batch in batches) for batches in (corpus, generated))
    plan.refit = RefitRecord(corpus_tokens=from_corpus, written_tokens=from_source, checksum=checksum.hexdigest())
    return plan


def apply_plan(model: Model, plan: PruningPlan, fitted: Mapping[str, Callable[[], Tensor]]) -> Pruned:
    student = cut_model(model, plan)
    if plan.refit:
        student = replace(with_weights(student, fitted), identity=student.identity.derived(plan.refit.checksum))
    return Pruned(student, plan.model_dump(mode="json"))


class Search:
    """Plans and compares cuts of one model that differ only in their sizes. What they share is measured once."""

    def __init__(self, model: Model, cuts: Sequence[PruneConfig], samples: Reversible[Sample], device: str) -> None:
        self._model, self._arch, self._device = model, model.architecture, device
        self._cuts, self._samples = cuts, samples
        self.refit_tokens = cuts[0].tokens_to_refit(self._arch)

    def plan(self, cut: PruneConfig, width_tokens: int) -> PruningPlan:
        arch, target = self._arch, cut.pruned_architecture(self._arch)
        removals = self._removals[: arch.num_layers - target.num_layers]
        layers = sorted(set(range(arch.num_layers)) - {removal.layer for removal in removals})
        width = Width()
        if any(getattr(arch, axis) != getattr(target, axis) for axis in WIDTH_AXES):
            width = choose_width(self._model, target, layers, self._samples, width_tokens, self._device)
        return PruningPlan(before=sizes_of(arch), after=sizes_of(target), layers=layers, removals=removals, width=width)

    def refit_text(self, tokens: int) -> tuple[list[Documents], list[Documents]]:
        """Half is from the corpus, and the source generates the rest."""
        corpus = self._corpus(tokens // 2)
        return corpus, calibration_batches(self._generated, tokens - tokens // 2, self._device)

    def best(self) -> tuple[PruneConfig, list[Candidate]]:
        """Each cut is made in full, on fewer tokens, and scored on the next tokens of the corpus."""
        tokens = min(max(self.refit_tokens // _TRIAL_SHARE, _FEWEST_TRIAL_TOKENS), self.refit_tokens)
        scored = last_tokens(self._corpus(tokens + _SCORED_TOKENS), _SCORED_TOKENS)
        target, candidates = final_states(self._model, [scored], self._device), []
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
    def _generated(self) -> list[Sample]:
        return generated_samples(self._model, self.refit_tokens - self.refit_tokens // 2, self._device)

    def _corpus(self, tokens: int) -> list[Documents]:
        """From the end of the epoch. A short run would learn little from tokens that it was already fitted on."""
        return calibration_batches(reversed(self._samples), tokens, self._device, min(_WINDOW, self._arch.short_length))

    def _kl(self, student: Model, batch: Documents, target: Tensor) -> float:
        our_weight = LazyModules(student, self._device).output_weight()
        their_weight = LazyModules(self._model, self._device).output_weight()
        final, total = final_states(student, [batch], self._device), 0.0
        for ours, theirs in zip(final.split(256), target.split(256), strict=True):
            predicted = logits(self._arch, ours, our_weight).log_softmax(-1)
            wanted = logits(self._arch, theirs, their_weight).log_softmax(-1)
            total += F.kl_div(predicted, wanted, reduction="sum", log_target=True).item()
        return total / len(target)
