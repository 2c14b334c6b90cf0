"""One description of a model, whatever format it came in."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal

from nemo_kd.architecture.rotary import LongRopeScaling, RopeScaling

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "squared_relu"]

MAMBA, ATTENTION, MLP = "M", "*", "-"  # the symbols of a hybrid pattern

_ROPE_FIELDS = (
    *("rotary_base", "rotary_percent", "rotary_interleaved", "seq_len_interpolation_factor", "rope_scaling"),
    *("layers_without_rope", "local_rotary_base"),
)
BY_LAYER = ("full_attention_layers", "layers_without_rope")
_MAMBA_FIELDS = ("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads")

# The largest sizes that a model may state. A slip in a config is refused before anything of that size is built.
_EXPERTS_IN_ALL_LAYERS = 100_000
_LEARNED_POSITIONS = 2**24
# Under the name of a field of `Architecture`, then as other configs spell it.
_SIZES = {
    ("num_layers", "num_hidden_layers", "n_layer"): 2**12,
    ("hidden_size", "n_embd"): 2**18,
    ("ffn_hidden_size", "moe_ffn_hidden_size", "intermediate_size", "moe_intermediate_size", "n_inner"): 2**21,
    ("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"): 2**21,
    ("num_attention_heads", "n_head", "mamba_num_heads", "num_heads"): 2**13,
    ("num_query_groups", "num_key_value_heads", "mamba_num_groups", "n_groups"): 2**13,
    ("kv_channels", "mamba_head_dim", "head_dim", "mamba_state_dim", "state_size"): 2**14,
    ("num_moe_experts", "num_experts", "num_local_experts"): 2**13,
    ("vocab_size", "override_vocab_size"): 2**24,
    ("sliding_window",): 2**31,
    tuple(f"{axis}model_parallel_size" for axis in ("", "tensor_", "pipeline_", "expert_")): 2**13,
}
_LIMITS = {key: limit for keys, limit in _SIZES.items() for key in keys}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything that decides a model's function, and nothing that belongs to a run (layout, dtype, fusions).

    Fields carry Megatron-Core's names where it has one. The defaults describe a Llama. A field that has no
    effect on the model at hand is reset, so two descriptions are equal when they describe the same model.
    A new field needs a default that changes nothing, and then leaves every fingerprint as it is.
    """

    backend: ClassVar[str] = "megatron"  # the key in `BACKENDS` of what runs it

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int  # of each expert, in a mixture
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    vocab_size: int  # the source's own rows, without those that Megatron added
    max_positions: int

    normalization: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    layernorm_epsilon: float = 1e-5
    layernorm_zero_centered_gamma: bool = False
    activation: Activation = "silu"
    gated_linear_unit: bool = True
    add_bias_linear: bool = False
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    share_embeddings_and_output_weights: bool = False

    position_embedding_type: Literal["rope", "learned_absolute", "none"] = "rope"
    rotary_base: float = 10000.0
    rotary_percent: float = 1.0
    rotary_interleaved: bool = False
    seq_len_interpolation_factor: float | None = None
    rope_scaling: RopeScaling | None = None
    sliding_window: int | None = None  # keys that a query sees, itself included

    num_moe_experts: int | None = None  # in every layer
    moe_router_topk: int = 2
    moe_router_pre_softmax: bool = False  # True leaves the chosen experts' weights unnormalized

    hybrid_override_pattern: str | None = None  # one symbol a layer; None is a plain transformer
    mamba_state_dim: int = 128
    mamba_head_dim: int = 64
    mamba_num_groups: int = 8
    mamba_num_heads: int | None = None  # None makes the mixer twice as wide as the model

    full_attention_layers: tuple[int, ...] = ()  # those that have no window
    layers_without_rope: tuple[int, ...] = ()
    local_rotary_base: float | None = None  # in windowed layers, which then have no scaling
    softmax_scale: float | None = None  # None is kv_channels ** -0.5
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    scales_embedding: bool = False  # by the root of hidden_size
    post_norms: bool = False  # on the output of each attention and MLP
    moe_shared_expert_intermediate_size: int | None = None  # it has a gate

    def __post_init__(self) -> None:
        self._set(**{name: tuple(sorted(set(getattr(self, name)))) for name in BY_LAYER})
        if self.add_bias_linear:
            self._set(add_qkv_bias=True)
        if not self.has(ATTENTION):
            groups = self.mamba_num_groups  # Megatron wants a head count that divides as the mixer does
            self._set(num_attention_heads=groups, num_query_groups=groups, kv_channels=self.mamba_head_dim)
            self._set(add_qkv_bias=self.add_bias_linear)
            self._reset("qk_layernorm", "sliding_window", "softmax_scale", "attn_logit_softcapping")
            if self.position_embedding_type == "rope":
                self._set(position_embedding_type="none")
        if not self.has(MLP):
            self._set(ffn_hidden_size=4 * self.hidden_size, activation="gelu", gated_linear_unit=False)
        if not self.has(MAMBA):
            self._reset(*_MAMBA_FIELDS)
        elif self.mamba_num_heads is None and self.mamba_head_dim > 0:
            self._set(mamba_num_heads=2 * self.hidden_size // self.mamba_head_dim)
        if self.position_embedding_type != "rope":
            self._reset(*_ROPE_FIELDS)
        if self.num_moe_experts is None:
            self._reset("moe_router_topk", "moe_router_pre_softmax", "moe_shared_expert_intermediate_size")
        if self.sliding_window is None or len(self.full_attention_layers) == self.num_layers:
            self._reset("sliding_window", "full_attention_layers", "local_rotary_base")
        if self.local_rotary_base == self.rotary_base and not (self.rope_scaling or self.seq_len_interpolation_factor):
            self._reset("local_rotary_base")
        if self.kv_channels > 0 and self.softmax_scale == self.kv_channels**-0.5:
            self._reset("softmax_scale")

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _reset(self, *names: str) -> None:
        self._set(**{name: getattr(Architecture, name) for name in names})

    @property
    def is_native(self) -> bool:
        """Whether the fields describe it in full, so that Megatron-Core can run it and every format can hold it."""
        return self.backend == Architecture.backend

    @property
    def num_experts(self) -> int:
        return self.num_moe_experts or 0

    def blocks(self, layer: int) -> str:
        """What a layer holds: attention and an MLP, or its one symbol of the hybrid pattern."""
        return self.hybrid_override_pattern[layer] if self.hybrid_override_pattern else ATTENTION + MLP

    def window(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

    @property
    def short_length(self) -> int:
        """The positions within which it rotates in one way. Beyond those, LongRoPE changes its factors."""
        scaling = self.rope_scaling
        return scaling.original_length if isinstance(scaling, LongRopeScaling) else self.max_positions

    @property
    def prunable_axes(self) -> tuple[str, ...]:
        across = () if self.has(MAMBA) else ("hidden_size", "num_attention_heads", "num_query_groups")
        return ("num_layers", *across, *["ffn_hidden_size"] * self.has(MLP), *["num_experts"] * bool(self.num_experts))

    @property
    def expert_groups(self) -> int:
        """Of equal size, where a router picks groups before it picks experts."""
        return 1

    @property
    def fewest_experts(self) -> int:
        return self.moe_router_topk

    def can_keep(self, layers: Sequence[int]) -> bool:
        """A Mamba stack keeps a layer of each kind, as its other settings would change without one."""
        return {*map(self.blocks, layers)} == {*map(self.blocks, range(self.num_layers))}

    def resized(self, layers: Sequence[int], **sizes: int) -> "Architecture":
        """Of these layers alone, each of the kind that it was, and with these sizes of `prunable_axes`."""
        changes: dict[str, Any] = {
            name: tuple(new for new, old in enumerate(layers) if old in getattr(self, name)) for name in BY_LAYER
        }
        if pattern := self.hybrid_override_pattern:
            changes["hybrid_override_pattern"] = "".join(pattern[layer] for layer in layers)
        changes["num_moe_experts"] = sizes.pop("num_experts", self.num_experts) or None
        changes.update(sizes, num_layers=len(layers))
        return replace(self, **changes)

    def has(self, block: str) -> bool:
        return block in (self.hybrid_override_pattern or ATTENTION + MLP)

    def problems(self) -> Iterator[str]:
        """Why no such model can exist."""
        numbers = {field.name: getattr(self, field.name) for field in fields(self)}
        if wrong := [name for name, value in numbers.items() if type(value) in (int, float) and not value > 0]:
            yield from (f"{name} is {numbers[name]}, and must be positive." for name in wrong)
            return
        yield from (f"{name} is {size}. {why}" for name, size in numbers.items() if (why := over_limit(name, size)))
        yield from filter(None, [too_many_experts(self.num_layers * self.num_experts)])
        if self.position_embedding_type == "learned_absolute" and self.max_positions > _LEARNED_POSITIONS:
            yield f"max_positions is {self.max_positions}, over the limit of {_LEARNED_POSITIONS:,} learned positions."
        if self.num_attention_heads % self.num_query_groups:
            yield f"num_query_groups ({self.num_query_groups}) must divide the {self.num_attention_heads} heads."
        for name in (name for name in BY_LAYER if not all(0 <= each < self.num_layers for each in getattr(self, name))):
            yield f"{name} is {list(getattr(self, name))}, and the layers are numbered 0 to {self.num_layers - 1}."
        if self.rope_scaling:
            yield from self._scaling_problems(self.rope_scaling)
        if self.num_moe_experts and self.post_norms:
            yield "A mixture of experts can't have post_norms."
        if self.moe_shared_expert_intermediate_size and self.add_bias_linear:
            yield "A shared expert can't have biases (add_bias_linear)."
        if self.rotary_percent > 1:
            yield f"rotary_percent is {self.rotary_percent}, and must be a fraction of at most 1."
        if self.num_moe_experts and self.moe_router_topk > self.num_moe_experts:
            yield f"moe_router_topk ({self.moe_router_topk}) is more than the {self.num_moe_experts} experts."
        if (pattern := self.hybrid_override_pattern) is not None:
            if len(pattern) != self.num_layers or set(pattern) - {MAMBA, ATTENTION, MLP}:
                yield f"hybrid_override_pattern {pattern!r:.200} needs M, * or - for each of {self.num_layers} layers."
            if self.num_moe_experts:
                yield "A hybrid stack (hybrid_override_pattern) can't have experts (num_moe_experts)."
        if self.mamba_num_heads and self.mamba_num_heads % self.mamba_num_groups:
            yield f"mamba_num_groups ({self.mamba_num_groups}) must divide the {self.mamba_num_heads} Mamba heads."

    def _scaling_problems(self, scaling: RopeScaling) -> Iterator[str]:
        pairs = -(-int(self.kv_channels * self.rotary_percent) // 2)
        for name, value in vars(scaling).items():
            numbers = value if isinstance(value, tuple) else (value,)
            if name != "truncate" and not all(type(each) in (int, float) and each > 0 for each in numbers):
                yield f"rope_scaling.{name} is {value!r:.80}, and must be positive."
            elif isinstance(value, tuple) and len(value) != pairs:
                yield f"rope_scaling.{name} has {len(value)} numbers, for {pairs} pairs of rotated channels."
        if self.rotary_base == 1:
            yield "rotary_base is 1, which gives all channels the same rate and leaves rope_scaling nothing to stretch."


def with_no_layers(**sizes: Any) -> Architecture:
    """For code that reads only these `sizes` of a model, and builds nothing from it."""
    least: dict[str, Any] = dict.fromkeys(
        ("num_layers", "ffn_hidden_size", "num_attention_heads", "num_query_groups"), 1
    )
    return Architecture(**least | sizes, kv_channels=2)


def real_tokens(in_tokenizer: int | None, embedding_rows: Iterable[int]) -> int:
    """How many tokens the tokenizer and all the models share. A model's further rows are padding."""
    return min(filter(None, [in_tokenizer, *embedding_rows]))


def over_limit(key: str, value: object) -> str | None:
    """A sentence for the user, if the value is too large."""
    if key in _LIMITS and isinstance(value, int) and value > _LIMITS[key]:
        return f"That is over the limit of {_LIMITS[key]:,}. Correct it."
    return None


def too_many_experts(in_all_layers: int) -> str | None:
    if in_all_layers > _EXPERTS_IN_ALL_LAYERS:
        return f"The layers hold {in_all_layers:,} experts in all, over the limit of {_EXPERTS_IN_ALL_LAYERS:,}."
    return None
