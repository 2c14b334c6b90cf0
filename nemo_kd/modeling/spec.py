"""What it takes to build a model, be it a student or a teacher."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from nemo.collections import llm

PathLike = str | os.PathLike[str]
ModelChunk = Any
"""A Megatron model that holds the layers of one pipeline stage, or of one virtual stage."""


class Transform(Protocol):
    """Changes this rank's chunks in place, after their weights have loaded and before ModelOpt adds the teacher."""

    quantizes: bool  # and so needs layers that ModelOpt can quantize
    reads_normed_inputs: bool  # which Transformer Engine's layers hide, by fusing each norm into what follows

    def __call__(self, chunks: list[ModelChunk]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    role: Literal["student", "teacher"]
    config: llm.GPTConfig  # the architecture, the layout and the fusions; `build` completes it in place
    weights: PathLike | None = None
    tokenizer: Any = None
    transforms: Sequence[Transform] = ()
    local_layers: bool = False  # torch's, even where Transformer Engine is installed
    packed: bool = False  # whether a sequence may hold several examples
    paired: Sequence[str] = ()  # the layers whose outputs the loss reads
