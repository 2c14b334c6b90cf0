"""What the divergences share."""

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
        if torch.compiler.is_compiling():  # the compiler can follow only this form, which asks more of `terms`
            sums, pull_back, *_ = torch.func.vjp(lambda log_s: self.terms(log_t, log_s).sum(-1), log_s)
            return sums, pull_back(torch.ones_like(sums))[0]
        with torch.enable_grad():
            log_s = log_s.detach().requires_grad_()
            sums = self.terms(log_t, log_s).sum(-1)
            (slopes,) = torch.autograd.grad(sums.sum(), log_s)
        return sums.detach(), slopes.contiguous()


@dataclass(frozen=True)
class Mixing(Divergence):
    beta: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.beta < 1:
            raise UserError(f"beta={self.beta} must lie strictly between 0 and 1.")


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return log_p.exp() * (log_p - log_q)


def mix(share: float, log_p: Tensor, log_q: Tensor) -> Tensor:
    return torch.logaddexp(log_p + math.log(share), log_q + math.log1p(-share))
