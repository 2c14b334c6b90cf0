"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from nemo_kd.backends.decoding.cache import LayerCache, Pass
from nemo_kd.losses import Head

LayerCaller = Callable[..., Any]
"""Takes a layer and its arguments, and returns what the layer does."""


def call_plainly(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


class Decoder(ABC):
    """A rank's part of a model, in one chunk or in several virtual stages."""

    chunks = 1
    multiple = 1  # of which a pass must have its count of tokens
    # The groups over which its layers, its vocabulary and its experts are split.
    stages: Any = None
    vocabulary: Any = None
    experts: Any = None
    is_static: bool  # whether a decode step is the same work on the same memory, whatever its tokens are
    size: int  # the whole model's layers times its width

    @property
    def stage(self) -> tuple[int, int]:
        """This rank's, and how many there are."""
        return (self.stages.rank(), self.stages.size()) if self.stages else (0, 1)

    @abstractmethod
    def installed(self, length: int) -> AbstractContextManager[object]:
        """Within this, its layers use a cache, for rows of up to `length` tokens."""

    @abstractmethod
    def caches(self, chunk: int, pages: int, slots: int) -> list[LayerCache]:
        """An empty one for each layer."""

    @abstractmethod
    def embed(self, tokens: Tensor, step: Pass) -> Tensor:
        """What the first chunk's `layers` take."""

    def blank(self, tokens: int) -> Tensor:
        """Room for what the stage before sends. Only a decoder that has `stages` is asked for it."""
        raise NotImplementedError

    @abstractmethod
    def layers(
        self, chunk: int, given: Tensor, step: Pass, caches: Sequence[LayerCache], call: LayerCaller
    ) -> Tensor: ...

    @abstractmethod
    def head(self, final: Tensor, rows: int) -> Head:
        """For the first `rows` of what the last chunk's `layers` gave."""
