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
from nemo.collections import llm
from torch import Tensor, nn

from nemo_kd.architecture.tensors import split_axis
from nemo_kd.checkpoints.scratch import first_matrix
from nemo_kd.config.models import ATTENTION_TARGETS, LoraConfig
from nemo_kd.config.validation import validate
from nemo_kd.errors import UserError, refuse
from nemo_kd.modeling.spec import ModelChunk
from nemo_kd.modeling.token_rows import add_token_rows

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
                add_token_rows(chunk, self.tokens)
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
        linear.register_load_state_dict_pre_hook(_unmerged)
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
            merged = weight.float().addmm(self.b.float(), self.a.float(), alpha=self.scale)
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


def _unmerged(linear: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    linear.lora.forget_merged()
    if f"{prefix}lora.base" in state:
        state[f"{prefix}weight"] = state.pop(f"{prefix}lora.base")
