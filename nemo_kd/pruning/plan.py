"""What a pruning keeps. With the source, it determines the student."""

from typing import Final

from pydantic import BaseModel

VERSION: Final = 1


class Removal(BaseModel):
    layer: int
    kl: float  # from the source, on the calibration tokens, once this layer and those before it in the list are gone


class Width(BaseModel):
    """Indices are the source's, in its order. An axis that is not cut has no entry."""

    channels: list[int] | None = None
    neurons: dict[int, list[int]] = {}  # by layer
    heads: dict[int, list[int]] = {}  # by layer; a group is kept with its heads


class Plan(BaseModel):
    version: int = VERSION
    before: dict[str, int]  # the size of each axis, and `parameters`
    after: dict[str, int]
    layers: list[int]
    removals: list[Removal]
    width: Width
