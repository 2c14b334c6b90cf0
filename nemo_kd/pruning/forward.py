"""A dense transformer in plain torch, in pieces, so that only one piece's weights are in memory at a time.

Everything is fp32: bf16 products are hundreds of times slower on many CPUs, and rankings shouldn't hang on rounding.
States are [tokens, hidden].
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.rotary import frequencies
from nemo_kd.checkpoints import Model
from nemo_kd.errors import UserError
from nemo_kd.pruning.calibration import Documents

Observer = Callable[[str, Tensor, Tensor], None]
"""Called with the name of each linear module, its input and its weight."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
}


class Piece:
    """Some of a model's modules. Each weight is read on first use and freed with the piece."""

    def __init__(self, model: Model, device: str, observe: Observer | None = None) -> None:
        self.arch, self._tensors, self._device, self._observe = model.architecture, model.tensors, device, observe
        self._loaded: dict[str, Tensor | None] = {}

    def embed(self, batch: Documents) -> Tensor:
        state = self._weight("embedding.word_embeddings")[batch.tokens]
        if self.arch.position_embedding_type == "learned_absolute":
            state += self._weight("embedding.position_embeddings")[batch.positions]
        return state * self.arch.hidden_size**0.5 if self.arch.scales_embedding else state

    def layer(self, index: int, state: Tensor, batch: Documents) -> Tensor:
        layer = f"decoder.layers.{index}"
        attended = self._attention(index, self._norm(f"{layer}.input_layernorm", state), batch)
        state = state + self._post_norm(f"{layer}.self_attention.linear_proj", attended)
        computed = self._mlp(f"{layer}.mlp", self._norm(f"{layer}.pre_mlp_layernorm", state))
        return state + self._post_norm(f"{layer}.mlp.linear_fc2", computed)

    def final_norm(self, state: Tensor) -> Tensor:
        return self._norm("decoder.final_layernorm", state)

    def output_weight(self) -> Tensor:
        tied = self.arch.share_embeddings_and_output_weights
        return self._weight("embedding.word_embeddings" if tied else "output_layer")

    def _load(self, name: str) -> Tensor | None:
        if name not in self._loaded:
            self._loaded[name] = self._tensors[name].to(self._device).float() if name in self._tensors else None
        return self._loaded[name]

    def _weight(self, module: str) -> Tensor:
        weight = self._load(f"{module}.weight")
        assert weight is not None, module
        return weight

    def _linear(self, module: str, x: Tensor) -> Tensor:
        if self._observe:
            self._observe(module, x, self._weight(module))
        return F.linear(x, self._weight(module), self._load(f"{module}.bias"))

    def _norm(self, module: str, x: Tensor) -> Tensor:
        normalize = F.rms_norm if self.arch.normalization == "RMSNorm" else F.layer_norm
        x = normalize(x, [x.shape[-1]], eps=self.arch.layernorm_epsilon)
        x = x * (self._weight(module) + self.arch.layernorm_zero_centered_gamma)
        bias = self._load(f"{module}.bias")
        return x if bias is None else x + bias

    def _post_norm(self, module: str, x: Tensor) -> Tensor:
        return self._norm(f"{module}.post_layernorm", x) if self.arch.post_norms else x

    def _mlp(self, module: str, x: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self.arch.activation]
        x = self._linear(f"{module}.linear_fc1", x)
        if self.arch.gated_linear_unit:
            gate, up = x.chunk(2, dim=-1)
            return self._linear(f"{module}.linear_fc2", activation(gate) * up)
        return self._linear(f"{module}.linear_fc2", activation(x))

    def _attention(self, layer: int, x: Tensor, batch: Documents) -> Tensor:
        arch, module, window = self.arch, f"decoder.layers.{layer}.self_attention", self.arch.window(layer)
        # Each group holds its queries, its key and its value.
        qkv = self._linear(f"{module}.linear_qkv", x).view(len(x), arch.num_query_groups, -1, arch.kv_channels)
        query, key, value = qkv[:, :, :-2].flatten(1, 2), qkv[:, :, -2], qkv[:, :, -1]  # [tokens, heads, channels]
        if arch.qk_layernorm:
            query, key = self._norm(f"{module}.q_layernorm", query), self._norm(f"{module}.k_layernorm", key)
        if arch.position_embedding_type == "rope" and layer not in arch.layers_without_rope:
            rates, factor = _rotation(arch, window is not None)
            angles = batch.positions[:, None, None] * rates.to(x.device)
            query, key = (_rotate(part, angles, factor, arch.rotary_interleaved) for part in (query, key))
        documents = zip(query.split(batch.lengths), key.split(batch.lengths), value.split(batch.lengths), strict=True)
        context = torch.cat([_attend(*document, arch, window) for document in documents])
        return self._linear(f"{module}.linear_proj", context.flatten(1))


def require_finite(state: Tensor) -> Tensor:
    if not state.isfinite().all():
        raise UserError("The model to prune computes NaN or infinity on the calibration data. Use another checkpoint.")
    return state


def capped(values: Tensor, cap: float | None) -> Tensor:
    return (values / cap).tanh() * cap if cap else values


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
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)[0].transpose(
        0, 1
    )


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
