"""Transformer Engine's norm, and `mamba_ssm`'s Mamba-2 kernels, in plain torch for where those are absent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.models.gpt.gpt_layer_specs import HAVE_TE
from megatron.core.ssm import mamba_block, mamba_mixer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn import functional

_SCAN_CHUNK = 64


class Norm(torch.nn.Module):
    """RMSNorm or LayerNorm. Unlike Megatron's fallback, it allows sequence parallelism and zero-centred gains."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float | None = None) -> None:
        super().__init__()
        self.eps = eps or config.layernorm_epsilon
        self.zero_centered = config.layernorm_zero_centered_gamma
        ones = torch.ones(hidden_size, dtype=config.params_dtype, device=torch.cuda.current_device())
        self.weight = torch.nn.Parameter(ones * 0 if self.zero_centered else ones)
        self.bias = torch.nn.Parameter(ones * 0) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Each rank then sees a part of the sequence, and Megatron sums the gradients that carry this mark.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        gain = self.weight + 1 if self.zero_centered else self.weight
        if self.bias is None and hidden.is_cpu and hidden.dtype == torch.float32:
            return _RMSNorm.apply(hidden, gain, self.eps)
        if self.bias is None:
            return functional.rms_norm(hidden, gain.shape, gain, self.eps)
        return functional.layer_norm(hidden, gain.shape, gain, self.bias, self.eps)


class _RMSNorm(torch.autograd.Function):
    """torch fuses this only on a GPU. Its version for the CPU keeps a second copy of the input, and is slower."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square() / len(gain) + eps).rsqrt()
        ctx.save_for_backward(hidden, gain, scale)
        return (hidden * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, gain, scale = ctx.saved_tensors
        unit = hidden * scale
        by_gain = gradient * unit
        along = (by_gain @ gain)[..., None] / len(gain)
        return (gradient * gain).addcmul_(unit, along, value=-1).mul_(scale), by_gain.flatten(0, -2).sum(0), None


def chunked_scan(
    x: Tensor, decay: Tensor, into: Tensor, out_of: Tensor, chunk_size: int, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """y = state·out_of and the last state, where each step makes state = exp(decay)·state + x ⊗ into.

    `x` is [batch, length, groups, heads, channels], `decay` lacks the channels, and the others are
    [batch, length, groups, state]. Within a chunk this is a masked attention; only the chunks follow one another.
    """
    state, outputs = x.new_zeros(x.size(0), *x.shape[2:], into.size(-1)) if state is None else state, []
    for xs, decays, b, c in zip(*(part.split(chunk_size, 1) for part in (x, decay, into, out_of)), strict=True):
        since_start = decays.cumsum(1)
        future = torch.ones(xs.size(1), xs.size(1), dtype=torch.bool, device=x.device).triu(1)[..., None, None]
        kept = (since_start[:, :, None] - since_start[:, None]).masked_fill(future, -torch.inf).exp()  # [b, t, s, g, h]
        weights = kept * torch.einsum("btgn,bsgn->btsg", c, b)[..., None]
        earlier = torch.einsum("btgn,bghpn->btghp", c, state) * since_start.exp()[..., None]
        outputs.append(torch.einsum("btsgh,bsghp->btghp", weights, xs) + earlier)
        added = torch.einsum("bsghp,bsgn->bghpn", xs * kept[:, -1, ..., None], b)
        state = state * since_start[:, -1, ..., None, None].exp() + added
    return torch.cat(outputs, 1), state


class MambaState(NamedTuple):
    inputs: Tensor  # the convolution's latest: [batch, channels, width - 1]
    scan: Tensor  # [batch, groups, heads, channels, state]


def mix(
    projected: Tensor, weights: Sequence[Tensor], groups: int, head_width: int, earlier: MambaState | None = None
) -> tuple[Tensor, MambaState]:
    """Mamba's convolution, scan and gate, on [batch, length, channels]."""
    filters, bias, dt_bias, rates, skips = weights
    heads, kept = len(rates), filters.size(1) - 1
    gate, inputs, dt = projected.float().split([inner := heads * head_width, len(filters), heads], -1)
    inputs = functional.pad(inputs.mT, (kept, 0)) if earlier is None else torch.cat([earlier.inputs, inputs.mT], -1)
    mixed = functional.silu(functional.conv1d(inputs, filters[:, None].float(), bias.float(), groups=len(filters))).mT
    x = mixed[..., :inner].unflatten(-1, (groups, heads // groups, -1))
    into, out_of = mixed[..., inner:].unflatten(-1, (2, groups, -1)).unbind(2)
    dt = functional.softplus(dt + dt_bias).unflatten(-1, (groups, -1))
    scanned = (x * dt[..., None], dt * rates.view(groups, -1), into, out_of)
    y, scan = chunked_scan(*scanned, _SCAN_CHUNK, None if earlier is None else earlier.scan)
    y = (y + x * skips.view(groups, -1, 1)).flatten(2) * functional.silu(gate)
    return y.to(projected.dtype), MambaState(inputs[..., -kept:], scan)


def _as_mamba_ssm(projected: Tensor, *weights: Tensor, D: Tensor, ngroups: int, headdim: int, **_: Any) -> Tensor:
    return mix(projected, (*weights, D), ngroups, headdim)[0]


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
        mamba_mixer.mamba_split_conv1d_scan_combined, mamba_mixer.ExtendedRMSNorm = _as_mamba_ssm, _GroupNorm
