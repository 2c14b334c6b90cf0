from dataclasses import dataclass

from torch import Tensor

from nemo_kd.losses.divergences._base import Divergence, kl


@dataclass(frozen=True)
class ReverseKL(Divergence):
    """KL(s ‖ t)"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return kl(log_s, log_t)
