from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_kd.losses.divergences._base import Mixing, kl, mix


@dataclass(frozen=True)
class JSD(Mixing):
    """β·KL(t ‖ m) + (1 − β)·KL(s ‖ m), with m = β·t + (1 − β)·s"""

    beta: float = 0.5

    def terms(self, log_t: Tensor, log_s: Tensor) -> Tensor:
        log_m = mix(self.beta, log_t, log_s)
        return torch.lerp(kl(log_s, log_m), kl(log_t, log_m), self.beta)
