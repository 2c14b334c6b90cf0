"""The `student.prune.*` keys, and the shapes that a budget of parameters allows."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt, field_validator
from pydantic_core import PydanticCustomError

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.families import loads_in_both
from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.config.keys import Section, Trait
from nemo_kd.errors import Problem, UserError, invalid, refuse, unused

WIDTH_AXES = ("hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "num_experts")
AXES = ("num_layers", *WIDTH_AXES)
# A comma must set thousands apart in a count with no unit, since "1,500B" could be either of two.
_COUNT = re.compile(r"(\d{1,3}(?:,\d{3})+$|\d[\d_]{0,20}(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbt])?", re.IGNORECASE)
_SHARE = r"^(100|\d?\d)(\.\d{1,9})?%$"
_Share = Annotated[str, Field(pattern=_SHARE)]
_INSTEAD = "Distil into a smaller model of the family instead (student.path)."
LEAST_SHARE = 0.9  # of the budget, that a student has


class PruneConfig(Section):
    num_layers: PositiveInt | None = None
    """Layers to keep. Default: all."""
    hidden_size: PositiveInt | None = None
    """Hidden channels to keep. Default: all."""
    ffn_hidden_size: PositiveInt | None = None
    """Neurons to keep in each MLP, or in each expert. Default: all."""
    num_attention_heads: PositiveInt | None = None
    """Attention heads to keep in each layer. Default: all the heads of the kept groups."""
    num_query_groups: PositiveInt | None = None
    """KV groups (GQA) to keep in each layer. Default: all, or one for each kept head if the source has that."""
    num_experts: PositiveInt | None = None
    """Experts to keep in each layer. Default: all."""
    parameters: Annotated[PositiveInt | _Share | None, Trait.PUBLIC] = None
    """A budget, such as `100M`, `4B` or `45%`. The sizes that aren't given are searched, for 90% to 100% of it."""
    refit: bool = True
    """After cutting, refit the kept weights to the source's activations."""
    depth_tokens: PositiveInt = 256
    """Calibration tokens for choosing layers. The search runs the model many times over them."""
    width_tokens: PositiveInt = 16384
    """Calibration tokens for choosing channels, neurons, heads and experts. The model runs once over them."""
    refit_tokens: int | None = Field(default=None, ge=16)
    """Tokens to refit on. The source generates a quarter. Default: 16 for each of a layer's neurons, up to 65,536."""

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
        return self.refit_tokens or min(
            16 * (source.ffn_hidden_size or 4 * source.hidden_size) * (source.num_experts or 1), 2**16
        )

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

    def pruned_architecture(self, arch: Architecture, layers: Sequence[int] | None = None) -> Architecture:
        """What `arch` becomes with these `layers`, or else with its first ones. Refuses sizes that it can't have."""
        if not self.requested:
            return arch
        sizes = {axis: size for axis in AXES if (size := getattr(self, axis))}
        refuse(problem for axis, size in sizes.items() for problem in self._size_problems(arch, axis, size))
        if not arch.prunable_axes:
            raise UserError(f"No list of layers was found in this model, so it can't be pruned. {_INSTEAD}")
        if "num_attention_heads" in arch.prunable_axes:
            sizes["num_attention_heads"], sizes["num_query_groups"] = self._heads_and_groups(arch)
        depth = sizes.pop("num_layers", arch.num_layers)
        try:
            return arch.resized(layers or range(depth), **sizes)
        except UserError:  # Gemma 4 must end in a layer of a certain kind
            return arch.resized(layers or [*range(depth - 1), arch.num_layers - 1], **sizes)

    def _size_problems(self, arch: Architecture, axis: str, size: int) -> Iterator[Problem]:
        key, groups = self.key(axis), arch.expert_groups if axis == "num_experts" else 1
        if axis not in arch.prunable_axes:
            others = ", ".join(map(self.key, arch.prunable_axes))
            yield invalid(
                key, size, "can't be cut in this model. " + (f"Choose from {others}." if others else _INSTEAD)
            )
        elif size > getattr(arch, axis):
            yield invalid(key, size, f"is more than the source has. Choose at most {getattr(arch, axis)}.")
        elif axis == "num_experts" and (size < arch.fewest_experts or size % groups):
            multiple = f", in a multiple of its {groups} groups" * (groups > 1)
            yield invalid(key, size, f"doesn't suit the router. Keep at least {arch.fewest_experts}{multiple}.")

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


class _Way(NamedTuple):
    """To shrink a model by a factor, each axis shrinks by this power of it."""

    num_layers: float = 0
    hidden_size: float = 0
    ffn_hidden_size: float = 0
    num_query_groups: float = 0
    num_experts: float = 0


