"""The keys that say how a run trains: its optimizer, its on-policy steps and its export."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_kd.config.keys import Section, Size, Trait, UsedBy, also_spelled
from nemo_kd.errors import Problem, unused


class OptimConfig(Section):
    lr: NonNegativeFloat = 1e-4
    """AdamW's peak learning rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """Its decay after the warm-up."""
    warmup_steps: NonNegativeInt | None = None
    """Steps of linear warm-up. Default: 5% of the schedule, at most 500."""
    decay_steps: PositiveInt | None = None
    """The step at which it reaches `min_lr`. Default: `trainer.max_steps`."""
    min_lr: NonNegativeFloat | None = None
    """The final learning rate. Default: a tenth of `lr`."""
    weight_decay: NonNegativeFloat = 0.1
    """For matrices; gains and biases have none."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    """Adam's momentum."""
    beta2: float = Field(default=0.95, ge=0, lt=1)
    """Adam's decay of squared gradients."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    clip_grad: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 for no clipping."""

    def problems(self) -> Iterator[Problem]:
        if self.min_lr is not None and self.min_lr > self.lr:
            yield self.invalid("optim.min_lr", f"is above optim.lr={self.lr:g}. Lower it.")
        for key in ("min_lr", "decay_steps"):
            if self.schedule == "constant" and getattr(self, key) is not None:
                yield self.unused(f"optim.{key}", "doesn't apply to optim.schedule=constant. Remove it.")

    def rate(self, step: int, max_steps: int) -> float:
        """The learning rate of a step, counted from 1."""
        last = self.decay_steps or max_steps
        warmup = min(last // 20, 500) if self.warmup_steps is None else self.warmup_steps
        if step < warmup:
            return self.lr * step / warmup
        if self.schedule == "constant":
            return self.lr
        peak = max(warmup, 1)
        progress = min((step - peak) / max(last - peak, 1), 1)
        height = 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        floor = self.lr / 10 if self.min_lr is None else self.min_lr
        return floor + (self.lr - floor) * height


class OnPolicyConfig(Section):
    fraction: float = Field(default=0.0, ge=0, le=1)
    """The share of steps on the student's own rollouts, evenly spread. With 1, the data needs only prompts."""
    start_step: PositiveInt = 1
    """The first such step. Earlier steps use the data's own answers."""
    max_new_tokens: Annotated[Size, Trait.SAMPLING, UsedBy.ALL] = 256
    """The longest answer, for `log.samples` too. An answer also ends where `data.seq_length` does."""
    ramp_steps: PositiveInt = 1
    """Steps, from `start_step` on, over which the longest rollout grows linearly to `max_new_tokens`."""
    temperature: Annotated[NonNegativeFloat, Trait.SAMPLING, UsedBy.ALL] = 1.0
    """The sampling temperature; 0 is greedy."""
    top_p: Annotated[float, Trait.SAMPLING, UsedBy.ALL] = Field(default=1.0, gt=0, le=1)
    """The probability mass for nucleus sampling."""
    batch_size: Annotated[Size, Trait.SAMPLING, Trait.FOR_ROWS, Trait.MAY_CHANGE, UsedBy.ALL] = 64
    """Answers that a replica generates at once. More are faster, and need a larger KV cache."""

    @property
    def has_ordinary_steps(self) -> bool:
        return self.fraction < 1 or self.start_step > 1

    def includes(self, step: int) -> bool:
        """Whether a step is on-policy. Steps count from 1."""
        share, earlier = Fraction(str(self.fraction)), step - self.start_step
        return earlier >= 0 and math.ceil((earlier + 1) * share) > math.ceil(earlier * share)

    def longest_rollout(self, step: int) -> int:
        return math.ceil(self.max_new_tokens * min(step - self.start_step + 1, self.ramp_steps) / self.ramp_steps)

    def problems(self) -> Iterator[Problem]:
        for name in () if self.fraction else ("start_step", "ramp_steps", "temperature", "top_p"):
            if getattr(self, name) != type(self).model_fields[name].default:
                yield unused(f"on_policy.{name}", "without on-policy steps. Set on_policy.fraction, or remove it.")
        if self.top_p < 1 and not self.temperature:
            yield unused("on_policy.top_p", "at temperature 0, which takes the likeliest token. Remove it.")


TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_AS_IN_TORCH = also_spelled({theirs: ours for ours, theirs in TORCH_NAMES.items()})


class ExportConfig(Section):
    dtype: Annotated[Literal["fp32", "bf16", "fp16"] | None, _AS_IN_TORCH] = None
    """The exported weights' dtype. Changing it on a finished run exports again. Default: the source's."""
    step: Literal["last", "best"] = "last"
    """`best` saves, keeps and exports the step with the highest `val_score`, else the lowest `val_kl` or `val_lm`."""
