"""Low-rank adapters on a frozen student. Ranks exchange only the activations between an adapter's two matrices.

A checkpoint holds each adapted weight merged, so that it opens anywhere as the plain student. The frozen weight and the
two matrices lie beside it, as `lora.base`, `lora.a` and `lora.b`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import make_sharded_tensor_for_checkpoint
from nemo.collections import llm
from torch import Tensor, nn

from nemo_kd.architecture.tensors import EMBEDDING, OUTPUT, split_axis
from nemo_kd.checkpoints.scratch import first_matrix
from nemo_kd.config.keys import validate
from nemo_kd.config.models import ATTENTION_TARGETS, LoraConfig
from nemo_kd.errors import UserError, refuse
from nemo_kd.losses.head import TrainedRows
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.modeling.spec import ModelChunk

_FROM_NEMO = {"dim": "rank", "alpha": "alpha", "target_modules": "targets"}


@dataclass(frozen=True)
class AddAdapters:
    """A `Transform`."""

    lora: LoraConfig
    seed: int
    tokens: Sequence[int] = ()  # whose embedding and output rows train too
    quantizes = False
    reads_normed_inputs = True

    def __call__(self, chunks: list[ModelChunk]) -> None:
        for chunk in chunks:
            targets = self.lora.targets_in(has_experts=bool(chunk.config.num_moe_experts))
            chunk.requires_grad_(False)
            if self.tokens:
                _add_token_rows(chunk, self.tokens)
            elif chunk.pre_process:
                # Recomputing passes over a layer whose input needs no gradient, and with it over its adapters.
                chunk.embedding.register_forward_hook(_needing_a_gradient)
            for layer in chunk.decoder.layers:
                for target in targets:
                    owner = layer.self_attention if target in ATTENTION_TARGETS else layer.mlp
                    linear = getattr(owner, target, None)
                    if (
                        not hasattr(linear, "weight")
                        or hasattr(linear, "layer_norm_weight")
                        or hasattr(linear, "weight_quantizer")
                    ):
                        raise UserError(f"LoRA can't adapt this model's {target}: it is no plain linear layer.")
                    self._adapt(linear, target, layer.layer_number - 1, chunk.config)

    def _adapt(self, linear: Any, target: str, layer: int, config: Any) -> None:
        axis = split_axis(f"{target}.weight") or 0
        group = parallel_state.get_tensor_model_parallel_group()
        inputs = linear.weight.size(1) * (group.size() if axis else 1)
        first = first_matrix(self.lora.rank or 0, inputs, self.seed, layer, target)
        first = first.chunk(group.size(), 1)[group.rank()] if axis else first
        linear.lora = Adapter(first.to(linear.weight), len(linear.weight), self.lora.scale, axis, config)
        linear.register_forward_hook(_with_adapter, prepend=True)  # ahead of Gemma's norm
        linear.register_load_state_dict_pre_hook(unmerged)
        is_gated = target == "linear_fc1" and config.gated_linear_unit
        linear.sharded_state_dict = partial(_sharded, linear, linear.sharded_state_dict, is_gated)


class Adapter(nn.Module):
    """`scale * x @ a.T @ b.T`. Of `a` and `b`, the one on the weight's split side is split too."""

    def __init__(self, a: Tensor, outputs: int, scale: float, axis: int, config: Any) -> None:
        super().__init__()
        self.a, self.b = nn.Parameter(a.contiguous()), nn.Parameter(a.new_zeros(outputs, len(a)))
        self.scale, self.axis, self._config = scale, axis, config
        self._merged: tuple[Tensor, Tensor, Tensor] | None = None  # with the `a` and `b` that it is from
        split, whole = (self.a, self.b) if axis else (self.b, self.a)
        tensor_parallel.set_tensor_model_parallel_attributes(split, True, axis, 1)
        # It then sees only this rank's tokens, and Megatron adds up the ranks' gradients.
        whole.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    @torch.no_grad()
    def merged_into(self, weight: Tensor) -> Tensor:
        """On the host, as the device was not planned for a second copy of the model. A save asks several times."""
        if not (self._merged and self._merged[1].equal(self.a) and self._merged[2].equal(self.b)):
            merged = weight.to(torch.float32, copy=True).addmm_(self.b.float(), self.a.float(), alpha=self.scale)
            self._merged = (merged.to("cpu", weight.dtype), self.a.clone(), self.b.clone())
        return self._merged[0]

    def forget_merged(self) -> None:
        self._merged = None

    def forward(self, x: Tensor) -> Tensor:
        self.forget_merged()
        if self._config.sequence_parallel:
            exchanges = (
                tensor_parallel.gather_from_sequence_parallel_region,
                tensor_parallel.reduce_scatter_to_sequence_parallel_region,
            )
        else:
            exchanges = (
                tensor_parallel.copy_to_tensor_model_parallel_region,
                tensor_parallel.reduce_from_tensor_model_parallel_region,
            )
        return F.linear(exchanges[self.axis](F.linear(x, self.a) * self.scale), self.b)


