"""The order of samples. Any position is computed directly, so nothing is stored, and nothing replayed on resuming."""

import bisect
import hashlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction

from nemo_kd.data.batching.samples import Frame, Prompt, Sample, Samples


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

    def frames(self, index: int) -> list[Frame | None]:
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
