"""The interface of a teacher."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from nemo_kd.backends.sampling import Generator
from nemo_kd.data import Prompt, Sample
from nemo_kd.distillation.payload import States
from nemo_kd.losses import Head
from nemo_kd.losses.across import CrossTokenizerTargets
from nemo_kd.losses.recorded import Recorded
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.spec import ModelSpec

Targets = Head | Recorded | CrossTokenizerTargets
"""What the fused head compares the student with: one row for each counted token of a micro-batch."""


class Teacher(ABC):
    """Each rank has one. A teacher that has no layers on the student's stages needs only `targets`.

    `chunk` is the index of a virtual stage on this rank. `advance` and `targets` run without gradients.
    """

    predicts = True
    gives_kl = True  # whether the KL at temperature 1 can be had from its targets
    width = 0  # of the hidden state that it sends from stage to stage, and that pairs read; 0 for none

    @abstractmethod
    def targets(self, states: States, batch: Batch) -> Targets | None:
        """On the last stage, after `advance`."""

    def load(self, student: ModelSpec, paired: Sequence[str], strategy: Any) -> None:  # noqa: B027
        """Once, on every rank, when the ranks' groups exist. `paired` names its layers that the loss reads."""

    def annotate(self, sample: Sample, number: int | None, answered: Sequence[Prompt] = ()) -> Sample:
        """In the data loader, add the columns that it will read from `batch`. A blank sample has no number.

        If the sample holds the student's own answers, `answered` has their prompts.
        """
        return sample

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        """On each stage, before the student: its hidden state and paired outputs, given those received."""
        return {}

    def writer(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator | None:
        """After `load`, if it can answer prompts."""
        return None

    def paired_layers(self, chunk: int) -> list[str]:
        return []

    def module(self, chunk: int) -> nn.Module:
        """What ModelOpt's `DistillationModel` holds as its `teacher_model`."""
        return nn.Module()


class NoTeacher(Teacher):
    predicts = gives_kl = False

    def targets(self, states: States, batch: Batch) -> None:
        return None
