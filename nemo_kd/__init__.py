"""Distil a large language model into a smaller one. Importing this package loads nothing heavy and patches nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_kd import losses, recipes
    from nemo_kd.training.api import distill
    from nemo_kd.training.loading import teacher_provider
    from nemo_kd.training.model import DistillationGPTModel

__all__ = ["DistillationGPTModel", "distill", "losses", "recipes", "teacher_provider"]

_HOMES = {
    "distill": "nemo_kd.training.api",
    "DistillationGPTModel": "nemo_kd.training.model",
    "teacher_provider": "nemo_kd.training.loading",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nemo_kd' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    return importlib.import_module(f"nemo_kd.{name}")
