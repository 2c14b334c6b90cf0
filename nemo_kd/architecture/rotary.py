"""The ways in which rotary positions are stretched for a longer context.

Stored NeMo checkpoints name these classes by this module's path, so they stay here.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar


@dataclass(frozen=True, kw_only=True)
class Llama3RopeScaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_length: int
    attention_factor: ClassVar[float] = 1.0

    def divisors(self, plain: list[float], base: float, is_long: bool) -> list[float]:
        """Short waves are kept, long ones are stretched, and those between are blended."""
        turns = (self.original_length * each / (2 * math.pi) for each in plain)
        kept = (_ramp(each, self.low_freq_factor, self.high_freq_factor) for each in turns)
        return [1 / (share + (1 - share) / self.factor) for share in kept]


@dataclass(frozen=True, kw_only=True)
class YarnScaling:
    factor: float
    original_length: int
    attention_factor: float  # multiplies the rotated channels of queries and of keys
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def divisors(self, plain: list[float], base: float, is_long: bool) -> list[float]:
        """The same blend, by a channel's index: from where waves turn `beta_fast` times, to `beta_slow` times."""
        low, high = (
            len(plain) * math.log(self.original_length / (2 * math.pi * turns), base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
        stretched = (_ramp(index, max(low, 0), min(high, 2 * len(plain) - 1)) for index in range(len(plain)))
        return [1 / (1 - share + share / self.factor) for share in stretched]


@dataclass(frozen=True, kw_only=True)
class LongRopeScaling:
    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_length: int
    attention_factor: float

    def __post_init__(self) -> None:
        for name in ("short_factor", "long_factor"):  # files hold lists
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def divisors(self, plain: list[float], base: float, is_long: bool) -> list[float]:
        return list(self.long_factor if is_long else self.short_factor)


RopeScaling = Llama3RopeScaling | YarnScaling | LongRopeScaling


def scaling_of(values: dict[str, Any]) -> RopeScaling:
    """From its fields. Raises `TypeError` if they are those of no kind."""
    kinds = (Llama3RopeScaling, YarnScaling, LongRopeScaling)
    kind: Any = max(kinds, key=lambda kind: len(values.keys() & {field.name for field in fields(kind)}))
    return kind(**values)


def frequencies(channels: int, base: float, scaling: RopeScaling | None = None, length: int = 0) -> list[float]:
    """The angle that each pair of the rotated `channels` turns by from one position to the next.

    `length` is that of the longest sequence, by which LongRoPE chooses its factors.
    """
    plain = [base ** (-index / channels) for index in range(0, channels, 2)]
    if scaling is None:
        return plain
    divisors = scaling.divisors(plain, base, length > scaling.original_length)
    return [each / divisor for each, divisor in zip(plain, divisors, strict=True)]


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 1e-3), 0), 1)
