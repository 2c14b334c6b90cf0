"""The two ways from some rows of tokens to the states that predict their next ones."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.generation.cache import CachedAttention, Pass
from nemo_kd.losses import Head
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.forward import angles_at, output_weight, run_layers, through_stages
from nemo_kd.modeling.spec import Chunk

Rows = Sequence[Sequence[int]]


class Decoder(ABC):
    """Every rank of a model's replica has one, and calls it with the same rows."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks, self.config = chunks, chunks[0].config
        self._shards = self.config.tensor_model_parallel_size if self.config.sequence_parallel else 1

    @abstractmethod
    def states(self, rows: Rows, known: int) -> tuple[Tensor, Head] | None:
        """On the last stage: which of the rows end on this rank, and their last states.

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

    def __init__(self, chunks: Sequence[Chunk], slots: int, capacity: int) -> None:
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

    def states(self, rows: Rows, known: int) -> tuple[Tensor, Head] | None:
        step = Pass([len(row) - 1 for row in rows[:known]], [len(row) for row in rows[known:]])
        ids = [row[-1] for row in rows[:known]] + [token for row in rows[known:] for token in row]
        length = math.ceil(max(len(ids), 1) / self._shards) * self._shards
        tokens, positions = (
            pad(each, (0, length - len(ids)))[None] for each in (step.positions.new_tensor(ids), step.positions)
        )

        def run(chunk: Chunk, received: Tensor | None) -> Tensor:
            chunk.decoder.set_input_tensor(received)
            hidden = chunk.embedding(tokens, positions) if chunk.pre_process else None
            angles = angles_at(chunk, positions, self._capacity)
            return chunk.decoder(hidden, attention_mask=step, rotary_pos_emb=angles)

        hidden = through_stages(self.chunks, tokens, run)
        if hidden is None:
            return None
        return torch.arange(len(rows), device=hidden.device), self._head(hidden, step.last_tokens)


class RecomputingDecoder(Decoder):
    """For Mamba stacks, whose state Megatron keeps only with its CUDA kernels. Each call reads the whole rows."""

    def states(self, rows: Rows, known: int) -> tuple[Tensor, Head] | None:
        parts = 2 * parallel_state.get_context_parallel_world_size() * self._shards
        length = math.ceil(max(map(len, rows)) / parts) * parts
        tokens, places = torch.tensor([[*row, *[0] * (length - len(row))] for row in rows]), torch.arange(length)
        columns: dict[str, Any] = {"tokens": tokens, "labels": tokens, "position_ids": places.expand_as(tokens)}
        columns["loss_mask"] = places == torch.tensor([[len(row) - 1] for row in rows])
        batch = Batch.from_loader(columns, self.config.sequence_parallel)
        hidden = through_stages(self.chunks, batch.tokens, lambda chunk, received: run_layers(chunk, received, batch))
        return None if hidden is None else (batch.counted % len(rows), self._head(hidden, batch.counted))
