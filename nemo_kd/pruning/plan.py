"""The record of what a pruning keeps and how it chose."""

from typing import Final

from pydantic import BaseModel

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.config.prune import AXES

VERSION: Final = 1


class Removal(BaseModel):
    layer: int
    kl: float  # from the source, on the calibration tokens, once this layer and those before it in the list are gone


class Width(BaseModel):
    """Indices are the source's, in its order. An axis that is not cut has no entry."""

    channels: list[int] | None = None
    neurons: dict[int, list[int]] = {}  # by layer
    heads: dict[int, list[int]] = {}  # by layer; a group is kept with its heads
    experts: dict[int, list[int]] = {}  # by layer
    expert_neurons: dict[int, list[list[int]]] = {}  # by layer, for each expert that is kept


class Candidate(BaseModel):
    sizes: dict[str, int]
    kl: float  # from the source, after a short calibration


class RefitRecord(BaseModel):
    corpus_tokens: int
    written_tokens: int  # that the source generated
    checksum: str  # of the fitted weights


class PruningPlan(BaseModel):
    version: int = VERSION
    before: dict[str, int]  # the size of each axis, and `parameters`
    after: dict[str, int]
    layers: list[int]
    removals: list[Removal]
    width: Width
    candidates: list[Candidate] = []  # the shapes that were compared for a budget
    refit: RefitRecord | None = None


def sizes_of(arch: Architecture) -> dict[str, int]:
    return {**{axis: getattr(arch, axis) for axis in AXES if getattr(arch, axis)}, "parameters": parameter_count(arch)}


def describe_cut(source: Architecture, student: Architecture) -> str:
    """Empty if nothing is cut."""
    sizes = ((axis, getattr(source, axis), getattr(student, axis)) for axis in AXES)
    return ", ".join(f"{axis} {before} -> {after}" for axis, before, after in sizes if before != after)


def planned_architecture(source: Architecture, plan: PruningPlan) -> Architecture:
    cut = (axis for axis in AXES[1:] if plan.after.get(axis) != plan.before.get(axis) and axis in plan.after)
    return source.resized(plan.layers, **{axis: plan.after[axis] for axis in cut})
