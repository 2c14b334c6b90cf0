"""Megatron's layers with a cache. Only their core attention and Mamba's mixer are replaced while they generate."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.ssm.mamba_layer import MambaLayer
from torch import Tensor, nn

from nemo_kd.backends.decoding.cache import KeyValues, LayerCache, Pass
from nemo_kd.backends.decoding.decoder import Decoder, LayerCaller
from nemo_kd.backends.decoding.engine import Engine
from nemo_kd.backends.sampling import Answer, Request, Sampling, answer_together
from nemo_kd.losses import Head
from nemo_kd.modeling.attention import AttentionRule
from nemo_kd.modeling.forward import output_weight
from nemo_kd.modeling.lora import refresh_output_rows
from nemo_kd.modeling.spec import ModelChunk
from nemo_kd.portable.layers import MambaState, mix

_NO_RECOMPUTING: dict[str, Any] = {
    f"recompute_{part}": False for part in ("mlp", "input_layernorm", "pre_mlp_layernorm")
}


class MegatronGenerator:
    def __init__(
        self,
        chunks: Sequence[ModelChunk],
        vocab_size: int,
        stop_tokens: Collection[int],
        batch_size: int,
        *,
        holds_its_weights: bool = True,
    ) -> None:
        """`chunks` are this rank's part of the model."""
        self._engine = Engine(_MegatronDecoder(chunks, holds_its_weights), vocab_size, stop_tokens, batch_size)

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        """One token can't be split along the sequence, so context-parallel ranks share out the rows."""
        return answer_together(self._engine, requests, sampling, parallel_state.get_context_parallel_group())


class _Context(NamedTuple):
    """Goes to a layer as its mask or its inference context, which Megatron hands on without reading them."""

    step: Pass
    cache: Any


class _MegatronDecoder(Decoder):
    def __init__(self, chunks: Sequence[ModelChunk], holds_its_weights: bool) -> None:
        self._chunks, self._config, self.chunks = chunks, chunks[0].config, len(chunks)
        self._layers = [layer for chunk in chunks for layer in chunk.decoder.layers]
        self.stages = _if_several(parallel_state.get_pipeline_model_parallel_group())
        self.vocabulary = _if_several(parallel_state.get_tensor_model_parallel_group())
        if self._config.expert_model_parallel_size > 1:
            self.experts = parallel_state.get_expert_model_parallel_group()
        self.multiple = self._config.tensor_model_parallel_size if self._config.sequence_parallel else 1
        self.is_static = holds_its_weights and not self._config.num_moe_experts
        self.size = self._config.num_layers * self._config.hidden_size

    @contextlib.contextmanager
    def installed(self, length: int) -> Iterator[None]:
        first, no_rope = self._chunks[0], self._config.no_rope_freq
        is_rotary = first.position_embedding_type == "rope"
        self._angles = first.rotary_pos_emb(length, packed_seq=True) if is_rotary else None
        self._unrotated = {layer for layer in self._layers if no_rope and no_rope[layer.layer_number - 1]}
        with contextlib.ExitStack() as stack:
            # Megatron replaces this buffer as it grows, and a CUDA graph would go on writing to the old one.
            stack.enter_context(mock.patch.object(parallel_state.get_global_memory_buffer(), "get_tensor", _scratch))
            for chunk in self._chunks:
                stack.callback(chunk.train, chunk.training)
                chunk.eval()
                refresh_output_rows(chunk)
                # The fused kernel can't give each token its own position. A layer that looks up its own number would
                # need kernels of its own.
                stack.enter_context(mock.patch.multiple(chunk.config, apply_rope_fusion=False, no_rope_freq=None))
            for layer in self._layers:
                if isinstance(layer, MambaLayer):
                    stack.enter_context(mock.patch.object(layer.mixer, "forward", partial(_mix, layer.mixer)))
                    continue
                # Even without gradients, recomputing reads the random numbers' state, as no CUDA graph allows.
                stack.enter_context(mock.patch.multiple(layer, **_NO_RECOMPUTING))
                if _attends(layer):
                    attention = layer.self_attention
                    stack.callback(setattr, attention, "core_attention", attention.core_attention)
                    attention.core_attention = _CachedAttention(layer)
            yield

    def caches(self, chunk: int, pages: int, slots: int) -> list[LayerCache]:
        def of(layer: Any) -> LayerCache:
            if isinstance(layer, MambaLayer):
                return _Recurrence(layer.mixer, slots)
            if not _attends(layer):
                return LayerCache()
            groups, channels = layer.self_attention.num_query_groups_per_partition, self._config.kv_channels
            return KeyValues(pages, groups, (channels, channels), self._config.params_dtype)

        return list(map(of, self._chunks[chunk].decoder.layers))

    def embed(self, tokens: Tensor, step: Pass) -> Tensor:
        return self._chunks[0].embedding(tokens[None], step.positions[None])

    def blank(self, tokens: int) -> Tensor:
        shape = (tokens // self.multiple, 1, self._config.hidden_size)
        return torch.empty(shape, dtype=self._config.params_dtype, device=torch.cuda.current_device())

    def layers(self, chunk: int, given: Tensor, step: Pass, caches: Sequence[LayerCache], call: LayerCaller) -> Tensor:
        """Not by the block's own loop, which forks the random numbers' state under sequence parallelism."""
        block, hidden = self._chunks[chunk].decoder, given
        angles = None if self._angles is None else self._angles[step.positions]
        for layer, cache in zip(block.layers, caches, strict=True):
            context, own = _Context(step, cache), None if layer in self._unrotated else angles
            if isinstance(layer, MambaLayer):
                hidden = call(layer, hidden, None, inference_context=context)
            else:
                hidden, _ = call(layer, hidden, context, rotary_pos_emb=own)
        norm = getattr(block, "final_layernorm", None) or getattr(block, "final_norm", None)
        return norm(hidden) if norm else hidden

    def head(self, final: Tensor, rows: int) -> Head:
        last = self._chunks[-1]
        # `forward` passes by ModelOpt's hook, which would keep the result for the next loss.
        return last.output_layer.forward(final, output_weight(last), rows=torch.arange(rows, device=final.device))


def _scratch(shape: Sequence[int], dtype: torch.dtype, *_: object, **__: object) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=torch.cuda.current_device())


