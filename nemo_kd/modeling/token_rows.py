"""A few rows of a frozen embedding and output layer that train, as `peft`'s trainable tokens do.

The rows are a small parameter of their own, whole on every rank, so the large weight needs no gradient and no optimizer
state. They are copied into that weight before it is multiplied or saved. A checkpoint holds them beside it as
`lora.rows`, with their tokens as `lora.ids` and their values before training as `lora.base`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.utils import make_sharded_tensor_for_checkpoint
from torch import Tensor, nn

from nemo_kd.architecture.tensors import EMBEDDING, OUTPUT
from nemo_kd.losses.head import TrainedRows
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.modeling.spec import ModelChunk


class TokenRows(nn.Module):
    ids: Tensor
    base: Tensor

    def __init__(self, weight: Tensor, tokens: Sequence[int], name: str, place: str, is_copy: bool = False) -> None:
        """`weight` is this rank's share of the tensor `name`, and `place` is this module's path in its chunk."""
        super().__init__()
        self._weight = (weight,)  # in a tuple, so that it is no parameter of ours
        self._key, self._place, self._is_copy = name.removesuffix("weight") + "lora.", place, is_copy
        self.register_buffer("ids", torch.tensor(sorted(tokens), device=weight.device))
        group = parallel_state.get_tensor_model_parallel_group()
        shard = Shard(len(weight), len(weight) * group.size(), group)
        columns, here = shard.locate(self.ids)
        self._held = here[:, 0].nonzero()[:, 0]  # which of the rows lie in this rank's share
        self._columns = columns[self._held, 0]
        self.register_buffer("base", shard.reduce(weight.data[columns[:, 0]].where(here, 0)))
        self.rows = nn.Parameter(self.base.clone())
        # With these marks on a tied weight's two stages, Megatron shards both alike and counts one in the norm.
        vars(self.rows).update(shared_embedding=getattr(weight, "shared_embedding", False), shared=is_copy)

    def forward(self) -> Tensor:
        """The rows, which it also copies into the weight. An overlapped parameter gather waits in its pre-hook."""
        (weight,) = self._weight
        self._merge()
        if hasattr(self.rows, "main_grad"):
            # Megatron adds up the gradients of a tied weight's two stages, and looks for them here.
            weight.main_grad = self.rows.main_grad  # type: ignore[attr-defined]
        return self.rows

    def for_head(self) -> TrainedRows:
        """Those in this rank's share of the vocabulary. The backward pass adds up the ranks' gradients."""
        return TrainedRows(self._columns, tensor_parallel.copy_to_tensor_model_parallel_region(self.rows)[self._held])

    def sharded_state_dict(self, prefix: str = "", **_: Any) -> dict[str, Any]:
        self._merge()
        key = prefix.removesuffix(f"{self._place}.") + self._key
        replica = (
            int(self._is_copy),
            parallel_state.get_tensor_model_parallel_rank(),
            parallel_state.get_data_parallel_rank(with_context_parallel=True),
        )
        return {
            prefix + name: make_sharded_tensor_for_checkpoint(tensor, key + name, replica_id=replica)
            for name, tensor in self.state_dict(keep_vars=True).items()
        }

    def _merge(self) -> None:
        self._weight[0].data[self._columns] = self.rows.data[self._held]


def add_token_rows(chunk: ModelChunk, tokens: Sequence[int]) -> None:
    is_tied = chunk.share_embeddings_and_output_weights
    if chunk.pre_process:
        embedding, words = chunk.embedding, chunk.embedding.word_embeddings
        embedding.token_rows = TokenRows(words.weight, tokens, EMBEDDING, "embedding.token_rows")
        # Every rank then sees all the tokens, and so gets the rows' whole gradient.
        embedding.reduce_scatter_embeddings = words.reduce_scatter_embeddings = False
        words.register_forward_hook(partial(_looked_up, embedding.token_rows))
    if chunk.post_process and not (is_tied and chunk.pre_process):
        name = EMBEDDING if is_tied else OUTPUT
        chunk.token_rows = TokenRows(chunk.output_layer.weight, tokens, name, "token_rows", is_copy=is_tied)
        # Whatever multiplies the output layer, in training or in generating, has just run the decoder.
        chunk.decoder.register_forward_hook(partial(_refresh, chunk.token_rows))


def output_rows(chunk: ModelChunk) -> TrainedRows | None:
    """Those of the last chunk's output layer, if only some of its rows train."""
    owner = chunk.embedding if chunk.share_embeddings_and_output_weights and chunk.pre_process else chunk
    return owner.token_rows.for_head() if hasattr(owner, "token_rows") else None


def _looked_up(trained: TokenRows, module: nn.Module, inputs: tuple[Tensor], frozen: Tensor) -> Tensor:
    tokens = inputs[0].contiguous()
    nearest = torch.searchsorted(trained.ids, tokens).clamp(max=len(trained.ids) - 1)
    return F.embedding(nearest, trained()).where((trained.ids[nearest] == tokens)[..., None], frozen)


def _refresh(trained: TokenRows, *_: object) -> None:
    trained()
