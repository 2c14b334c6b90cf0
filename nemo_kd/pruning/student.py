"""From a model and calibration data to a smaller model."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.checkpoints import Model
from nemo_kd.config.prune import AXES, WIDTH_AXES, PruneConfig
from nemo_kd.data import PreparedData
from nemo_kd.errors import UserError
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest
from nemo_kd.portable.speed import fastest_products
from nemo_kd.pruning.calibration import Sample
from nemo_kd.pruning.cut import cut_tensors, source_names
from nemo_kd.pruning.depth import choose_removals
from nemo_kd.pruning.plan import VERSION, Plan, Removal, Width
from nemo_kd.pruning.width import choose_width

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pruned:
    model: Model
    kept: dict[str, Any]  # a `Plan` as JSON values


def prune(model: Model, config: PruneConfig, samples: Iterable[Sample]) -> Pruned:
    """Cut `model` to the sizes in `config`, measuring on the first of `samples`, which may be read twice."""
    return _apply(model, config, _make_plan(model, config, samples, "cpu"))


def pruned_student(
    model: Model, config: PruneConfig, data: PreparedData, cache_dir: Path, device: str = "cpu"
) -> Pruned:
    """`prune` on the training data. The choice is cached, so that every rank and restart gets the same student."""

    def build(folder: Path) -> None:
        (folder / "plan.json").write_text(_make_plan(model, config, data.train, device).model_dump_json())

    order = [data.train.sample_id(position) for position in range(64)]  # the fingerprint leaves out the seed
    key = digest(VERSION, model.identity.cache_key, config.model_dump(), data.fingerprint, order)
    folder = cached_folder(cache_dir / "pruning" / key, build)
    return _apply(model, config, Plan.model_validate_json((folder / "plan.json").read_bytes()))


@torch.no_grad()
@fastest_products()
def _make_plan(model: Model, config: PruneConfig, samples: Iterable[Sample], device: str) -> Plan:
    if model.kind != "lm":
        raise UserError(f"{model.path} is a {model.kind} model. Only causal language models can be pruned.")
    arch, target = model.architecture, config.pruned_architecture(model.architecture)
    before, after = _sizes(arch), _sizes(target)
    if changes := [f"{axis} {before[axis]} -> {after[axis]}" for axis in AXES if before[axis] != after[axis]]:
        logger.info("Pruning on %s: %s", device, ", ".join(changes))

    removals: list[Removal] = []
    if count := arch.num_layers - target.num_layers:
        removals = choose_removals(model, count, samples, config.depth_tokens, device)
    layers = sorted(set(range(arch.num_layers)) - {removal.layer for removal in removals})
    width = Width()
    if any(before[axis] != after[axis] for axis in WIDTH_AXES):
        width = choose_width(model, target, layers, samples, config.width_tokens, device)
    return Plan(before=before, after=after, layers=layers, removals=removals, width=width)


def _sizes(arch: Architecture) -> dict[str, int]:
    parameters = sum(map(math.prod, tensor_shapes(arch).values()))
    return {**{axis: getattr(arch, axis) for axis in AXES}, "parameters": parameters}


def _apply(model: Model, config: PruneConfig, plan: Plan) -> Pruned:
    origins = source_names(model.tensors, plan.layers)
    student = replace(
        model,
        architecture=config.pruned_architecture(model.architecture, plan.layers),
        tensors=cut_tensors(model.architecture, model.tensors, plan.layers, plan.width),
        full_precision=frozenset(name for name in origins if origins[name] in model.full_precision),
        path=None,
        layout=None,  # the new sizes need not divide as the source's did
        identity=model.identity.derived(VERSION, plan.layers, plan.width.model_dump()),
    )
    return Pruned(student, plan.model_dump(mode="json"))
