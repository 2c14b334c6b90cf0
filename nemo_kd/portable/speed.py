"""Faster kernels for the ranks of this package's own commands, whose whole process is ours."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from nemo_kd.losses.products import cpu_product
from nemo_kd.portable.waits import fewer_waits


@contextmanager
def faster_kernels() -> Iterator[None]:
    from megatron.core.models.common.embeddings import rope_utils

    rotate = partial(_rotate, rope_utils._apply_rotary_pos_emb_bshd)
    with mock.patch.object(rope_utils, "_apply_rotary_pos_emb_bshd", rotate), fastest_products(), fewer_waits():
        yield


@contextmanager
def fastest_products() -> Iterator[None]:
    """Within this, every layer's products on a CPU go through `cpu_product`."""
    if torch.cuda.is_available():
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:  # private; it restores torch's kernel on leaving
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of replacing a kernel
            library.impl("mm", cpu_product, "CPU")
        yield


def _rotate(rotate_as_megatron: Callable[..., Tensor], states: Tensor, angles: Tensor, **options: Any) -> Tensor:
    """Llama's rotary embeddings in two passes. Without Transformer Engine, Megatron's take six, and more backward."""
    unusual = options.get("rotary_interleaved") or options.get("multi_latent_attention")
    if unusual or options.get("mscale", 1) != 1 or angles.size(-1) != states.size(-1):
        return rotate_as_megatron(states, angles, **options)
    # In one tensor, or a compiled step would compute them again for each head.
    return _Rotation.apply(states, *torch.stack([angles.cos(), angles.sin()]).to(states.dtype).unbind())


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
