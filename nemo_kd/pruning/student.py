"""From a model and calibration data to a smaller model."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Reversible, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.storage.safetensors_file import read_safetensors, write_safetensors
from nemo_kd.checkpoints.storage.stored import Span, as_bytes
from nemo_kd.config.prune import PruneConfig
from nemo_kd.data import PreparedData, Sample
from nemo_kd.errors import UserError
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest
from nemo_kd.portable.speed import fastest_products
from nemo_kd.pruning.cut import cut_model, with_weights
from nemo_kd.pruning.plan import VERSION, Plan, Refit, describe_cut
from nemo_kd.pruning.progress import lines_in_a_log
from nemo_kd.pruning.refit import Weights, refit
from nemo_kd.pruning.search import Search
from nemo_kd.pruning.writing import Answered

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pruned:
    model: Model
    kept: dict[str, Any]  # a `Plan` as JSON values


def prune(model: Model, config: PruneConfig, samples: Reversible[Sample]) -> Pruned:
    """Cut `model` to the sizes in `config`, in memory."""
    fitted: Weights = {}
    plan = _measure(model, [config], samples, "cpu", fitted.update)
    return _apply(model, plan, {name: tensor.clone for name, tensor in fitted.items()})


def pruned_student(
    model: Model, cuts: Sequence[PruneConfig], data: PreparedData, cache_dir: Path, device: str = "cpu"
) -> Pruned:
    """The best of `cuts`, by the training data. It is cached, so that every rank and restart gets the same student."""

    def build(folder: Path) -> None:
        def keep(weights: Weights) -> None:
            write_safetensors(folder / f"{next(iter(weights))}.safetensors", weights)

        samples: Reversible[Sample] = data.train if data.has_answers else Answered(model, data, device)
        (folder / "plan.json").write_text(_measure(model, cuts, samples, device, keep).model_dump_json())

    order = [data.train.sample_id(position) for position in range(64)]  # the fingerprint leaves out the seed
    key = digest(VERSION, model.identity.fingerprint, [cut.model_dump() for cut in cuts], data.fingerprint, order)
    folder = cached_folder(cache_dir / "pruning" / key, build)
    files = (read_safetensors(Span.of(file)) for file in folder.glob("*.safetensors"))
    fitted = {name: stored.load for file in files for name, stored in file.items()}
    return _apply(model, Plan.model_validate_json((folder / "plan.json").read_bytes()), fitted)


@torch.no_grad()
@fastest_products()
@lines_in_a_log()
def _measure(
    model: Model, cuts: Sequence[PruneConfig], samples: Reversible[Sample], device: str, keep: Callable[[Weights], None]
) -> Plan:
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

    corpus, written = search.refit_text(search.refit_tokens)
    checksum = hashlib.sha256()
    for weights in filter(None, refit(model, plan, [*corpus, *written], device)):
        for tensor in weights.values():
            checksum.update(as_bytes(tensor).numpy().data)
        keep(weights)
    from_corpus, from_source = (sum(len(batch.tokens) for batch in batches) for batches in (corpus, written))
    plan.refit = Refit(corpus_tokens=from_corpus, written_tokens=from_source, checksum=checksum.hexdigest())
    return plan


def _apply(model: Model, plan: Plan, fitted: Mapping[str, Callable[[], Tensor]]) -> Pruned:
    student = cut_model(model, plan)
    if plan.refit:
        student = replace(with_weights(student, fitted), identity=student.identity.derived(plan.refit.checksum))
    return Pruned(student, plan.model_dump(mode="json"))
