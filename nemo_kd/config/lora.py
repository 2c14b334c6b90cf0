"""The `student.lora.*` keys."""

from collections.abc import Iterator
from typing import Any, Literal, get_args

from pydantic import Field, PositiveFloat, field_validator

from nemo_kd.config.section import Section, Size
from nemo_kd.errors import Problem, unused

Target = Literal["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
TARGETS: tuple[Target, ...] = get_args(Target)
ATTENTION_TARGETS = TARGETS[:2]


class LoraConfig(Section):
    rank: Size | None = None
    """Train only low-rank adapters, of this rank. Default: all the weights train."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by `alpha / rank`. Default: the rank."""
    targets: list[Target] | None = Field(default=None, min_length=1)
    """The linear layers to adapt. Default: all four, or in a mixture of experts the first two."""
    tokens: list[int | str] | None = None
    """Tokens, by text or id, whose embedding and output rows train too. Default: those that the student is new to."""

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        return [str(name).strip().lower() for name in names] if isinstance(names, list) else value

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0

    def targets_in(self, *, has_experts: bool) -> tuple[Target, ...]:
        wanted = self.targets or (ATTENTION_TARGETS if has_experts else TARGETS)
        return tuple(target for target in TARGETS if target in wanted)

    def problems(self) -> Iterator[Problem]:
        for name in ("alpha", "targets", "tokens"):
            if getattr(self, name) is not None and not self.rank:
                yield unused(f"student.lora.{name}", "without student.lora.rank. Set that, or remove this.")
