"""The shapes that a budget of parameters allows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.costs import parameter_count
from nemo_kd.architecture.families import loads_in_both
from nemo_kd.config.prune import AXES, PruneConfig
from nemo_kd.errors import UserError, invalid

LEAST_SHARE = 0.9  # of the budget, that a student has


class _Way(NamedTuple):
    """To shrink a model by a factor, each axis shrinks by this power of it."""

    num_layers: float = 0
    hidden_size: float = 0
    ffn_hidden_size: float = 0
    num_query_groups: float = 0


_WAYS = (
    _Way(num_layers=1),
    _Way(hidden_size=1, ffn_hidden_size=1),
    _Way(ffn_hidden_size=1),
    _Way(num_layers=1, ffn_hidden_size=1),
    _Way(num_layers=1, hidden_size=0.5, ffn_hidden_size=1),
    _Way(num_layers=1, hidden_size=1, ffn_hidden_size=1, num_query_groups=1),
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

    cuts = {}
    for way in _WAYS:
        for cut in _shrinking(config, source, way):
            if parameter_count(shape := cut.pruned_architecture(source)) <= budget and is_usable(shape):
                cut = _widened(cut, source, is_usable) if not config.ffn_hidden_size else cut
                if parameter_count(shape := cut.pruned_architecture(source)) >= LEAST_SHARE * budget:
                    cuts[shape] = cut
                break
    if not cuts:
        raise UserError(invalid(config.key("parameters"), f"{budget:,}", _why_none(config, source, budget)))
    return list(cuts.values())


def _shrinking(config: PruneConfig, source: Architecture, way: _Way) -> Iterator[PruneConfig]:
    """Ever smaller cuts, along the axes that the user left open. Heads go with their groups."""
    given = {axis for axis in AXES if getattr(config, axis)}
    given |= {"num_query_groups"} if config.num_attention_heads else set()
    last = None
    for percent in range(100, 0, -1):
        sizes = {
            axis: _rounded(axis, getattr(source, axis), (percent / 100) ** power)
            for axis, power in way._asdict().items()
            if power and axis not in given
        }
        if sizes != last:
            yield config.model_copy(update=(last := sizes))


def _rounded(axis: str, whole: int, share: float) -> int:
    unit = _unit(whole) if axis.endswith("hidden_size") else 1
    return whole if share == 1 else min(max(round(whole * share / unit), 1) * unit, whole)


def _unit(whole: int) -> int:
    """Fast and quantized kernels want widths that are multiples of 64 or 128."""
    return min(128 if whole >= 2048 else 64, 2 ** max(whole.bit_length() - 4, 0))


def _widened(cut: PruneConfig, source: Architecture, is_usable: Callable[[Architecture], bool]) -> PruneConfig:
    """The MLPs take what is left of the budget."""
    whole = source.ffn_hidden_size
    for neurons in [whole, *range(whole // _unit(whole) * _unit(whole), cut.ffn_hidden_size or whole, -_unit(whole))]:
        wider = cut.model_copy(update={"ffn_hidden_size": neurons})
        if parameter_count(shape := wider.pruned_architecture(source)) <= (cut.budget(source) or 0) and is_usable(
            shape
        ):
            return wider
    return cut


def _why_none(config: PruneConfig, source: Architecture, budget: int) -> str:
    largest = parameter_count(config.pruned_architecture(source))
    smallest = min(parameter_count(cut.pruned_architecture(source)) for cut in _shrinking(config, source, _WAYS[-1]))
    given = " with the sizes that are given" * any(getattr(config, axis) for axis in AXES)
    if largest < LEAST_SHARE * budget:
        return f"is more than the {largest:,} that the source has{given}. Lower it."
    if smallest > budget:
        return f"is less than the {smallest:,} of the smallest cut{given}. Raise it."
    return (
        f"is met by no shape{given} that has {LEAST_SHARE:.0%} to 100% of it, loads in transformers and suits the "
        "layout. Change the budget, or give the sizes in its place."
    )
