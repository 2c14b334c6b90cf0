"""The `optim.*` keys, and the learning rate that they give each step."""

import math
from collections.abc import Iterator
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_kd.config.section import Section
from nemo_kd.errors import Problem


class OptimConfig(Section):
    lr: NonNegativeFloat = 1e-4
    """AdamW's peak learning rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How it falls after the warm-up."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which it rises to the peak. Default: 5% of the schedule, at most 500."""
    decay_steps: PositiveInt | None = None
    """The step at which it reaches `min_lr`. Default: `trainer.max_steps`."""
    min_lr: NonNegativeFloat | None = None
    """Where it ends. Default: a tenth of `lr`."""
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