def _if_several(group: Any) -> Any:
    return group if group.size() > 1 else None


def _attends(layer: Any) -> bool:
    return hasattr(layer.self_attention, "core_attention")


class _CachedAttention(nn.Module):
    """Stands in for a layer's own core attention, whether that is torch's or Transformer Engine's."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._rule = AttentionRule.of(layer.config, layer.layer_number, layer.config.softmax_scale)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Context, **_: Any) -> Tensor:
        step, cache = attention_mask
        return cache.attend(query[:, 0], key[:, 0], value[:, 0], step, self._rule).flatten(1)[:, None]


class _Recurrence(LayerCache):
    def __init__(self, mixer: Any, slots: int) -> None:
        filters, heads, groups = mixer.conv1d.weight, len(mixer.A_log), mixer.ngroups_local_tp
        shapes = (len(filters), filters.size(2) - 1), (groups, heads // groups, mixer.headdim, mixer.d_state)
        self.state = MambaState(*(filters.new_zeros(slots, *shape, dtype=torch.float32) for shape in shapes))

    def tensors(self) -> list[Tensor]:
        return list(self.state)


def _mix(mixer: Any, hidden: Tensor, inference_context: _Context) -> tuple[Tensor, Tensor | None]:
    """In the place of the mixer's `forward`, which keeps a state only with its CUDA kernels, and for one length."""
    (step, cache), projected = inference_context, mixer.in_proj(hidden)[0]
    weights = (mixer.conv1d.weight[:, 0], mixer.conv1d.bias, mixer.dt_bias.float(), -mixer.A_log.float().exp(), mixer.D)
    if step.prompts:
        prompts = projected.transpose(0, 1).split(step.prompts, 1)
        outputs, states = zip(
            *(mix(each, weights, mixer.ngroups_local_tp, mixer.headdim) for each in prompts), strict=True
        )
        output, state = torch.cat(outputs, 1).transpose(0, 1), MambaState(*map(torch.cat, zip(*states, strict=True)))
    else:  # a prompt of one token had no pass of its own, which would have replaced the slot's state
        is_going_on = (step.positions > 0)[:, None, None]
        inputs, scan = cache.state
        earlier = MambaState(inputs[step.slots] * is_going_on, scan[step.slots] * is_going_on[..., None, None])
        output, state = mix(projected, weights, mixer.ngroups_local_tp, mixer.headdim, earlier)
    for kept, new in zip(cache.state, state, strict=True):
        kept[step.slots] = new
    return mixer.out_proj(mixer.norm(output) if mixer.rmsnorm else output)
