"""The `student.prune.*` keys."""

import re
from collections.abc import Iterator
from dataclasses import fields, replace
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field, PositiveInt, field_validator
from pydantic_core import PydanticCustomError

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.costs import parameter_count
from nemo_kd.config.section import Section
from nemo_kd.config.traits import Trait
from nemo_kd.errors import Problem, UserError, invalid, refuse, unused

WIDTH_AXES = ("hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups")
AXES = ("num_layers", *WIDTH_AXES)
# A comma must set thousands apart in a count with no unit, since "1,500B" could be either of two.
_COUNT = re.compile(r"(\d{1,3}(?:,\d{3})+$|\d[\d_]{0,20}(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbt])?", re.IGNORECASE)
_SHARE = r"^(100|\d?\d)(\.\d{1,9})?%$"
_Share = Annotated[str, Field(pattern=_SHARE)]
# The settings that `pruning/forward.py` computes. A model that has any other is refused.
_UNDERSTOOD = (
    *(*AXES, "kv_channels", "vocab_size", "max_positions", "share_embeddings_and_output_weights", "sliding_window"),
    *("normalization", "layernorm_epsilon", "layernorm_zero_centered_gamma", "qk_layernorm", "activation"),
    *("gated_linear_unit", "add_bias_linear", "add_qkv_bias", "position_embedding_type", "rope_scaling"),
    *("rotary_base", "rotary_percent", "rotary_interleaved", "seq_len_interpolation_factor"),
    *("full_attention_layers", "layers_without_rope", "local_rotary_base", "softmax_scale", "scales_embedding"),
    *("attn_logit_softcapping", "final_logit_softcapping", "post_norms"),
)


class PruneConfig(Section):
    num_layers: PositiveInt | None = None
    """Layers to keep. Default: all."""
    hidden_size: PositiveInt | None = None
    """Hidden channels to keep. Default: all."""
    ffn_hidden_size: PositiveInt | None = None
    """MLP neurons to keep in each layer. Default: all."""
    num_attention_heads: PositiveInt | None = None
    """Attention heads to keep in each layer. Default: all the heads of the kept groups."""
    num_query_groups: PositiveInt | None = None
    """Key-value groups to keep in each layer. Default: all, or one for each kept head if the source has that."""
    parameters: Annotated[PositiveInt | _Share | None, Trait.PUBLIC] = None
    """A budget, such as `100M`, `4B` or `45%`. The sizes that aren't given are searched, for 90% to 100% of it."""
    refit: bool = True
    """After cutting, refit the kept weights to the source's activations."""
    depth_tokens: PositiveInt = 256
    """Calibration tokens for choosing layers. The search runs the model many times over them."""
    width_tokens: PositiveInt = 16384
    """Calibration tokens for choosing channels, neurons, heads and groups. The model runs once over them."""
    refit_tokens: int | None = Field(default=None, ge=16)
    """Tokens to refit on, half of them written by the source. Default: 32 for each neuron of an MLP, at most 65,536."""

    @field_validator("parameters", mode="before")
    @classmethod
    def _with_a_unit(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if re.match(_SHARE, share := value.replace(" ", "")) and 0 < float(share[:-1]) <= 100:
            return share
        if not (match := _COUNT.fullmatch(value.strip())):
            raise PydanticCustomError(
                "count", "input should be a count, such as 100M or 1.5B, or a share of up to 100%"
            )
        return int(Decimal(re.sub("[,_]", "", match[1])) * 1000 ** " kmbt".index((match[2] or " ").lower()))

    @property
    def requested(self) -> bool:
        return any(getattr(self, name) for name in (*AXES, "parameters"))

    def budget(self, source: Architecture) -> int | None:
        if isinstance(self.parameters, str):
            return max(int(Decimal(self.parameters[:-1]) * parameter_count(source) / 100), 1)
        return self.parameters

    def tokens_to_refit(self, source: Architecture) -> int:
        return self.refit_tokens or min(32 * source.ffn_hidden_size, 2**16)

    @staticmethod
    def key(name: str) -> str:
        """How the user spells a field."""
        return f"student.prune.{name}"

    def problems(self) -> Iterator[Problem]:
        if self.refit_tokens and not self.refit:
            yield unused(self.key("refit_tokens"), "without a refit. Remove it.")
        needs = {"depth_tokens": AXES[:1], "width_tokens": WIDTH_AXES, "refit": AXES, "refit_tokens": AXES}
        for name, axes in needs.items():
            value, axes = getattr(self, name), (*axes, "parameters")
            if value != type(self).model_fields[name].default and not any(getattr(self, axis) for axis in axes):
                way_out = f"Remove it, or set {' or '.join(map(self.key, axes))}."
                yield Problem(self.key(name), "unused", f"{self.key(name)}={value} has no effect by itself. {way_out}")

    def pruned_architecture(self, arch: Architecture) -> Architecture:
        """What `arch` becomes at the given sizes, if it keeps its first layers. Refuses sizes that it can't have."""
        if not self.requested:
            return arch
        stated = (field.name for field in fields(arch) if getattr(arch, field.name) != field.default)
        if others := [name for name in stated if name not in _UNDERSTOOD]:
            raise UserError(
                f"Only dense transformers can be pruned, and pruning doesn't understand this model's {others[0]}. "
                "Distil into a smaller model of the family instead (student.path)."
            )
        sizes = {axis: size for axis in AXES if (size := getattr(self, axis))}
        refuse(
            invalid(self.key(axis), size, f"is more than the source has. Choose at most {getattr(arch, axis)}.")
            for axis, size in sizes.items()
            if size > getattr(arch, axis)
        )
        sizes["num_attention_heads"], sizes["num_query_groups"] = self._heads_and_groups(arch)
        return replace(arch.with_layers(range(self.num_layers or arch.num_layers)), **sizes)

    def _heads_and_groups(self, arch: Architecture) -> tuple[int, int]:
        # A head can only read its own group's keys, so groups never gain heads.
        per_group = arch.num_attention_heads // arch.num_query_groups
        groups = self.num_query_groups or (per_group == 1 and self.num_attention_heads) or arch.num_query_groups
        heads = self.num_attention_heads or groups * per_group
        if heads % groups or heads > groups * per_group:
            possible = ", ".join(str(groups * count) for count in range(1, per_group + 1))
            reason = f"doesn't fit {groups} query group(s): each keeps the same number of its {per_group} head(s)."
            way_out = f"Choose from {possible}, or change {self.key('num_query_groups')}."
            raise UserError(invalid(self.key("num_attention_heads"), heads, f"{reason} {way_out}"))
        return heads, groups
