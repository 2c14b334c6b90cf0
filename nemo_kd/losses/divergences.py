"""Divergences between the teacher's distribution t and the student's s, each a sum over vocabulary entries."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_kd.errors import UserError


class Divergence(ABC):
    """To add one, write `terms`. The head takes care of sharding, temperature, truncation and the gradient."""

    @abstractmethod
    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        """Each entry's share of the divergence, from that entry's two log-probabilities alone.

        Entries that don't exist arrive as -1e30 on both sides, and must give 0.
        """

    def sums_and_slopes(self, log_t: Tensor, log_s: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of each row's terms, and each term's derivative by `log_s`. May overwrite `log_t`."""
        with torch.enable_grad():
            log_s = log_s.detach().requires_grad_()
            sums = self.terms(log_t, log_s).sum(-1)
            (slopes,) = torch.autograd.grad(sums.sum(), log_s)
        return sums.detach(), slopes.contiguous()


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return log_p.exp() * (log_p - log_q)


def _mix(share: float, log_p: Tensor, log_q: Tensor) -> Tensor:
    return torch.logaddexp(log_p + math.log(share), log_q + math.log1p(-share))


@dataclass(frozen=True)
class ForwardKL(Divergence):
    """KL(t ‖ s)"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return _kl(log_t, log_s)

    def sums_and_slopes(self, log_t: Tensor, log_s: Tensor) -> tuple[Tensor, Tensor]:
        t = log_t.exp()
        return log_t.sub_(log_s).mul_(t).sum(-1), t.neg_()


@dataclass(frozen=True)
class ReverseKL(Divergence):
    """KL(s ‖ t)"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return _kl(log_s, log_t)


@dataclass(frozen=True)
class TVD(Divergence):
    """½·Σ|t − s|"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return (log_t.exp() - log_s.exp()).abs() / 2


@dataclass(frozen=True)
class _Mixing(Divergence):
    beta: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.beta < 1:
            raise UserError(f"beta={self.beta} must lie strictly between 0 and 1.")


@dataclass(frozen=True)
class JSD(_Mixing):
    """β·KL(t ‖ m) + (1 − β)·KL(s ‖ m), with m = β·t + (1 − β)·s"""

    beta: float = 0.5

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        log_m = _mix(self.beta, log_t, log_s)
        return torch.lerp(_kl(log_s, log_m), _kl(log_t, log_m), self.beta)


class SkewKL(_Mixing):
    """KL(t ‖ β·t + (1 − β)·s)"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return _kl(log_t, _mix(self.beta, log_t, log_s))


class SkewReverseKL(_Mixing):
    """KL(s ‖ β·s + (1 − β)·t)"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return _kl(log_s, _mix(self.beta, log_s, log_t))
