"""A user's Lightning callbacks, on a rank of `train`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import lightning.pytorch as pl
import torch

_SET_BY_LIGHTNING = ("log", "log_dict")


class UsersCallbacks:
    def __init__(self, pickled: bytes | None) -> None:
        self.all: list[pl.Callback] = cloudpickle.loads(pickled) if pickled else []  # made by this job's caller

    @contextlib.contextmanager
    def validating(self, trainer: pl.Trainer) -> Iterator[dict[str, float]]:
        """Lightning's own validation loop doesn't run, so its hooks are called here. Yields the metrics to fill."""
        metrics: dict[str, float] = {}
        self._call(trainer, "on_validation_start", "on_validation_epoch_start")
        yield metrics
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        self._call(trainer, "on_validation_epoch_end", "on_validation_end")

    def attributes(self) -> list[dict[str, bytes | None]]:
        """Each callback's, for its original to take on. `None` stands for one that can't leave this process."""
        return [_pickled(vars(callback)) for callback in self.all]

    def _call(self, trainer: pl.Trainer, *hooks: str) -> None:
        for hook in hooks:
            for callback in self.all:
                getattr(callback, hook)(trainer, trainer.lightning_module)


def _pickled(attributes: Mapping[str, Any]) -> dict[str, bytes | None]:
    pickled: dict[str, bytes | None] = {name: None for name in attributes if name not in _SET_BY_LIGHTNING}
    for name in pickled:
        with contextlib.suppress(Exception):
            pickled[name] = cloudpickle.dumps(attributes[name])
    return pickled
