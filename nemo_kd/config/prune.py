"""The `student.prune.*` keys."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from pydantic import PositiveInt

from nemo_kd.architecture import Architecture
from nemo_kd.config.section import Section
from nemo_kd.errors import Problem, UserError, invalid, refuse

WIDTH_AXES = ("hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups")
AXES = ("num_layers", *WIDTH_AXES)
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
    depth_tokens: PositiveInt = 256
    """Calibration tokens for choosing layers. The search runs the model many times over them."""
    width_tokens: PositiveInt = 16384
    """Calibration tokens for choosing channels, neurons, heads and groups. The model runs once over them."""

    @property
    def requested(self) -> bool:
        return any(getattr(self, axis) for axis in AXES)

    @staticmethod
    def key(name: str) -> str:
        """How the user spells a field."""
        return f"student.prune.{name}"

    def problems(self) -> Iterator[Problem]:
        for name, axes in (("depth_tokens", AXES[:1]), ("width_tokens", WIDTH_AXES)):
            value = getattr(self, name)
            if value != type(self).model_fields[name].default and not any(getattr(self, axis) for axis in axes):
                wanted = " or ".join(map(self.key, axes))
                yield invalid(self.key(name), value, f"has no effect by itself. Remove it, or set {wanted}.")

    def pruned_architecture(self, arch: Architecture, layers: Sequence[int] | None = None) -> Architecture:
        """What `arch` becomes if it keeps `layers`, by default its first. Refuses sizes that can't be cut from it."""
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
        return replace(arch.with_layers(layers or range(self.num_layers or arch.num_layers)), **sizes)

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
