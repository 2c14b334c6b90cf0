"""A loaded model of `transformers`, taken apart before its output layer, and run on examples that never meet."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from nemo_kd.backends import anatomy
from nemo_kd.backends.fp8 import MatrixLayout, hold_in_fp8
from nemo_kd.backends.transformers.architecture import TransformersArchitecture, blaming, setting
from nemo_kd.backends.transformers.opening import load_module
from nemo_kd.backends.transformers.sharding import WeightShards
from nemo_kd.config.teachers import Fp8Format
from nemo_kd.errors import SlowPathWarning, UserError, invalid
from nemo_kd.losses.targets import CappedHead, Head
from nemo_kd.portable.transfers import indices_to_device, to_device
from nemo_kd.portable.waits import without_padding

Key = TypeVar("Key")
_SMALL, _HUGE = 2.0**-10, 2.0**30
_PROBE_TOKENS = 8
_ORIGINAL = "original_max_position_embeddings"
_BIAS_COLUMNS = 8  # the bias, and zeros that keep the products aligned
_FREE_PADDING, _PADDING_SHARE = 128, 0.2  # a pass may waste this many tokens, or this share of them


class Tap(NamedTuple):
    """A place where a hidden state can be read."""

    module: nn.Module
    is_input: bool = False


class _ReachedTheHead(Exception):
    pass


class TransformersModel:
    """Its logits are `cap * tanh(scale * products / cap)`, where the products are those of its output layer.

    It stays in evaluation mode even as it trains, so that it has no dropout and no noise in its routers.
    """

    @torch.no_grad()
    def __init__(self, module: Any, dtype: torch.dtype, name: object, shards: WeightShards | None = None) -> None:
        self.module, self.dtype, self.name, self.shards = module, dtype, name, shards or WeightShards()
        self.rounding = max(8 * torch.finfo(dtype).eps, 2e-3)  # TF32 rounds by 1e-3
        self.output_layer, config = module.get_output_embeddings(), module.config.get_text_config()
        self.steady_length = _steady_length(config)
        self.window = _shortest(config, "sliding_window", "attention_chunk_size")
        with blaming(name):
            self._scale, self._cap = self._measure_transform()
            self.remember()  # after a first pass, in which some classes change their weights and note that they have
            self._check()
        self.shards.finish()

    @classmethod
    def load(
        cls,
        arch: Any,
        folder: Path,
        dtype: torch.dtype,
        shards: WeightShards | None = None,
        *,
        frozen: bool = True,
        fp8: Fp8Format | None = None,
    ) -> "TransformersModel":
        """Onto the device. A `frozen` one drops its vision tower."""
        assert isinstance(arch, TransformersArchitecture)
        with (shards := shards or WeightShards()).loading(on_host=bool(fp8)):
            module = load_module(arch, folder, dtype, text_only=frozen)
        if fp8:
            _round_to_fp8(module, arch.state_width, shards, fp8)
        for name, part in module.named_modules():
            if frozen and anatomy.is_in_a_tower(name):
                part._parameters.update(dict.fromkeys(part._parameters))
            part._buffers.update({leaf: each.cuda() for leaf, each in part._buffers.items() if each is not None})
        shards.attach(module)
        try:
            return cls(module, dtype, folder, shards)
        except UserError:
            if shards.count == 1:
                raise
        shards.detach()
        model = cls(module, dtype, folder)
        warnings.warn(f"{folder} uses weights outside their layers, so each rank holds it whole.", SlowPathWarning, 1)
        return model

    def weight(self) -> Tensor:
        """The output layer's. A bias becomes a further column, which meets a constant among the states."""
        weight, bias = self.output_layer.weight.to(self.dtype), self.output_layer.bias
        return weight if bias is None else torch.cat([weight, pad(bias[:, None], (0, _BIAS_COLUMNS - 1))], 1)

    def head(self, final: Tensor, weight: Tensor) -> Head:
        """From what the output layer reads, and this rank's share of `self.weight()`."""
        hidden = final.to(self.dtype) * self._scale if self._scale != 1 else final.to(self.dtype)
        hidden = hidden if self.output_layer.bias is None else pad(hidden, (0, _BIAS_COLUMNS), value=self._scale)
        return CappedHead(hidden, weight, self._cap) if self._cap else Head(hidden, weight)

    def states(
        self, tokens: Tensor, examples: Sequence[tuple[int, slice]], taps: Mapping[Key, Tap]
    ) -> dict[Key, Tensor]:
        """Each as [sequence, batch, width], with zeros outside the `examples`, which are parts of rows of `tokens`.

        Each example runs in a row of its own, which keeps them apart in any kind of layer.
        """
        passes = self._passes(examples)
        padded = [pad_sequence([tokens[example] for example in together], batch_first=True) for together in passes]
        padded = padded or [tokens[:1, :1]]  # a backward pass needs something to go through
        places, start = torch.full(tokens.shape, sum(map(Tensor.numel, padded))), 0
        for together, ids in zip(passes, padded, strict=False):
            for row, span in together:
                places[row, span] = torch.arange(span.stop - span.start) + start
                start += ids.size(1)
        places, *padded = indices_to_device(places.T, *padded)
        results = [self.read(ids, taps) for ids in padded]
        self.shards.finish()
        joined = {key: pad(torch.cat([each[key] for each in results]), (0, 0, 0, 1)) for key in taps}
        return {key: rows.index_select(0, places.flatten()).unflatten(0, places.shape) for key, rows in joined.items()}

    def read(self, tokens: Tensor, taps: Mapping[Key, Tap]) -> dict[Key, Tensor]:
        """One pass, which ends before the output layer. Each state has a row for each token."""
        found: dict[Key, Tensor] = {}

        def keep(key: Key, _: object, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any) -> None:
            state = anatomy.first(*output) if output else anatomy.state_in(args, kwargs)
            if state.shape[:-1] in (tokens.shape, (tokens.numel(),)):
                found[key] = state if taps[key].module is self.output_layer else state.clone()  # it may change in place

        self.forget()
        with contextlib.ExitStack() as stack:
            for key, (module, is_input) in taps.items():
                register = module.register_forward_pre_hook if is_input else module.register_forward_hook
                stack.enter_context(register(partial(keep, key), with_kwargs=True))
            stack.enter_context(without_padding())
            self.up_to_the_head(**_as_inputs(tokens))
        if unread := [key for key in taps if key not in found]:
            raise UserError(
                f"The {type(self.module).__name__} of {self.name} has no state for each token at {unread[0]}."
            )
        return {key: state.reshape(tokens.numel(), -1) for key, state in found.items()}

    def up_to_the_head(self, **inputs: Any) -> Tensor:
        """Calls the model, and returns what its output layer is about to read."""

        def stop(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _ReachedTheHead(anatomy.state_in(args, kwargs))

        try:
            with self.output_layer.register_forward_pre_hook(stop, with_kwargs=True):
                self.module(**inputs)
        except _ReachedTheHead as reached:
            return reached.args[0]
        raise UserError(f"The {type(self.module).__name__} of {self.name} never calls its output layer.")

    def agrees(self, logits: Tensor, own: Tensor) -> bool:
        """On average over the rows, since rounding alone sends a token to another expert now and then."""
        return bool(((logits - own).std(-1) / own.std(-1)).mean() <= self.rounding)

    def final_states(self, tokens: Tensor) -> Tensor:
        """What the output layer reads, for rows of one length."""
        return self.read(to_device(tokens), {"its output layer": Tap(self.output_layer, True)}).popitem()[1]

    def remember(self) -> None:
        parts = (part for layer in self.module.modules() for part in (vars(layer), layer._buffers))
        self._first_state = [(part, dict(part)) for part in parts]

    def forget(self) -> None:
        """Drop what layers have kept of earlier batches, such as dynamic RoPE's rates or a recurrent state."""
        for attributes, first in self._first_state:
            attributes.clear()
            attributes.update(first)

    def _passes(self, examples: Sequence[tuple[int, slice]]) -> list[list[tuple[int, slice]]]:
        """Examples of about one length share a pass. Beyond `steady_length`, only those of the same length do."""
        passes: list[list[tuple[int, slice]]] = []
        longest = wasted = 0
        for example in sorted(examples, key=lambda each: each[1].start - each[1].stop):
            length = example[1].stop - example[1].start
            wasted += longest - length
            allowed = max(_FREE_PADDING, _PADDING_SHARE * longest * len(passes[-1])) if passes else -1
            if not passes or wasted > (0 if longest > self.steady_length else allowed):
                passes.append([])
                longest, wasted = length, 0
            passes[-1].append(example)
        return passes

    def _logits(self, tokens: Tensor) -> Tensor:
        with without_padding():
            return self.module(**_as_inputs(tokens)).logits

    def _measure_transform(self) -> tuple[float, float | None]:
        """What the model makes of a small and of a huge product shows its scale and its cap, whatever their names."""

        def replace(_: object, __: object, products: Tensor) -> Tensor:
            return products.new_tensor([_SMALL, _HUGE], dtype=torch.float32)[None, :, None].expand_as(products).clone()

        with self.output_layer.register_forward_hook(replace):
            small, huge = self._logits(to_device(torch.ones(1, 2, dtype=torch.long)))[0].amax(-1).tolist()
        return small / _SMALL, huge if huge < small / _SMALL * _HUGE / 2 else None

    def _check(self) -> None:
        """On two rows that differ only in their last tokens."""
        tokens = torch.arange(1, _PROBE_TOKENS + 1).repeat(2, 1)
        tokens[1, _PROBE_TOKENS // 2 :] += _PROBE_TOKENS
        own = self._logits(to_device(tokens)).float()
        ours = self.head(self.final_states(tokens), self.weight()).logits()
        allowed = self.rounding * own.abs().max()
        name = f"{type(self.module).__name__} of {self.name}"
        if not own.isfinite().all():
            raise UserError(f"The {name} gives logits that are not finite. Check its weights.")
        if ours.shape != own.flatten(0, 1).shape or (ours - own.flatten(0, 1)).abs().max() > allowed:
            raise UserError(
                f"The {name} does more to its output layer's products than to scale and cap them, so its logits can't "
                "be made from its final states. Choose another model."
            )
        if own[:, : _PROBE_TOKENS // 2].diff(dim=0).abs().max() > allowed:
            raise UserError(f"The {name} isn't causal: its predictions depend on later tokens. Choose another model.")


def _as_inputs(tokens: Tensor) -> dict[str, Any]:
    """With a mask, since some classes would otherwise hide each token that has the padding's id."""
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}


def _round_to_fp8(model: nn.Module, width: int, shards: WeightShards, form: Fp8Format) -> None:
    """One layer at a time is whole on the device, and what takes its weights' place is sharded as they were."""
    by_layer = {layer: anatomy.linear_weights(layer, width) for layer in anatomy.layers_of(model)}
    every = [weight for weights in by_layer.values() for weight in weights]
    if not every or len(set(every)) < len(every) or any(weight.itemsize < 2 for weight in every):
        reason = "needs layers that each have plain linear weights of their own, and this model has none. Remove it."
        raise UserError(invalid("teacher.real_quant_cfg", form, reason))
    with shards.loading():
        for layer, weights in by_layer.items():
            shards.make_whole(weights)
            hold_in_fp8(
                layer, {each: MatrixLayout([each.size(-2)] * each.shape[:-2].numel()) for each in weights}, form
            )
    shards.move_to_device(model)


def pair_taps(model: Any) -> dict[str, Tap]:
    """Under the names that the same places have in Megatron's layers."""
    layers = anatomy.layers_of(model)
    taps = {"embedding": Tap(layers[0], True)} if layers else {}
    for index, layer in enumerate(layers):
        taps |= {f"decoder.layers.{index}{part}": Tap(module) for part, module in _parts(layer)}
    return taps | {"decoder.final_layernorm": Tap(model.get_output_embeddings(), True)}


def _parts(layer: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A block's output is what it adds to the hidden state, so it is read after a norm that follows the block."""
    own = dict(layer.named_children())
    if "post_feedforward_layernorm" in own:
        own |= {"self_attn": own.get("post_attention_layernorm"), "mlp": own["post_feedforward_layernorm"]}  # type: ignore[dict-item]
    names = {".input_layernorm": "input_layernorm", ".self_attention": "self_attn", ".mlp": "mlp"}
    names |= {".self_attention.linear_proj": "self_attn"} | (
        {} if anatomy.experts_name(layer) else {".mlp.linear_fc2": "mlp"}
    )
    yield "", layer
    yield from ((part, own[name]) for part, name in names.items() if own.get(name) and hasattr(layer, name))


def _steady_length(config: Any) -> int:
    """Beyond this, what a row gets may depend on the length of its batch, which no short trial shows."""
    # Dynamic RoPE stretches from the first on, and Llama 4 sharpens its attention from the second.
    length = _shortest(config, "max_position_embeddings", "floor_scale")
    if "long_factor" in (rope := setting(config, "rope_scaling") or {}):  # LongRoPE changes its factors
        return min(length, _shortest(config, _ORIGINAL), rope.get(_ORIGINAL) or length)
    return length


def _shortest(config: Any, *keys: str) -> int:
    lengths = (setting(config, key) for key in keys)
    return min((length for length in lengths if isinstance(length, int) and length > 0), default=sys.maxsize)
