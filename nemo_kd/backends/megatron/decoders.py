"""From rows of tokens to the states that predict their next ones, with a key-value cache or without."""

import contextlib
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from nemo_kd.losses import Head
from nemo_kd.modeling.attention import FOR_ANY_LENGTH, Attention, capped_attention
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.forward import angles_at, output_weight, run_layers, through_stages
from nemo_kd.modeling.spec import ModelChunk
from nemo_kd.portable.transfers import indices_to_device

TokenLists = Sequence[Sequence[int]]


class Pass:
    """The tokens of one pass through the model. They lie end to end, as one sequence.

    First comes the newest token of each row that the cache knows, then each new row's whole prompt, then padding.
    The n-th row has the n-th slot of the cache.
    """

    def __init__(self, rows: TokenLists, known: int) -> None:
        newest = [len(row) - 1 for row in rows[:known]]
        self.known, self.prompts = known, [len(row) for row in rows[known:]]
        self.span, counts = range(min(newest, default=0), max(newest, default=0) + 1), [1] * known + self.prompts
        columns = (
            [row[-1] for row in rows[:known]] + [token for row in rows[known:] for token in row],
            [*newest, *itertools.chain.from_iterable(map(range, self.prompts))],
            [slot for slot, count in enumerate(counts) for _ in range(count)],
            [end - 1 for end in itertools.accumulate(counts)],
        )
        self.tokens, self.positions, self.slots, self.last_tokens = indices_to_device(*map(torch.tensor, columns))
        self.window = functools.cache(self._window)  # the layers share it

    def _window(self, reach: int | None, dtype: torch.dtype) -> tuple[slice, Tensor]:
        """The positions that any known row sees, and what to add to each row's scores there."""
        seen = slice(0 if reach is None else max(self.span.start - reach, 0), self.span.stop)
        back = self.positions[: self.known, None] - torch.arange(seen.start, seen.stop, device=self.positions.device)
        hidden = back < 0 if reach is None else (back < 0) | (back > reach)
        return seen, torch.zeros_like(back, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, None, None]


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


class Decoder(ABC):
    """Every rank of a model's replica has one, and calls it with the same rows."""

    def __init__(self, chunks: Sequence[ModelChunk]) -> None:
        self.chunks, self.config = chunks, chunks[0].config
        self._shards = self.config.tensor_model_parallel_size if self.config.sequence_parallel else 1

    @abstractmethod
    def states(self, rows: TokenLists, known: int) -> tuple[Tensor, Head] | None:
        """On the last stage: which of the rows end on this rank, as a tensor on the host, and their last states.

        The first `known` rows have each gained one token since the last call. The others are new.
        """

    def move(self, source: int, target: int, length: int) -> None:  # noqa: B027
        """A row of `length` tokens takes the place of one that has ended."""

    def _head(self, hidden: Tensor, rows: Tensor) -> Head:
        last = self.chunks[-1]
        # `forward` passes by ModelOpt's hook, which would keep the result for the next loss.
        return last.output_layer.forward(hidden, weight=output_weight(last), rows=rows)


class CachingDecoder(Decoder):
    """Each token passes through the model once. Context-parallel ranks need not have the same rows."""

    def __init__(self, chunks: Sequence[ModelChunk], slots: int, capacity: int) -> None:
        super().__init__(chunks)
        layers = [layer.self_attention for chunk in chunks for layer in chunk.decoder.layers]
        self._attentions = {layer: CachedAttention(layer, slots, capacity) for layer in layers}
        self._capacity = capacity

    @contextlib.contextmanager
    def installed(self) -> Iterator["CachingDecoder"]:
        with contextlib.ExitStack() as stack:
            for layer, attention in self._attentions.items():
                stack.callback(setattr, layer, "core_attention", layer.core_attention)
                stack.callback(setattr, layer.config, "apply_rope_fusion", layer.config.apply_rope_fusion)
                layer.core_attention = attention
                layer.config.apply_rope_fusion = False  # that kernel can't give each token its own position
            yield self

    def move(self, source: int, target: int, length: int) -> None:
        for attention in self._attentions.values():
            attention.move(source, target, length)

    def states(self, rows: TokenLists, known: int) -> tuple[Tensor, Head] | None:
        step = Pass(rows, known)
        length = math.ceil(max(len(step.tokens), 1) / self._shards) * self._shards
        tokens, positions = (pad(each, (0, length - len(each)))[None] for each in (step.tokens, step.positions))

        def run(chunk: ModelChunk, received: Tensor | None) -> Tensor:
            chunk.decoder.set_input_tensor(received)
            hidden = chunk.embedding(tokens, positions) if chunk.pre_process else None
            angles = angles_at(chunk, positions, self._capacity)
            return chunk.decoder(hidden, attention_mask=step, rotary_pos_emb=angles)

        hidden = through_stages(self.chunks, tokens, run)
        return None if hidden is None else (torch.arange(len(rows)), self._head(hidden, step.last_tokens))


class RecomputingDecoder(Decoder):
    """For Mamba stacks, whose state Megatron keeps only with its CUDA kernels. Each call reads the whole rows."""

    def states(self, rows: TokenLists, known: int) -> tuple[Tensor, Head] | None:
        parts = 2 * parallel_state.get_context_parallel_world_size() * self._shards
        length = math.ceil(max(map(len, rows)) / parts) * parts
        tokens, places = torch.tensor([[*row, *[0] * (length - len(row))] for row in rows]), torch.arange(length)
        columns: dict[str, Any] = {"tokens": tokens, "labels": tokens, "position_ids": places.expand_as(tokens)}
        columns["loss_mask"] = places == torch.tensor([[len(row) - 1] for row in rows])
        batch = Batch.from_loader(columns, self.config.sequence_parallel)
        hidden = through_stages(self.chunks, batch.tokens, lambda chunk, received: run_layers(chunk, received, batch))
        return None if hidden is None else (batch.loss_mask.nonzero()[:, 1], self._head(hidden, batch.counted))
