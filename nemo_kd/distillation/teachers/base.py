"""The interface of a teacher."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from nemo_kd.backends import FrozenModel
from nemo_kd.backends.sampling import Generator
from nemo_kd.data import Prompt, Sample
from nemo_kd.losses.targets import Targets
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import States
from nemo_kd.modeling.spec import ModelSpec


class Teacher(ABC):
    """Each rank has one. One that runs no `model` needs only `targets`, which like `advance` has no gradients."""

    model: FrozenModel | None = None
    names: tuple[str, ...] = ("",)  # of the teachers that it stands for
    is_served = False  # whether `annotate` adds columns of replies that are still to come
    predicts = True
    gives_kl = True  # whether the KL at temperature 1 can be had from its targets
    width = 0  # of the hidden state that it sends from stage to stage; 0 for none
    hidden_size = 0  # of the states that pairs can read; 0 for none

    @abstractmethod
    def targets(self, states: States, batch: Batch) -> Targets | None:
        """On the last stage, after `advance`, with a row for each of `batch.counted`."""

    def annotate(self, sample: Sample, number: int | None, answered: Sequence[Prompt] = ()) -> Sample:
        """In the data loader, add the columns that it will read from `batch`. A blank sample has no number.

        If the sample holds the student's own answers, `answered` has their prompts.
        """
        return sample

    def load(self, student: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        """Once, on every rank, when the ranks' groups exist. `paired` names its layers that the loss reads."""
        if self.model:
            self.model.load(student, paired, strategy)

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        """On each virtual stage, before the student: its hidden state and paired outputs, given those received."""
        return self.model.advance(chunk, states, batch) if self.model else {}

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator | None:
        """After `load`, if it can answer prompts."""
        return self.model.generator(vocab_size, stop_tokens, batch_size) if self.model else None


class NoTeacher(Teacher):
    names, predicts, gives_kl = (), False, False

    def targets(self, states: States, batch: Batch) -> None:
        return None