def lora_of(transform: object) -> LoraConfig:
    """The settings of NeMo's `LoRA`. Its own adapters need Transformer Engine, and merge correctly only on one rank."""
    if type(transform) is not llm.peft.LoRA:
        raise UserError(f"model_transform is a {type(transform).__name__}, and only llm.peft.LoRA is supported.")
    usual: Any = llm.peft.LoRA()
    given = [each.name for each in fields(usual) if getattr(transform, each.name) != getattr(usual, each.name)]
    refuse(
        f"LoRA's {name} is not supported. Set only {', '.join(_FROM_NEMO)}." for name in given if name not in _FROM_NEMO
    )
    values = {ours: getattr(transform, name) for name, ours in _FROM_NEMO.items() if name in (*given, "dim", "alpha")}
    lora, problems = validate(LoraConfig, values)
    refuse(f"LoRA's {problem.text}" for problem in problems)
    return lora


def _needing_a_gradient(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.detach().requires_grad_() if torch.is_grad_enabled() else output


def _with_adapter(linear: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    return output[0] + linear.lora(inputs[0]), output[1]


def _sharded(
    linear: Any,
    usual: Callable[..., Any],
    is_gated: bool,
    prefix: str = "",
    sharded_offsets: Any = (),
    metadata: Any = None,
) -> dict[str, Any]:
    adapter = linear.lora
    merged = adapter.merged_into(linear.weight)
    tensors = {"weight": merged, "lora.base": linear.weight, "lora.a": adapter.a, "lora.b": adapter.b}
    axes = dict.fromkeys(("weight", "lora.base", "lora.a" if adapter.axis else "lora.b"), adapter.axis)
    shards = make_sharded_tensors_for_checkpoint(tensors, prefix, axes, sharded_offsets)
    singletons = (metadata or {}).get("singleton_local_shards", False)
    for name in ("lora.base", "lora.b") if is_gated else ():  # the MLP does the same to the weight
        shards[prefix + name] = apply_swiglu_sharded_factory(shards[prefix + name], sharded_offsets, singletons)
    return usual(prefix, sharded_offsets, metadata) | shards


def unmerged(linear: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    linear.lora.forget_merged()
    if f"{prefix}lora.base" in state:
        state[f"{prefix}weight"] = state.pop(f"{prefix}lora.base")


class TokenRows(nn.Module):
    """A few rows of a frozen embedding and output layer that train, as `peft`'s trainable tokens do.

    They are a small parameter of their own, whole on every rank, so the large weight needs no gradient and no optimizer
    state. They are copied into that weight before it is multiplied or saved. A checkpoint holds them beside it as
    `lora.rows`, with their tokens as `lora.ids` and their values before training as `lora.base`.
    """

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


def _add_token_rows(chunk: ModelChunk, tokens: Sequence[int]) -> None:
    is_tied = chunk.share_embeddings_and_output_weights
    if chunk.pre_process:
        embedding, words = chunk.embedding, chunk.embedding.word_embeddings
        embedding.token_rows = TokenRows(words.weight, tokens, EMBEDDING, "embedding.token_rows")
        # Every rank then sees all the tokens, and so gets the rows' whole gradient.
        embedding.reduce_scatter_embeddings = words.reduce_scatter_embeddings = False
        words.register_forward_hook(lambda _, inputs, frozen: looked_up(embedding.token_rows, inputs[0], frozen))
    if chunk.post_process and not (is_tied and chunk.pre_process):
        name = EMBEDDING if is_tied else OUTPUT
        chunk.token_rows = TokenRows(chunk.output_layer.weight, tokens, name, "token_rows", is_copy=is_tied)
        chunk.decoder.register_forward_hook(lambda *_: refresh_output_rows(chunk))


def refresh_output_rows(chunk: ModelChunk) -> None:
    """Before its output layer is multiplied. A call of its decoder does this."""
    if hasattr(chunk, "token_rows"):
        chunk.token_rows()


def output_rows(chunk: ModelChunk) -> TrainedRows | None:
    """Those of the last chunk's output layer, if only some of its rows train."""
    owner = chunk.embedding if chunk.share_embeddings_and_output_weights and chunk.pre_process else chunk
    return owner.token_rows.for_head() if hasattr(owner, "token_rows") else None


def looked_up(trained: TokenRows, tokens: Tensor, frozen: Tensor, scale: Tensor | float = 1) -> Tensor:
    """What the `frozen` embedding gave, with the trained rows in their places."""
    nearest = torch.searchsorted(trained.ids, tokens.contiguous()).clamp(max=len(trained.ids) - 1)
    return (F.embedding(nearest, trained()) * scale).where((trained.ids[nearest] == tokens)[..., None], frozen)
