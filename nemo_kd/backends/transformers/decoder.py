"""A model of `transformers` with our cache, which it reaches through that library's interface for attention kernels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

from nemo_kd.backends import anatomy
from nemo_kd.backends.decoding.cache import KeyValues, LayerCache, Pass
from nemo_kd.backends.decoding.decoder import Decoder, LayerCaller, call_plainly
from nemo_kd.backends.decoding.lane import Lane
from nemo_kd.backends.sampling import Request
from nemo_kd.losses import Head
from nemo_kd.modeling.attention import AttentionRule
from nemo_kd.portable.transfers import to_device

if TYPE_CHECKING:
    from nemo_kd.backends.transformers.running import TransformersModel

_NAME = "nemo_kd"
# What layers pass on to a kernel without asking anything of it.
_IDLE = {"dropout", "is_causal", "position_ids", "cache_position", "use_cache", "output_attentions", "return_dict"}
_IDLE |= {"output_hidden_states", "output_router_logits", "head_mask", "position_embeddings"}
_TRIAL_LENGTHS = (2, 5, 13)


class _Unfit(Exception):
    pass


class _Probe(LayerCache):
    """Notes what a layer asks of its cache."""

    def __init__(self) -> None:
        self.asked: list[tuple[tuple[Any, ...], AttentionRule]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, _: Pass, rule: AttentionRule) -> Tensor:
        self.asked.append(((key.size(1), (key.size(2), value.size(2)), value.dtype), rule))
        return value.new_zeros(*query.shape[:2], value.size(2))


class TransformersDecoder(Decoder):
    """For models whose tokens meet only in plain attention, once in each layer. All rows lie in one sequence."""

    def __init__(self, model: "TransformersModel", holds_its_weights: bool) -> None:
        self._model, self._layers = model, anatomy.layers_of(model.module)
        self.is_static = holds_its_weights and model.shards.count == 1
        self.size = len(self._layers) * model.output_layer.weight.size(1)
        self._probes = [_Probe() for _ in self._layers]
        self._current: tuple[Pass, Sequence[LayerCache], LayerCaller]

    @torch.no_grad()
    def longest_row(self, vocab_size: int) -> int:
        """That for which it gives the model's own logits, by a trial and by what its layers ask for. It may be 0."""
        model = self._model
        if not self._layers or any(isinstance(each, nn.Conv1d) for layer in self._layers for each in layer.modules()):
            return 0
        tokens = torch.randint(vocab_size, (sum(_TRIAL_LENGTHS),), generator=torch.Generator().manual_seed(0))
        prompts = tokens.split(_TRIAL_LENGTHS)
        own = model.head(torch.stack([model.final_states(each[None])[-1] for each in prompts]), model.weight()).logits()
        try:
            with self.installed(0):
                ours = self._trial([Request(each.tolist(), 1) for each in prompts])
        except (_Unfit, RuntimeError, TypeError, ValueError, AttributeError, IndexError):  # it has a kernel of its own
            return 0
        if not model.agrees(ours, own):
            return 0
        # A window that is only in the layers' masks would pass any short trial.
        names_its_window = any(rule.reach == model.window - 1 for each in self._probes for _, rule in each.asked)
        return model.steady_length if names_its_window else min(model.steady_length, model.window)

    def _trial(self, requests: list[Request]) -> Tensor:
        zeros = to_device(torch.zeros(2, dtype=torch.long))
        self.layers(0, zeros[None], Pass(zeros, zeros, zeros, (2,)), self._probes, call_plainly)
        if any(len(probe.asked) != 1 for probe in self._probes):
            raise _Unfit
        lane = Lane(self, dict(enumerate(requests)), len(requests), lambda count, _: count)
        for work in lane.next_passes(1):
            assert work.tokens is not None
            final = self.layers(0, work.tokens[None], work.step(), lane.caches[0], call_plainly)
        return self.head(final, len(requests)).logits()

    @contextlib.contextmanager
    def installed(self, length: int) -> Iterator[None]:
        """With a kernel that it doesn't know, transformers makes no masks."""
        transformers.AttentionInterface.register(_NAME, _attend)
        self._model.forget()
        owners = (getattr(each, "config", None) for each in self._model.module.modules())
        configs = {id(each): each for each in owners if isinstance(each, transformers.PretrainedConfig)}
        with contextlib.ExitStack() as stack:
            for config in configs.values():
                stack.enter_context(mock.patch.object(config, "_attn_implementation_internal", _NAME))
            for index, layer in enumerate(self._layers):
                stack.enter_context(mock.patch.object(layer, "forward", partial(self._layer, index, layer.forward)))
            yield

    def _layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step, caches, call = self._current
        return call(forward, *args, **kwargs, paged=(step, caches[index]))

    def caches(self, chunk: int, pages: int, slots: int) -> list[LayerCache]:
        return [KeyValues(pages, *probe.asked[0][0]) for probe in self._probes]

    def embed(self, tokens: Tensor, step: Pass) -> Tensor:
        return tokens[None]

    def layers(self, chunk: int, given: Tensor, step: Pass, caches: Sequence[LayerCache], call: LayerCaller) -> Tensor:
        self._current = step, caches, call
        try:
            return self._model.up_to_the_head(input_ids=given, position_ids=step.positions[None], use_cache=False)
        finally:
            del self._current

    def head(self, final: Tensor, rows: int) -> Head:
        return self._model.head(final.flatten(0, -2)[:rows], self._model.weight())


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged: tuple[Pass, KeyValues],
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, channels] in, and [1, tokens, heads, channels] out."""
    if attention_mask is not None or any(given is not None for name, given in others.items() if name not in _IDLE):
        raise _Unfit
    (step, cache), rule = paged, AttentionRule(scaling, softcap, sliding_window - 1 if sliding_window else None)
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    return cache.attend(query, key, value, step, rule)[None], None
