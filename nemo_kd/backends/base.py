"""What a backend offers to a job's plan, and to its ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nemo_kd.architecture import Architecture
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.model import Identity
from nemo_kd.config.schema import ParallelConfig, RunConfig
from nemo_kd.errors import Problem

if TYPE_CHECKING:  # only ranks need these, and `modeling` imports NeMo
    from nemo_kd.backends.sampling import Generator
    from nemo_kd.losses import Head
    from nemo_kd.modeling.batch import Batch
    from nemo_kd.modeling.payload import Slot, States
    from nemo_kd.modeling.spec import ModelSpec


@dataclass(frozen=True)
class ModelFiles:
    """A model as it is sent to the ranks, which have no use for the index of its tensors."""

    architecture: Architecture
    weights: Path | None  # in the form that its backend loads
    dtype: torch.dtype  # to compute in


class Backend(ABC):
    """A library that runs models. Of its methods, only `frozen` may import NeMo."""

    splits_models: bool
    """Whether a model is spread over the ranks as the layout says. If not, the last stage holds it whole."""

    @abstractmethod
    def open(self, name: str, tokenizer: str | None = None, cache_dir: Path | None = None) -> Model:
        """A language model, from its headers."""

    @abstractmethod
    def identity(self, folder: Path, cache_dir: Path) -> Identity:
        """That which `open` would give the model in this folder."""

    @abstractmethod
    def layout_problems(self, role: str, arch: Architecture, config: RunConfig, leads: bool) -> Iterator[Problem]:
        """The model that `leads` is the one whose layout the job has."""

    @abstractmethod
    def pair_layers(self, arch: Architecture) -> list[str]:
        """The layers whose outputs a loss can read."""

    @abstractmethod
    def held_parameters(self, arch: Architecture, parallel: ParallelConfig, stage: int) -> tuple[int, int]:
        """Those on one rank of a stage: outside the experts, and in them."""

    def values_at_work(self, arch: Architecture, length: int) -> float:
        """What a model that is held whole needs for each token, in the layer that is running."""
        return 0

    @abstractmethod
    def weights_for_ranks(self, model: Model, cache_dir: Path) -> Path | None:
        """Converts them into the cache, if ranks can't load them as they are."""

    @abstractmethod
    def frozen(self, files: ModelFiles, parallel: ParallelConfig, length: int, slot: Slot) -> FrozenModel:
        """On a rank. `length` is that of the model's longest example."""


class FrozenModel(ABC):
    """A rank's part of a model that is not trained. `chunk` is the index of a virtual stage on this rank."""

    width = 0  # of the hidden state that it sends from stage to stage, and that pairs read; 0 for none

    @abstractmethod
    def load(self, like: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        """Once, when the ranks' groups exist. It takes the layout and the vocabulary of `like`."""

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        """On each stage: its hidden state and paired outputs, given those received."""
        return {}

    @abstractmethod
    def head(self, states: States, batch: Batch) -> Head:
        """On the last stage, after `advance`, for the batch's loss tokens."""

    @abstractmethod
    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator: ...

    def paired_layers(self, chunk: int) -> list[str]:
        return []

    def module(self, chunk: int) -> nn.Module:
        """What ModelOpt's `DistillationModel` holds as its `teacher_model`."""
        return nn.Module()
