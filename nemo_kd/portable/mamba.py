"""Mamba-2 in plain torch, for Megatron's own mixer to call where `mamba_ssm` and its CUDA kernels are absent."""

from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import HAVE_TE
from megatron.core.ssm import mamba_block, mamba_mixer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn import functional

from nemo_kd.portable.norm import Norm


def chunked_scan(x: Tensor, decay: Tensor, into: Tensor, out_of: Tensor, chunk_size: int) -> Tensor:
    """y = state·out_of, where each step makes state = exp(decay)·state + x ⊗ into.

    `x` is [batch, length, groups, heads, channels], `decay` lacks the channels, and the others are
    [batch, length, groups, state]. Within a chunk this is a masked attention; only the chunks follow one another.
    """
    state, outputs = x.new_zeros(x.size(0), *x.shape[2:], into.size(-1)), []
    for xs, decays, b, c in zip(*(part.split(chunk_size, 1) for part in (x, decay, into, out_of)), strict=True):
        since_start = decays.cumsum(1)
        future = torch.ones(xs.size(1), xs.size(1), dtype=torch.bool, device=x.device).triu(1)[..., None, None]
        kept = (since_start[:, :, None] - since_start[:, None]).masked_fill(future, -torch.inf).exp()  # [b, t, s, g, h]
        weights = kept * torch.einsum("btgn,bsgn->btsg", c, b)[..., None]
        earlier = torch.einsum("btgn,bghpn->btghp", c, state) * since_start.exp()[..., None]
        outputs.append(torch.einsum("btsgh,bsghp->btghp", weights, xs) + earlier)
        added = torch.einsum("bsghp,bsgn->bghpn", xs * kept[:, -1, ..., None], b)
        state = state * since_start[:, -1, ..., None, None].exp() + added
    return torch.cat(outputs, 1)


def _mix(
    projected: Tensor, filters: Tensor, bias: Tensor, dt_bias: Tensor, rates: Tensor, *, D: Tensor, **sizes: Any
) -> Tensor:
    """The convolution, the scan and the gate, with the arguments of `mamba_split_conv1d_scan_combined`."""
    heads, groups, width = len(rates), sizes["ngroups"], filters.size(1)
    inner = heads * sizes["headdim"]
    gate, mixed, dt = projected.float().split([inner, len(filters), heads], -1)
    mixed = functional.pad(mixed.mT, (width - 1, 0))
    mixed = functional.silu(functional.conv1d(mixed, filters[:, None].float(), bias.float(), groups=len(filters))).mT
    x = mixed[..., :inner].unflatten(-1, (groups, heads // groups, -1))
    into, out_of = mixed[..., inner:].unflatten(-1, (2, groups, -1)).unbind(2)
    dt = functional.softplus(dt + dt_bias).unflatten(-1, (groups, -1))
    y = chunked_scan(x * dt[..., None], dt * rates.view(groups, -1), into, out_of, min(sizes["chunk_size"], 64))
    y = y + x * D.view(groups, -1, 1)
    return (y.flatten(2) * functional.silu(gate)).to(projected.dtype)


class _GroupNorm(torch.nn.Module):
    """RMSNorm over each group's channels, as the CUDA kernels have it."""

    def __init__(self, width: int, *, eps: float, group_size: int, device: Any, dtype: torch.dtype, **_: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width, device=device, dtype=dtype))
        self.eps, self.group_size = eps, group_size

    def forward(self, hidden: Tensor) -> Tensor:
        grouped = hidden.unflatten(-1, (-1, self.group_size))
        return functional.rms_norm(grouped, [self.group_size], eps=self.eps).flatten(-2) * self.weight

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        return make_sharded_tensors_for_checkpoint({"weight": self.weight}, prefix, {"weight": 0}, sharded_offsets)


def install() -> None:
    if not (HAVE_TE and torch.cuda.is_available()):
        mamba_block.TENorm = Norm  # the stack's final norm, which no spec can choose
    if not (mamba_mixer.HAVE_MAMBA_SSM and torch.cuda.is_available()):
        mamba_mixer.HAVE_MAMBA_SSM = True
        mamba_mixer.mamba_split_conv1d_scan_combined, mamba_mixer.ExtendedRMSNorm = _mix, _GroupNorm
