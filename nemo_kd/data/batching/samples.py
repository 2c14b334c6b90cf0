"""What the trainer is given."""

from typing import NamedTuple, Protocol

import numpy as np

UNCOUNTED = -100

Sample = dict[str, np.ndarray]
"""`tokens`, `labels` (shifted; 0 where uncounted), `loss_mask` and `position_ids`, each of `seq_length`."""


class Frame(NamedTuple):
    """An example as the teacher reads it, where that differs from the student's."""

    tokens: np.ndarray
    counted: np.ndarray
    is_prefix: bool
    """It is only what goes before the student's text."""


class Prompt(NamedTuple):
    """What a model goes on from, when it writes an example's answer itself."""

    tokens: np.ndarray
    """From 1 to `seq_length` ids, as int64."""
    alone: bool
    """The data has no answer to it."""
    frame: Frame | None = None


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...

    def places(self, index: int, /) -> list[str]:
        """Where in the user's files a sample comes from."""

    def prompts(self, index: int, /) -> list[Prompt]:
        """One for each example of a sample, in order. A sample of plain text has one."""

    def frames(self, index: int, /) -> list[Frame | None]:
        """One for each example of a sample, in order. Plain text has none."""


def counted_runs(counted: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(counted, prepend=False, append=False)).tolist()
    return list(map(slice, edges[::2], edges[1::2]))


def prompt_of_text(tokens: np.ndarray) -> Prompt:
    """Plain text has no prompt of its own, so its first quarter serves as one."""
    return Prompt(tokens[: max(len(tokens) // 4, 1)].astype(np.int64), alone=False)


def make_sample(seq_length: int, tokens: np.ndarray, labels: np.ndarray, restarts: np.ndarray | None = None) -> Sample:
    """Pad on the right. `labels` are shifted already, and positions start again at each index in `restarts`."""
    sample = blank_sample(seq_length)
    counted = labels != UNCOUNTED
    sample["tokens"][: len(tokens)] = tokens
    sample["labels"][: len(labels)] = np.where(counted, labels, 0)
    sample["loss_mask"][: len(labels)] = counted
    if restarts is not None:
        starts = np.zeros(seq_length, np.int64)
        starts[restarts] = restarts
        sample["position_ids"] -= np.maximum.accumulate(starts)
    return sample


def blank_sample(seq_length: int) -> Sample:
    """A sample that counts nothing, to fill a last batch."""
    return {
        "tokens": np.zeros(seq_length, np.int64),
        "labels": np.zeros(seq_length, np.int64),
        "loss_mask": np.zeros(seq_length, np.float32),
        "position_ids": np.arange(seq_length, dtype=np.int64),
    }
