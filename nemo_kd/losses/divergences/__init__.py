"""Divergences between the teacher's distribution t and the student's s, each a sum over vocabulary entries.

Each file defines one, and its name is what `loss=NAME` takes.
"""

import importlib

from nemo_kd.losses.divergences._base import Divergence


def divergence_class(name: str) -> type[Divergence]:
    module = importlib.import_module(f"{__name__}.{name}")
    classes = (each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Divergence))
    (found,) = (each for each in classes if each.__module__ == module.__name__)
    return found
