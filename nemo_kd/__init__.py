"""Distil a large language model into a smaller one. Importing this package loads nothing heavy and patches nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_kd import losses, recipes
    from nemo_kd.commands.from_python import run
    from nemo_kd.distillation.api import distill, teacher_provider
    from nemo_kd.distillation.model import DistillationGPTModel
    from nemo_kd.errors import UserError

__version__ = "0.2.0"
__all__ = ["DistillationGPTModel", "UserError", "distill", "losses", "recipes", "run", "teacher_provider"]

_HOMES = {
    "run": "nemo_kd.commands.from_python",
    "UserError": "nemo_kd.errors",
    "distill": "nemo_kd.distillation.api",
    "DistillationGPTModel": "nemo_kd.distillation.model",
    "teacher_provider": "nemo_kd.distillation.api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nemo_kd' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    return importlib.import_module(f"nemo_kd.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
