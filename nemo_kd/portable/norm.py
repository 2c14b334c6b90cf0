"""What stands in for Transformer Engine's norm."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import functional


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
