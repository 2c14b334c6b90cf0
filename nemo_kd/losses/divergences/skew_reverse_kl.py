from torch import Tensor

from nemo_kd.losses.divergences._base import Mixing, kl, mix


class SkewReverseKL(Mixing):
    """KL(s ‖ β·s + (1 − β)·t)"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return kl(log_s, mix(self.beta, log_s, log_t))