_WAYS = (
    _Way(num_experts=1),
    _Way(ffn_hidden_size=1, num_experts=1),
    _Way(num_layers=1),
    _Way(hidden_size=1, ffn_hidden_size=1),
    _Way(ffn_hidden_size=1),
    _Way(num_layers=1, ffn_hidden_size=1),
    _Way(num_layers=1, hidden_size=0.5, ffn_hidden_size=1),
    _Way(num_layers=1, hidden_size=1, ffn_hidden_size=1, num_query_groups=1, num_experts=1),
)


def candidate_cuts(
    config: PruneConfig, source: Architecture, fits_layout: Callable[[Architecture], bool] = lambda _: True
) -> list[PruneConfig]:
    """With no budget, the config itself. With one, a cut for each way to meet it that servers load."""
    config.pruned_architecture(source)  # refuses what no budget can mend
    if not (budget := config.budget(source)):
        return [config]

    def is_usable(shape: Architecture) -> bool:
        return fits_layout(shape) and (loads_in_both(shape) or not loads_in_both(source))

    def first_within(cuts: list[PruneConfig]) -> PruneConfig | None:
        """They get ever smaller. Bisecting matters where `transformers` has to build each shape to count it."""
        start = bisect.bisect_left(cuts, True, key=lambda cut: _count(cut, source) <= budget)
        return next(
            (cut for cut in cuts[start:] if _count(cut, source) and is_usable(cut.pruned_architecture(source))), None
        )

    cuts = {}
    for way in _WAYS:
        if not (cut := first_within(list(_shrinking(config, source, way)))):
            continue
        if not config.ffn_hidden_size and "ffn_hidden_size" in source.prunable_axes:  # the MLPs take what is left
            whole, unit = source.ffn_hidden_size, _unit(source.ffn_hidden_size)
            widths = [whole, *range(whole // unit * unit, cut.ffn_hidden_size or whole, -unit)]
            cut = first_within([cut.model_copy(update={"ffn_hidden_size": each}) for each in widths]) or cut
        if _count(cut, source) >= LEAST_SHARE * budget:
            cuts[cut.pruned_architecture(source)] = cut
    if not cuts:
        raise UserError(invalid(config.key("parameters"), f"{budget:,}", _why_none(config, source, budget)))
    return list(cuts.values())


def _count(cut: PruneConfig, source: Architecture) -> int:
    """0 for a shape that the family can't have."""
    try:
        return parameter_count(cut.pruned_architecture(source))
    except UserError:
        return 0


def _shrinking(config: PruneConfig, source: Architecture, way: _Way) -> Iterator[PruneConfig]:
    """Ever smaller cuts, along the axes that the user left open. Heads go with their groups."""
    free = {axis for axis in source.prunable_axes if not getattr(config, axis)}
    free -= {"num_query_groups"} if config.num_attention_heads else set()
    last = None
    for percent in range(100, 0, -1):
        powers = ((axis, power) for axis, power in way._asdict().items() if power and axis in free)
        if (sizes := {axis: _rounded(source, axis, (percent / 100) ** power) for axis, power in powers}) != last:
            yield config.model_copy(update=(last := sizes))


def _rounded(source: Architecture, axis: str, share: float) -> int:
    whole = getattr(source, axis)
    unit = least = _unit(whole) if axis.endswith("hidden_size") else 1
    if axis == "num_experts":
        unit, least = source.expert_groups, source.fewest_experts
    return whole if share == 1 else min(max(round(whole * share / unit) * unit, least), whole)


def _unit(whole: int) -> int:
    """Fast and quantized kernels want widths that are multiples of 64 or 128."""
    return min(128 if whole >= 2048 else 64, 2 ** max(whole.bit_length() - 4, 0))


def _why_none(config: PruneConfig, source: Architecture, budget: int) -> str:
    largest = parameter_count(config.pruned_architecture(source))
    smallest = next(filter(None, (_count(cut, source) for cut in [*_shrinking(config, source, _WAYS[-1])][::-1])), 0)
    given = " with the sizes that are given" * any(getattr(config, axis) for axis in AXES)
    if largest < LEAST_SHARE * budget:
        return f"is more than the {largest:,} that the source has{given}. Lower it."
    if smallest > budget:
        return f"is less than the {smallest:,} of the smallest cut{given}. Raise it."
    return (
        f"is met by no shape{given} that has {LEAST_SHARE:.0%} to 100% of it, loads in transformers and suits the "
        "layout. Change the budget, or give the sizes in its place."
    )
