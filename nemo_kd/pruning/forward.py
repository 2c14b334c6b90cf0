"""A dense transformer in plain torch, with only the weights of one layer in memory at a time.

Everything is fp32: bf16 products are hundreds of times slower on many CPUs, and rankings shouldn't hang on rounding.
States are [tokens, hidden].
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.rotary import frequencies
from nemo_kd.checkpoints import Model
from nemo_kd.errors import UserError
from nemo_kd.pruning.calibration import Documents

FINAL_NORM = "decoder.final_layernorm"
Observer = Callable[[str, Tensor, Tensor], None]
"""Called with the name of each linear module, its input and its weight."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
}


class ResidualBlock(NamedTuple):
    """Half a layer. It normalizes the state, reads it with one matrix, mixes, and writes back with another."""

    layer: int
    attends: bool  # or it is the MLP

    @property
    def norm(self) -> str:
        return self._module("input_layernorm", "pre_mlp_layernorm")

    @property
    def reader(self) -> str:
        return self._module("self_attention.linear_qkv", "mlp.linear_fc1")

    @property
    def writer(self) -> str:
        return self._module("self_attention.linear_proj", "mlp.linear_fc2")

    def _module(self, of_attention: str, of_mlp: str) -> str:
        return f"decoder.layers.{self.layer}.{of_attention if self.attends else of_mlp}"


class LazyModules:
    """Some of a model's modules. Each weight is read on first use and freed with this object."""

    def __init__(self, model: Model, device: str, observe: Observer | None = None) -> None:
        self.arch, self._tensors, self._device, self._observe = model.architecture, model.tensors, device, observe
        self.loaded: dict[str, Tensor | None] = {}

    def embed(self, batch: Documents) -> Tensor:
        state = self.weight("embedding.word_embeddings")[batch.tokens]
        if self.arch.position_embedding_type == "learned_absolute":
            state += self.weight("embedding.position_embeddings")[batch.positions]
        return state * self.arch.hidden_size**0.5 if self.arch.scales_embedding else state

    def layer(self, index: int, state: Tensor, batch: Documents) -> Tensor:
        for block in (ResidualBlock(index, attends=True), ResidualBlock(index, attends=False)):
            read = self.linear(block.reader, self.norm(block.norm, state))
            state = state + self.write(block, self.mix(block, read, batch))
        return state

    def mix(self, block: ResidualBlock, read: Tensor, batch: Documents) -> Tensor:
        if block.attends:
            return self._attention(block.layer, read, batch)
        activation = _ACTIVATIONS[self.arch.activation]
        if self.arch.gated_linear_unit:
            gate, up = read.chunk(2, dim=-1)
            return activation(gate) * up
        return activation(read)

    def write(self, block: ResidualBlock, mixed: Tensor) -> Tensor:
        written = self.linear(block.writer, mixed)
        return self.norm(f"{block.writer}.post_layernorm", written) if self.arch.post_norms else written

    def final_norm(self, state: Tensor) -> Tensor:
        return self.norm(FINAL_NORM, state)

    def output_weight(self) -> Tensor:
        tied = self.arch.share_embeddings_and_output_weights
        return self.weight("embedding.word_embeddings" if tied else "output_layer")

    def weight(self, module: str) -> Tensor:
        weight = self._load(f"{module}.weight")
        assert weight is not None, module
        return weight

    def gain(self, norm: str) -> Tensor:
        return self.weight(norm) + self.arch.layernorm_zero_centered_gamma

    def linear(self, module: str, x: Tensor) -> Tensor:
        if self._observe:
            self._observe(module, x, self.weight(module))
        return F.linear(x, self.weight(module), self._load(f"{module}.bias"))

    def normalize(self, x: Tensor) -> Tensor:
        function = F.rms_norm if self.arch.normalization == "RMSNorm" else F.layer_norm
        return function(x, [x.shape[-1]], eps=self.arch.layernorm_epsilon)

    def norm(self, module: str, x: Tensor) -> Tensor:
        x, bias = self.normalize(x) * self.gain(module), self._load(f"{module}.bias")
        return x if bias is None else x + bias

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, batch: Documents) -> Tensor:
        """All are [tokens, heads, channels]."""
        documents = zip(query.split(batch.lengths), key.split(batch.lengths), value.split(batch.lengths), strict=True)
        return torch.cat([_attend(*document, self.arch, self.arch.window(layer)) for document in documents])

    def _load(self, name: str) -> Tensor | None:
        if name not in self.loaded:
            self.loaded[name] = self._tensors[name].to(self._device).float() if name in self._tensors else None
        return self.loaded[name]

    def _attention(self, layer: int, read: Tensor, batch: Documents) -> Tensor:
        arch, module = self.arch, f"decoder.layers.{layer}.self_attention"
        qkv = read.view(len(read), arch.num_query_groups, -1, arch.kv_channels)  # a group's queries, key and value
        query, key, value = qkv[:, :, :-2].flatten(1, 2), qkv[:, :, -2], qkv[:, :, -1]
        if arch.qk_layernorm:
            query, key = self.norm(f"{module}.q_layernorm", query), self.norm(f"{module}.k_layernorm", key)
        if arch.position_embedding_type == "rope" and layer not in arch.layers_without_rope:
            rates, factor = _rotation(arch, arch.window(layer) is not None)
            angles = batch.positions[:, None, None] * rates.to(read.device)
            query, key = (_rotate(part, angles, factor, arch.rotary_interleaved) for part in (query, key))
        return self.attend(layer, query, key, value, batch).flatten(1)


