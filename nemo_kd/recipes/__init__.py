"""nemo-run recipes: NeMo's `distillation_recipe`, and a function for each preset that `recipe=NAME` offers."""

import functools
from typing import Any

from nemo_kd.config.groups import group_options
from nemo_kd.recipes.distillation import distillation_recipe
from nemo_kd.recipes.presets import preset

_PRESETS = group_options(None)["recipe"]

__all__ = ["distillation_recipe"]
__all__ += _PRESETS


def __getattr__(name: str) -> Any:
    if name not in _PRESETS:
        raise AttributeError(f"nemo_kd.recipes has no {name!r}. It has {', '.join(__all__)}.")
    return functools.partial(preset, name)


def __dir__() -> list[str]:
    return __all__
