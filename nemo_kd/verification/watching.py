"""Noting the answers that a run trains on. Only cases in bf16 import this, as Lightning takes seconds to load."""

from pathlib import Path
from typing import Any

import lightning.pytorch as pl


class NoteAnswers(pl.Callback):
    """Writes a line for each loss token: the step, and its example's ids up to and with that token."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        self._step, self._file = trainer.global_step + 1, self._folder / f"sampled_{trainer.global_rank}.txt"

    def on_megatron_microbatch_start(self, step: Any, batch: Any, **_: object) -> None:
        tokens, positions, labels = (batch.columns[name].tolist() for name in ("tokens", "position_ids", "labels"))
        for row, at in () if step.forward_only else batch.columns["loss_mask"].nonzero().tolist():
            with self._file.open("a") as file:
                print(self._step, [*tokens[row][at - positions[row][at] : at + 1], labels[row][at]], file=file)
