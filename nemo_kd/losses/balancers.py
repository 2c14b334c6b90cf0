"""How the terms add up. Ratios come from the previous step's global means, so no layout or host sync enters."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nemo_kd.errors import UserError


class Terms(NamedTuple):
    """One value for each term of the loss: its mean, or its weight."""

    kd_logits: Tensor | float
    kd_hidden: Tensor | float
    lm: Tensor | float


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator.clamp(min=1e-30) / denominator.clamp(min=1e-30)).clamp(1e-4, 1e4)


@dataclass(frozen=True)
class _Blend:
    alpha: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise UserError(f"alpha={self.alpha} must lie between 0 and 1.")

    @property
    def uses_teacher(self) -> bool:
        return self.alpha > 0

    @property
    def uses_labels(self) -> bool:
        return self.alpha < 1


@dataclass(frozen=True)
class Static(_Blend):
    """(1 − α)·lm + α·(kd_logits + hidden_weight·kd_hidden)"""

    hidden_weight: float = 1.0

    def needs_means(self, has_pairs: bool) -> bool:
        return False

    def weights(self, means: Tensor) -> Terms:
        return Terms(self.alpha, self.alpha * self.hidden_weight, 1 - self.alpha)


@dataclass(frozen=True)
class Dynamic(_Blend):
    """As `Static`, with the hidden weight that makes the pairs count as much as the logits."""

    def needs_means(self, has_pairs: bool) -> bool:
        return has_pairs and self.uses_teacher

    def weights(self, means: Tensor) -> Terms:
        kd_logits, kd_hidden, _ = means
        return Terms(self.alpha, self.alpha * _ratio(kd_logits, kd_hidden), 1 - self.alpha)


@dataclass(frozen=True)
class Matched:
    """lm + kd_loss_scale·(lm / kd)·kd, where kd is the `Dynamic` sum and the ratio is a constant."""

    kd_loss_scale: float = 1.0
    uses_teacher = True
    uses_labels = True

    def needs_means(self, has_pairs: bool) -> bool:
        return True

    def weights(self, means: Tensor) -> Terms:
        kd_logits, kd_hidden, lm = means
        hidden_weight = _ratio(kd_logits, kd_hidden)
        scale = self.kd_loss_scale * _ratio(lm, kd_logits + hidden_weight * kd_hidden)
        return Terms(scale, scale * hidden_weight, 1.0)


Balancer = Static | Dynamic | Matched
