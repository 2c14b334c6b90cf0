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
from nemo_kd.checkpoints.storage.stored import Stored
from nemo_kd.config.schema import ParallelConfig, RunConfig
from nemo_kd.config.teachers import Fp8Format
from nemo_kd.errors import Problem

if TYPE_CHECKING:  # only ranks need these, and `modeling` imports NeMo
    from nemo_kd.backends.hollow import HollowModel
    from nemo_kd.backends.sampling import Generator
    from nemo_kd.losses import Head
    from nemo_kd.losses.head import TrainedRows
    from nemo_kd.modeling.batch import Batch
    from nemo_kd.modeling.payload import Slot, States
    from nemo_kd.modeling.spec import ModelChunk, ModelSpec


@dataclass(frozen=True)
class ModelFiles:
    """A model as it is sent to the ranks, which have no use for the index of its tensors."""

    architecture: Architecture
    weights: Path | None  # in the form that its backend loads
    dtype: torch.dtype  # to compute in
    fp8: Fp8Format | None = None  # how a frozen model holds its linear weights


class Backend(ABC):
    """A library that runs models. Of its methods, only the last three may import NeMo."""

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
    def student_problems(self, arch: Architecture, config: RunConfig) -> Iterator[Problem]:
        """Why it can't train this model as the config says."""

    @abstractmethod
    def pair_layers(self, arch: Architecture) -> list[str]:
        """The layers whose outputs a loss can read."""

    @abstractmethod
    def held_parameters(self, arch: Architecture, parallel: ParallelConfig, stage: int) -> tuple[int, int]:
        """A student's, on one rank of a stage: those that all data-parallel ranks share, and those of its experts."""

    def frozen_parameters(self, arch: Architecture, config: RunConfig, stage: int, world_size: int) -> int:
        """A teacher's, on one rank of a stage."""
        return sum(self.held_parameters(arch, config.parallel, stage))

    @abstractmethod
    def frozen_linears(self, arch: Architecture, config: RunConfig, stage: int, world_size: int) -> tuple[float, float]:
        """How many of those are in linear weights, which FP8 can hold, and the most that one whole layer has."""

    @abstractmethod
    def adapter_parameters(self, arch: Architecture, config: RunConfig, stage: int) -> float:
        """LoRA's, on one rank of a stage."""

    @abstractmethod
    def kept_values(self, arch: Architecture, config: RunConfig, layer: int, size: int, recompute: str) -> float:
        """For each token, what a layer keeps for the backward pass, counted in values of `size` bytes."""

    @abstractmethod
    def weights_for_ranks(self, model: Model, cache_dir: Path) -> Path:
        """Converts them into the cache, if ranks can't load them as they are."""

    @abstractmethod
    def write_context(self, model: Model, folder: Path) -> None:
        """What a student's checkpoint holds beside its tensors."""

    @abstractmethod
    def write_hf(self, model: Model, folder: Path) -> None: ...

    @abstractmethod
    def adapter_tensors(self, checkpoint: Path) -> dict[str, Stored]:
        """Those of a LoRA student that have `.lora.` in their names."""

    @abstractmethod
    def frozen(self, files: ModelFiles, config: RunConfig, length: int, slot: Slot) -> FrozenModel:
        """On a rank. `length` is that of the model's longest example."""

    @abstractmethod
    def trained(self, files: ModelFiles, config: RunConfig) -> TrainedModel:
        """On a rank."""

    @abstractmethod
    def hollow(self, arch: Architecture) -> HollowModel:
        """On a rank."""


class RankModel(ABC):
    """A rank's part of a model. `chunk` is the index of a virtual stage on this rank."""

    @abstractmethod
    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        """On each stage: its hidden state and paired outputs, given those received."""

    @abstractmethod
    def head(self, states: States, batch: Batch) -> Head:
        """On the last stage, after `advance`, for the batch's loss tokens."""

    @abstractmethod
    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator: ...

    @abstractmethod
    def paired_layers(self, chunk: int) -> list[str]: ...


class FrozenModel(RankModel):
    hidden_size: int
    width = 0  # of the hidden state that it sends from stage to stage; 0 for none
    spans_replicas = False  # once loaded: whether other replicas need this rank in each pass, even if it has no rows

    @abstractmethod
    def load(self, like: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        """Once, when the ranks' groups exist. It takes the layout and the vocabulary of `like`."""

    def module(self, chunk: int) -> nn.Module:
        """What ModelOpt's `DistillationModel` holds as its `teacher_model`."""
        return nn.Module()


class TrainedModel(RankModel):
    """In training, `advance` also gives the `ROUTER_LOSS` of a student that `balances_experts`."""

    config: Any  # NeMo's, from which Megatron's schedule and optimizer take the layout and the precision
    balances_experts: bool

    @abstractmethod
    def build(self, spec: ModelSpec, strategy: Any) -> list[ModelChunk]:
        """Once, when the ranks' groups exist. `head` calls the `output_layer` of the last of these modules."""

    @abstractmethod
    def trained_rows(self) -> TrainedRows | None:
        """Those of the output layer, if only some of its rows train."""
