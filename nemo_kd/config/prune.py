"""The `student.prune.*` keys."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import PositiveInt

from nemo_kd.architecture import Architecture
from nemo_kd.config.section import Section
from nemo_kd.errors import UserError, refuse

WIDTH_AXES = ("hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups")
AXES = ("num_layers", *WIDTH_AXES)


class PruneConfig(Section):
    num_layers: PositiveInt | None = None
    """Layers to keep."""
    hidden_size: PositiveInt | None = None
    """Hidden channels to keep."""
    ffn_hidden_size: PositiveInt | None = None
    """MLP neurons to keep in each layer."""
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

    def problems(self) -> Iterator[str]:
        for key, axes in (("depth_tokens", AXES[:1]), ("width_tokens", WIDTH_AXES)):
            value = getattr(self, key)
            if value != type(self).model_fields[key].default and not any(getattr(self, axis) for axis in axes):
                wanted = " or ".join(f"student.prune.{axis}" for axis in axes)
                yield f"student.prune.{key}={value} has no effect by itself. Remove it, or set {wanted}."

    def pruned_architecture(self, arch: Architecture) -> Architecture:
        """What `arch` becomes. Raises `UserError` for sizes that can't be cut from it."""
        if not self.requested:
            return arch
        if arch.num_moe_experts or arch.hybrid_override_pattern:
            raise UserError(
                "Only dense transformers can be pruned, and this model has experts or Mamba layers. "
                "Distil into a smaller model of the family instead (student.path)."
            )
        sizes = {axis: size for axis in AXES if (size := getattr(self, axis))}
        refuse(
            f"student.prune.{axis}={size} is more than the source has. Choose at most {getattr(arch, axis)}."
            for axis, size in sizes.items()
            if size > getattr(arch, axis)
        )
        sizes["num_attention_heads"], sizes["num_query_groups"] = self._heads_and_groups(arch)
        return replace(arch, **sizes)

    def _heads_and_groups(self, arch: Architecture) -> tuple[int, int]:
        # A head can only read its own group's keys, so groups never gain heads.
        per_group = arch.num_attention_heads // arch.num_query_groups
        groups = self.num_query_groups or (per_group == 1 and self.num_attention_heads) or arch.num_query_groups
        heads = self.num_attention_heads or groups * per_group
        if heads % groups or heads > groups * per_group:
            possible = ", ".join(str(groups * count) for count in range(1, per_group + 1))
            raise UserError(
                f"student.prune.num_attention_heads={heads} doesn't fit {groups} query group(s): each keeps the same "
                f"number of its {per_group} head(s). Choose from {possible}, or change student.prune.num_query_groups."
            )
        return heads, groups
