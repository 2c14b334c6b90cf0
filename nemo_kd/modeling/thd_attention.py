"""Attention within packed examples in one call of Transformer Engine's kernel, through its `thd` layout.

`thd` is [tokens, heads, channels], with the examples end to end and their cumulative lengths beside them.
"""

import contextlib
import copy
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from nemo_kd.errors import SlowPathWarning, first_line
from nemo_kd.modeling.attention import Attention, end_to_end, side_by_side
from nemo_kd.portable.transfers import to_device

MakeKernel = Callable[..., nn.Module]

_TRIAL_LENGTHS = (1, 70, 25, 96)  # two sequences of 96 tokens
_TRIAL_REACH = 8  # a model's own window would cut none of those examples
_TOLERANCE = 0.02  # rounding to bf16 gives a relative error of about 0.003
_verdicts: dict[tuple[object, ...], bool] = {}


def _engine_kernel(**options: Any) -> nn.Module:
    from megatron.core.extensions.transformer_engine import TEDotProductAttention

    return TEDotProductAttention(**options)


class ThdAttention(Attention):
    """`Attention` on the engine's kernel, if that gives the same results in a trial. Not for context parallelism."""

    def __init__(self, config: TransformerConfig, make_kernel: MakeKernel = _engine_kernel, **options: Any) -> None:
        super().__init__(config, **options)
        sizes = (config.num_attention_heads, config.num_query_groups, config.kv_channels)
        kind = (make_kernel, config.params_dtype, *sizes, self.rule.scale, self.rule.reach is None)
        if kind not in _verdicts:
            fault = _fault_in_trial(make_kernel, config, options)
            _verdicts[kind] = fault is None
            if fault:
                text = f"Packed examples use torch's attention, which is slower, as Transformer Engine's {fault}"
                warnings.warn(text, SlowPathWarning, stacklevel=1)
        # In a tuple it is no submodule, so its `_extra_state` stays out of the state dict and of checkpoints.
        self._kernel = (make_kernel(config=config, **options),) if _verdicts[kind] else ()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **_: Any) -> Tensor:
        if not self._kernel or (attention_mask is not None and attention_mask.dtype == torch.bool):
            return super().forward(query, key, value, attention_mask)
        (kernel,) = self._kernel
        if kernel.training != self.training:
            kernel.train(self.training)
        lengths = [len(query)] * query.size(1) if attention_mask is None else attention_mask.tolist()
        return _attend(kernel, query, key, value, tuple(lengths))


def _attend(kernel: nn.Module, query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...]) -> Tensor:
    inputs = (end_to_end(tensor).contiguous() for tensor in (query, key, value))
    output = kernel(*inputs, None, AttnMaskType.causal, packed_seq_params=_layout(lengths, query.device))
    return side_by_side(output, query.size(1)).contiguous()


@functools.lru_cache(maxsize=64)  # one copy to the device serves all layers, and a pipeline's recomputation later
@torch.inference_mode(False)  # what a validation leaves here may be kept for a backward pass
def _layout(lengths: tuple[int, ...], device: torch.device) -> PackedSeqParams:
    bounds = to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)
    longest = math.ceil(max(lengths) / 64) * 64  # as the engine would work it out, but without waiting for the device
    return PackedSeqParams(
        "thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=longest, max_seqlen_kv=longest
    )


def _fault_in_trial(make_kernel: MakeKernel, config: TransformerConfig, options: dict[str, Any]) -> str | None:
    """How the kernel's output or gradients depart from those of plain attention in fp32, if they do."""
    config = copy.copy(config)
    config.attention_dropout = 0.0  # rather than `eval()`, in which cuDNN keeps nothing for the backward pass
    config.window_size = config.window_size and (_TRIAL_REACH, 0)
    device, generator = torch.device(torch.cuda.current_device()), torch.Generator().manual_seed(0)

    def draw(heads: int) -> Tensor:
        shape = (sum(_TRIAL_LENGTHS) // 2, 2, heads // config.tensor_model_parallel_size, config.kv_channels)
        return torch.randn(shape, generator=generator).to(device, config.params_dtype)

    def results(attend: Callable[..., Tensor], lengths: object, dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = attend(*leaves, lengths)
        return [output.detach(), *torch.autograd.grad(output, leaves, gradient.to(dtype))]

    with torch.inference_mode(False), torch.enable_grad(), _generators_kept(device):
        inputs = [draw(config.num_attention_heads), draw(config.num_query_groups), draw(config.num_query_groups)]
        gradient = draw(config.num_attention_heads).flatten(2)
        plain = results(Attention(config, **options), torch.tensor(_TRIAL_LENGTHS), torch.float32)
        try:
            attend = functools.partial(_attend, make_kernel(config=config, **options))
            pairs = zip(results(attend, _TRIAL_LENGTHS, config.params_dtype), plain, strict=True)
            error = torch.stack([(fast - exact).norm() / exact.norm() for fast, exact in pairs]).max().item()
        except Exception as failure:  # the engine raises many kinds, a plain ValueError if it has no kernel
            return f"failed on a small input: {first_line(failure)}"
    return None if error <= _TOLERANCE else f"differed from it by {error:.0%} on a small input."


@contextlib.contextmanager
def _generators_kept(device: torch.device) -> Iterator[None]:
    """The engine draws a seed even without dropout, from torch's generator or from Megatron's fork of it."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    states = tracker.get_states()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            tracker.set_states(states)
