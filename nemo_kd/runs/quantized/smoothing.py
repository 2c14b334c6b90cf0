"""SmoothQuant and AWQ multiply each input channel of a linear layer by a factor, which servers have no place for.

So each factor moves into the row of the earlier weight that makes the channel.
"""

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.runs.quantized.scheme import FC1, FC2, PROJ, QKV

SOURCES = {QKV: "input_layernorm", PROJ: QKV, FC1: "pre_mlp_layernorm", FC2: FC1}
_DEGREES = {"relu": 1, "squared_relu": 2}  # f(c·x) = c^degree · f(x), for any positive c


def row_factors(arch: Architecture, layer: str, factors: torch.Tensor) -> torch.Tensor | None:
    """For the rows of `SOURCES[layer]`, or `None` if no factors there have the effect of these."""
    if layer == PROJ:  # the heads of a group read the same values
        heads = factors.view(arch.num_query_groups, -1, arch.kv_channels)
        queries_and_keys = torch.ones(arch.num_query_groups, heads.size(1) + 1, arch.kv_channels)
        return torch.cat([queries_and_keys, heads[:, :1]], 1).flatten() if (heads == heads[:, :1]).all() else None
    if layer == FC2 and arch.gated_linear_unit:
        return torch.cat([torch.ones_like(factors), factors])
    if layer == FC2:
        return factors ** (1 / _DEGREES[arch.activation]) if arch.activation in _DEGREES else None
    return factors
