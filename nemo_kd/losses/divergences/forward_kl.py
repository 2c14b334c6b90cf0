from dataclasses import dataclass

from torch import Tensor

from nemo_kd.losses.divergences._base import Divergence, kl


@dataclass(frozen=True)
class ForwardKL(Divergence):
    """KL(t ‖ s)"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return kl(log_t, log_s)

    def sums_and_slopes(self, log_t: Tensor, log_s: Tensor) -> tuple[Tensor, Tensor]:
        t = log_t.exp()
        return log_t.sub_(log_s).mul_(t).sum(-1), t.neg_()
