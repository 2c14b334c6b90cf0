"""Attention that keeps the keys and values of earlier passes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from nemo_kd.modeling.attention import FOR_ANY_LENGTH, Attention
from nemo_kd.modeling.capped_attention import capped_attention


class Pass:
    """The tokens of one pass through the model. They lie end to end, as one sequence.

    First comes the newest token of each row that the cache knows, then each new row's whole prompt, then padding.
    The n-th row has the n-th slot of the cache.
    """

    def __init__(self, newest: Sequence[int], prompts: Sequence[int]) -> None:
        """`newest` has the position of each known row's token, and `prompts` the length of each new row's."""
        self.known, self.prompts = len(newest), list(prompts)
        self.span = range(min(newest, default=0), max(newest, default=0) + 1)
        self.positions = _on_device([*newest, *itertools.chain.from_iterable(map(range, prompts))])
        self.slots = _on_device([slot for slot, count in enumerate(self._counts) for _ in range(count)])
        self.last_tokens = _on_device([end - 1 for end in itertools.accumulate(self._counts)])
        self.window = functools.cache(self._window)  # the layers share it

    @property
    def _counts(self) -> list[int]:
        return [1] * self.known + self.prompts

    def _window(self, reach: int | None, dtype: torch.dtype) -> tuple[slice, Tensor]:
        """The positions that any known row sees, and what to add to each row's scores there."""
        seen = slice(0 if reach is None else max(self.span.start - reach, 0), self.span.stop)
        back = self.positions[: self.known, None] - torch.arange(seen.start, seen.stop, device=self.positions.device)
        hidden = back < 0 if reach is None else (back < 0) | (back > reach)
        return seen, torch.zeros_like(back, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, None, None]


def _on_device(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long).cuda(non_blocking=True)


class CachedAttention(Attention):
    """Stands in for a layer's own core attention, whether that is torch's or Transformer Engine's."""

    def __init__(self, layer: Any, slots: int, capacity: int) -> None:
        """`layer` is Megatron's `SelfAttention`. Each of the `slots` holds a row of up to `capacity` tokens."""
        config = layer.config
        super().__init__(config, layer.layer_number, config.softmax_scale, layer.pg_collection)
        shape = (2, slots, layer.num_query_groups_per_partition, capacity, config.kv_channels)
        self.cache = torch.zeros(shape, dtype=config.params_dtype, device=torch.cuda.current_device())
        self.eval()

    def move(self, source: int, target: int, length: int) -> None:
        self.cache[:, target, :, :length] = self.cache[:, source, :, :length]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **_: Any) -> Tensor:
        step: Pass = attention_mask  # Megatron's layers hand that argument on without reading it
        known, real, outputs = step.known, len(step.positions), []
        for cache, new in zip(self.cache, (key, value), strict=True):
            cache[step.slots, :, step.positions] = new[:real, 0]
        with sdpa_kernel(FOR_ANY_LENGTH):
            if known:
                outputs.append(self._over_the_cache(query[:known], step))
            if step.prompts:
                queries, keys, values = (tensor[known:real] for tensor in (query, key, value))
                outputs.append(self._within_examples(queries, keys, values, step.prompts, [range(real - known)]))
        output = torch.cat(outputs) if outputs else query[:0]
        return pad(output.flatten(2), (0, 0, 0, 0, 0, len(query) - real))

    def _over_the_cache(self, query: Tensor, step: Pass) -> Tensor:
        """The heads of a query group pass for several queries of one head, so that no key is copied for them."""
        seen, bias = step.window(self.reach, query.dtype)
        keys, values = self.cache[:, : step.known, :, seen]
        grouped = query.reshape(step.known, keys.size(1), -1, keys.size(3))
        if self.cap:
            return capped_attention(grouped, keys, values, bias, self.cap, self.scale).reshape(query.shape)
        return scaled_dot_product_attention(grouped, keys, values, bias, scale=self.scale).reshape(query.shape)
