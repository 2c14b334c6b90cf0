from dataclasses import dataclass

from torch import Tensor

from nemo_kd.losses.divergences._base import Divergence


@dataclass(frozen=True)
class TVD(Divergence):
    """½·Σ|t − s|"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return (log_t.exp() - log_s.exp()).abs() / 2
