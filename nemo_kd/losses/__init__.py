"""The objective: divergences, the fused head, layer pairs and balancers. Needs torch alone."""

from nemo_kd.losses.balancers import Dynamic, Matched, Static
from nemo_kd.losses.divergences import JSD, TVD, Divergence, ForwardKL, ReverseKL, SkewKL, SkewReverseKL
from nemo_kd.losses.head import Head, HeadSums, LogitLoss, fused_head
from nemo_kd.losses.objective import Objective
from nemo_kd.losses.pairs import Pair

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
