"""Rotary embeddings in two passes. Without Transformer Engine, Megatron's take six, and more on the way back."""

from typing import Any

import torch
from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd as rotate_as_megatron
from torch import Tensor


def rotate(states: Tensor, angles: Tensor, **options: Any) -> Tensor:
    """Takes the place of Megatron's function, and leaves all but Llama's form to it."""
    unusual = options.get("rotary_interleaved") or options.get("multi_latent_attention")
    if unusual or options.get("mscale", 1) != 1 or angles.size(-1) != states.size(-1):
        return rotate_as_megatron(states, angles, **options)
    return _Rotation.apply(states, angles.cos().to(states.dtype), angles.sin().to(states.dtype))


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(gradient, cos, -sin), None, None  # both halves have the same angles


def _turned(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    result = states * cos
    (first, second), (new_first, new_second), sines = (each.chunk(2, -1) for each in (states, result, sin))
    new_first.addcmul_(second, sines[0], value=-1)
    new_second.addcmul_(first, sines[1])
    return result
