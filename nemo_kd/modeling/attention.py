"""Causal attention on torch's fused kernel, with sliding windows, packed examples and context parallelism."""

import contextlib
import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from nemo_kd.errors import UserError


def context_parts(rank: int, size: int) -> tuple[int, int]:
    """Which of a sequence's `2 * size` parts a rank holds: an early and a late one, so that the work is even."""
    return rank, 2 * size - 1 - rank


def context_slice(tensor: Tensor, rank: int, size: int) -> Tensor:
    """A context-parallel rank's share of the last dimension."""
    if size == 1:
        return tensor
    parts = tensor.chunk(2 * size, dim=-1)
    return torch.cat([parts[index] for index in context_parts(rank, size)], dim=-1)


class Attention(torch.nn.Module):
    """Takes the place of Megatron's `DotProductAttention`, which builds every score and refuses context parallelism.

    `attention_mask` is one of: `None`, for causal attention; integers [batch, queries], the index in the whole
    sequence at which each query's example starts; or Megatron's booleans [batch, 1, queries, keys], true if hidden.
    """

    def __init__(
        self, config: TransformerConfig, layer_number: int, softmax_scale: float | None, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        if config.softmax_type != "vanilla":
            raise UserError(f"softmax_type={config.softmax_type} needs Transformer Engine, and unpacked data.")
        self.config = config
        self.scale = softmax_scale
        self.context_group = pg_collection.cp
        windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.reach = config.window_size[0] if windowed else None  # earlier keys that a query sees

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **_: Any) -> Tensor:
        """[sequence, batch, heads, channels] in, [sequence, batch, heads * channels] out."""
        rank, size = self.context_group.rank(), self.context_group.size()
        if size > 1:
            key, value = self._whole_sequence(torch.cat([key, value], dim=2)).chunk(2, dim=2)
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        length = key.size(2)
        reach = self.reach if self.reach is not None and self.reach < length - 1 else None

        if attention_mask is not None and attention_mask.dtype == torch.bool:
            output = self._attend(query, key, value, attn_mask=~attention_mask)
        elif attention_mask is not None or reach is not None:
            bias = _bias(attention_mask, reach, length, rank, size, query.dtype, query.device)
            output = self._attend(query, key, value, attn_mask=bias)
        elif size == 1:
            output = self._attend(query, key, value, is_causal=True)
        else:
            halves = []
            for queries, part in zip(query.chunk(2, dim=2), context_parts(rank, size), strict=True):
                end = (part + 1) * queries.size(2)
                causal = causal_lower_right(queries.size(2), end)
                halves.append(self._attend(queries, key[:, :, :end], value[:, :, :end], attn_mask=causal))
            output = torch.cat(halves, dim=2)
        return output.permute(2, 0, 1, 3).flatten(2).contiguous()

    def _whole_sequence(self, tensor: Tensor) -> Tensor:
        """Every rank's parts, in order. The gradient is summed back onto the rank that owns each."""
        size = self.context_group.size()
        parts = tensor_parallel.gather_from_sequence_parallel_region(tensor, group=self.context_group).chunk(2 * size)
        return torch.cat(parts[::2] + parts[::-2])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **mask: Any) -> Tensor:
        if query.is_cuda:  # its masked and fp32 kernels know no query groups, and the fallback builds every score
            key, value = (tensor.repeat_interleave(query.size(1) // key.size(1), dim=1) for tensor in (key, value))
        dropout = self.config.attention_dropout if self.training else 0.0
        # Each rank's heads need their own dropout. Under sequence parallelism, the block has forked already.
        fork = dropout and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else contextlib.nullcontext():
            return scaled_dot_product_attention(
                query, key, value, dropout_p=dropout, scale=self.scale, enable_gqa=not query.is_cuda, **mask
            )


@functools.lru_cache(maxsize=2)  # tensors hash by identity, so the layers of one pass share one bias
def _bias(
    starts: Tensor | None, reach: int | None, length: int, rank: int, size: int, dtype: torch.dtype, device: Any
) -> Tensor:
    keys = torch.arange(length, device=device)
    queries = context_slice(keys, rank, size)[None, None, :, None]
    hidden = keys > queries
    if reach is not None:
        hidden = hidden | (keys < queries - reach)
    if starts is not None:
        hidden = hidden | (keys < starts[:, None, :, None])
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
