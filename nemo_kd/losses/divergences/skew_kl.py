from torch import Tensor

from nemo_kd.losses.divergences._base import Mixing, kl, mix


class SkewKL(Mixing):
    """KL(t ‖ β·t + (1 − β)·s)"""

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        return kl(log_t, mix(self.beta, log_t, log_s))
