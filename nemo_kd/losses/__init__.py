"""The objective: divergences, the fused head, layer pairs and balancers. Needs torch alone."""

from nemo_kd.losses.divergences import Divergence
from nemo_kd.losses.divergences.forward_kl import ForwardKL
from nemo_kd.losses.divergences.jsd import JSD
from nemo_kd.losses.divergences.reverse_kl import ReverseKL
from nemo_kd.losses.divergences.skew_kl import SkewKL
from nemo_kd.losses.divergences.skew_reverse_kl import SkewReverseKL
from nemo_kd.losses.divergences.tvd import TVD
from nemo_kd.losses.head import HeadSums, fused_head
from nemo_kd.losses.objective import Dynamic, LogitLoss, Matched, Objective, Pair, Static
from nemo_kd.losses.targets import Head

__all__ = [
    "JSD",
    "TVD",
    "Divergence",
    "Dynamic",
    "ForwardKL",
    "Head",
    "HeadSums",
    "LogitLoss",
    "Matched",
    "Objective",
    "Pair",
    "ReverseKL",
    "SkewKL",
    "SkewReverseKL",
    "Static",
    "fused_head",
]
