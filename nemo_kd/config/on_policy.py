"""Which steps train on the student's own answers, and how it writes them."""

import math
from collections.abc import Iterator
from fractions import Fraction

from pydantic import Field, NonNegativeFloat, PositiveInt

from nemo_kd.config.section import Section, Size
from nemo_kd.errors import Problem, unused


class OnPolicyConfig(Section):
    fraction: float = Field(default=0.0, ge=0, le=1)
    """The share of steps whose answers the student writes, evenly spread. With 1, the data needs only prompts."""
    start_step: PositiveInt = 1
    """The first such step. Earlier steps use the data's own answers."""
    max_new_tokens: Size = 256
    """The longest answer, for `log.samples` too. An answer also ends where `data.seq_length` does."""
    temperature: NonNegativeFloat = 1.0
    """The temperature of sampling. With 0, the student takes its likeliest token."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample only from the likeliest tokens that together have this probability."""
    batch_size: Size = 64
    """The most answers that a replica writes at once. More are faster, and need a larger key-value cache."""

    @property
    def has_ordinary_steps(self) -> bool:
        return self.fraction < 1 or self.start_step > 1

    def includes(self, step: int) -> bool:
        """Whether a step is on-policy. Steps count from 1."""
        share, earlier = Fraction(str(self.fraction)), step - self.start_step
        return earlier >= 0 and math.ceil((earlier + 1) * share) > math.ceil(earlier * share)

    def problems(self) -> Iterator[Problem]:
        for name in () if self.fraction else ("start_step", "temperature", "top_p"):
            if getattr(self, name) != type(self).model_fields[name].default:
                yield unused(f"on_policy.{name}", "without on-policy steps. Set on_policy.fraction, or remove it.")
        if self.top_p < 1 and not self.temperature:
            yield unused("on_policy.top_p", "at temperature 0, which takes the likeliest token. Remove it.")
