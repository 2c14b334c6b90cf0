"""What the trainer is given, and in which order.

The sample at any position is computed directly, so no order is stored, and nothing is replayed on resuming.
"""

import bisect
import hashlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

IGNORE_INDEX = -100

Sample = dict[str, np.ndarray]
"""`tokens`, `labels` (shifted; 0 outside the loss mask), `loss_mask` and `position_ids`, each of `seq_length`."""


class Example(NamedTuple):
    """Ids and their loss mask. One as the teacher reads it, where that differs from the student's, is a frame."""

    tokens: np.ndarray
    counted: np.ndarray
    is_prefix: bool = False
    """The frame is only what goes before the student's text."""


class Prompt(NamedTuple):
    """What a model goes on from, when it generates an example's answer itself."""

    tokens: np.ndarray
    """From 1 to `seq_length` ids, as int64."""
    alone: bool
    """The data has no answer to it."""
    frame: Example | None = None


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...

    def places(self, index: int, /) -> list[str]:
        """Where in the user's files a sample comes from."""

    def prompts(self, index: int, /) -> list[Prompt]:
        """One for each example of a sample, in order. A sample of plain text has one."""

    def frames(self, index: int, /) -> list[Example | None]:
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
    counted = labels != IGNORE_INDEX
    sample["tokens"][: len(tokens)] = tokens
    sample["labels"][: len(labels)] = np.where(counted, labels, 0)
    sample["loss_mask"][: len(labels)] = counted
    if restarts is not None:
        starts = np.zeros(seq_length, np.int64)
        starts[restarts] = restarts
        sample["position_ids"] -= np.maximum.accumulate(starts)
    return sample


def blank_sample(seq_length: int) -> Sample:
    """A sample with no loss token, to fill a last batch."""
    return {
        "tokens": np.zeros(seq_length, np.int64),
        "labels": np.zeros(seq_length, np.int64),
        "loss_mask": np.zeros(seq_length, np.float32),
        "position_ids": np.arange(seq_length, dtype=np.int64),
    }


class Chain:
    """Several sets of samples, one after another."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self._parts = parts
        self.starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Sample:
        part, index = self._locate(index)
        return part[index]

    def places(self, index: int) -> list[str]:
        part, index = self._locate(index)
        return part.places(index)

    def prompts(self, index: int) -> list[Prompt]:
        part, index = self._locate(index)
        return part.prompts(index)

    def frames(self, index: int) -> list[Example | None]:
        part, index = self._locate(index)
        return part.frames(index)

    def _locate(self, index: int) -> tuple[Samples, int]:
        if not 0 <= index < len(self):
            raise IndexError(f"sample {index} of {len(self)}")
        part = bisect.bisect_right(self.starts, index) - 1
        return self._parts[part], int(index) - self.starts[part]


class TrainingSamples:
    """An endless sequence over finitely many samples.

    The seed chooses which id stands at each position, and has no part in what an id holds.
    """

    def __init__(self, groups: Sequence[Samples], weights: Sequence[float], seed: int) -> None:
        self.by_id = Chain(groups)
        self.seed = seed
        exact = [Fraction(str(weight)) for weight in weights]
        remaining = list(itertools.accumulate(reversed(exact)))[::-1]
        self._shares = [(weight / rest).as_integer_ratio() for weight, rest in zip(exact, remaining, strict=True)]

    def __getitem__(self, position: int) -> Sample:
        return self.by_id[self.sample_id(position)]

    def __iter__(self) -> Iterator[Sample]:
        """The first epoch."""
        return (self[position] for position in range(len(self.by_id)))

    def __reversed__(self) -> Iterator[Sample]:
        return (self[position] for position in reversed(range(len(self.by_id))))

    def sample_id(self, position: int) -> int:
        if position < 0:
            raise IndexError(f"position {position}")
        group, drawn = self._draw(operator.index(position))
        start, end = self.by_id.starts[group : group + 2]
        epoch, index = divmod(drawn, end - start)
        return start + shuffled(index, end - start, f"{self.seed} {group} {epoch}")

    def _draw(self, position: int) -> tuple[int, int]:
        """The group at a position, and how many it gave before. Each takes its share of what the earlier ones leave."""
        for group, (share, whole) in enumerate(self._shares):
            before, after = ((2 * count * share + whole) // (2 * whole) for count in (position, position + 1))
            if after > before:
                return group, before
            position -= before
        raise AssertionError("the last group takes all that is left")


def shuffled(index: int, size: int, key: str) -> int:
    """Where a permutation of `range(size)` sends `index`: a Feistel network, applied until it lands in range."""
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for step in range(6):
            noise = hashlib.blake2b(f"{key} {step} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) & mask
        index = left << bits | right
        if index < size:
            return index