def require_finite(state: Tensor) -> Tensor:
    if not state.isfinite().all():
        raise UserError("The model to prune computes NaN or infinity on the calibration data. Use another checkpoint.")
    return state


def embed(model: Model, batches: list[Documents], device: str) -> list[Tensor]:
    return list(map(LazyModules(model, device).embed, batches))


def run_layers(
    model: Model, layers: Iterable[int], states: list[Tensor], batches: list[Documents], observe: Observer | None = None
) -> list[Tensor]:
    """Advance each batch's state through these layers. The list changes in place, so no state is held twice."""
    for layer in layers:
        modules = LazyModules(model, str(states[0].device), observe)
        for index, batch in enumerate(batches):
            states[index] = modules.layer(layer, states[index], batch)
    return states


def at_loss_tokens(model: Model, states: list[Tensor], batches: list[Documents]) -> Tensor:
    """What the output layer reads there, from the states after the last layer."""
    kept = torch.cat([state[batch.loss_mask] for state, batch in zip(states, batches, strict=True)])
    return LazyModules(model, str(kept.device)).final_norm(kept)


def final_states(model: Model, batches: list[Documents], device: str) -> Tensor:
    states = run_layers(model, range(model.architecture.num_layers), embed(model, batches, device), batches)
    return at_loss_tokens(model, states, batches)


def logits(arch: Architecture, final: Tensor, weight: Tensor) -> Tensor:
    return capped(F.linear(final, weight), arch.final_logit_softcapping)


def capped(values: Tensor, cap: float | None) -> Tensor:
    return (values / cap).tanh() * cap if cap else values


def likeliest_rows(arch: Architecture, final: Tensor, weight: Tensor, count: int) -> Tensor:
    """The entries of the vocabulary that are likeliest anywhere. A small model's whole head outweighs its layers."""
    peaks = torch.stack([logits(arch, rows, weight).softmax(-1).amax(0) for rows in final.split(256)]).amax(0)
    return peaks.topk(min(count, len(peaks))).indices


def _attend(query: Tensor, key: Tensor, value: Tensor, arch: Architecture, window: int | None) -> Tensor:
    length, heads, channels = query.shape
    mask, cap, scale = None, arch.attn_logit_softcapping, arch.softmax_scale or channels**-0.5
    if cap or (window is not None and window < length):
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    # Repeated here, as `enable_gqa` would take a GPU off its memory-efficient fp32 kernel.
    key, value = (part.repeat_interleave(heads // part.shape[1], dim=1) for part in (key, value))
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    if cap and mask is not None:  # a head at a time, as its scores have to exist
        scores = (capped(q @ k.T * scale, cap).where(mask, -torch.inf) for q, k in zip(query[0], key[0], strict=True))
        return torch.stack([each.softmax(-1) @ v for each, v in zip(scores, value[0], strict=True)], 1)
    attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    return attended[0].transpose(0, 1)


@functools.cache
def _rotation(arch: Architecture, is_windowed: bool) -> tuple[Tensor, float]:
    """The rate of each pair of channels, and the factor on them."""
    channels, scaling = int(arch.kv_channels * arch.rotary_percent), arch.rope_scaling
    if is_windowed and arch.local_rotary_base:
        return torch.tensor(frequencies(channels, arch.local_rotary_base)), 1.0
    rates = torch.tensor(frequencies(channels, arch.rotary_base, scaling)) / (arch.seq_len_interpolation_factor or 1)
    return rates, scaling.attention_factor if scaling else 1.0


def _rotate(x: Tensor, angles: Tensor, factor: float, interleaved: bool) -> Tensor:
    half = angles.shape[-1]
    turning, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, dim=-1)
    cos, sin = angles.cos() * factor, angles.sin() * factor
    # Interleaved channels come out in another order, but the same for queries and keys, so scores are unchanged.
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
