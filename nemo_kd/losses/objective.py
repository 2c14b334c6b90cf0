"""Everything that decides what a run minimizes: the divergence's settings, layer pairs, and how the terms add up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nemo_kd.errors import UserError
from nemo_kd.losses.divergences import Divergence
from nemo_kd.losses.divergences.forward_kl import ForwardKL

DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine": lambda student, teacher: 1 - functional.cosine_similarity(student, teacher, dim=-1),
    "mse": lambda student, teacher: (student - teacher).square().mean(-1),
}


class Terms(NamedTuple):
    """One value for each term of the loss: its mean, or its weight.

    Balancers take the previous step's global means, so no layout or host sync enters.
    """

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


@dataclass(frozen=True)
class Pair:
    """Two layers by Megatron's names, with global indices."""

    student: str
    teacher: str
    loss: str = "cosine"

    def __post_init__(self) -> None:
        if self.loss not in DISTANCES:
            raise UserError(f"A pair's loss is {' or '.join(DISTANCES)}, not {self.loss}.")


class PairLoss(torch.nn.Module):
    """The mean over pairs of each pair's distance. Where the widths differ, the student's states are projected."""

    def __init__(self, pairs: Sequence[Pair], student_width: int, teacher_width: int, *, shared: bool, seed: int):
        super().__init__()
        self.pairs = pairs
        count = 0 if not pairs or student_width == teacher_width else 1 if shared else len(pairs)
        # Checkpoint readers know the projections by this name.
        self.kd_projections = torch.nn.ModuleList(
            torch.nn.Linear(student_width, teacher_width, bias=False, device="cpu") for _ in range(count)
        )
        generator = torch.Generator().manual_seed(seed)  # the same start on every rank and in every layout
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=student_width**-0.5, generator=generator)

    def forward(self, student_states: Sequence[Tensor], teacher_states: Sequence[Tensor]) -> Tensor:
        """Takes one [tokens, width] for each pair, and sums over the tokens."""
        sums = []
        for index, (pair, student, teacher) in enumerate(zip(self.pairs, student_states, teacher_states, strict=True)):
            if self.kd_projections:
                student = self.kd_projections[index % len(self.kd_projections)](student)
            sums.append(DISTANCES[pair.loss](student.float(), teacher.float()).sum())
        return torch.stack(sums).mean()


@dataclass(frozen=True)
class LogitLoss:
    """How the student's predictions are compared with the teacher's."""

    divergence: Divergence = field(default_factory=ForwardKL)
    temperature: float = 1.0
    scale_by_t2: bool = True
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature <= 0:
            raise UserError(f"temperature={self.temperature} must be above 0.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k={self.top_k} must be at least 1.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p} must be above 0, and at most 1.")


@dataclass(frozen=True, kw_only=True)
class Objective:
    logits: LogitLoss = field(default_factory=LogitLoss)
    logit_layers: tuple[str, str] | None = None  # a student and a teacher layer to read as logits, for the outputs
    pairs: tuple[Pair, ...] = ()
    shared_projection: bool = True
    balancer: Balancer = field(default_factory=Dynamic)

    @property
    def tapped(self) -> list[tuple[str, str]]:
        """The student and teacher layers whose outputs the loss reads."""
        return [(pair.student, pair.teacher) for pair in self.pairs] + (
            [self.logit_layers] if self.logit_layers else []
        )
