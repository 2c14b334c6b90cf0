"""A run's metrics and samples: where they go, and which step they show to be the best."""

import json
import math
import os
from collections.abc import Collection, Iterable
from typing import Any

from nemo_kd.config.schema import RunConfig
from nemo_kd.files.privacy import EVERYONE, restrict
from nemo_kd.runs.folder import RunFolder
from nemo_kd.runs.origins import public_settings
from nemo_kd.runs.reading import read_rows, val_name
from nemo_kd.runs.samples import Comparison, SampleAnswers, SampleLog, board_table

# Weights & Biases would also take the command line, the working folder, the host's name and all that a rank prints.
_NOTHING_OF_THE_MACHINE: dict[str, Any] = {
    **dict.fromkeys(("x_disable_meta", "disable_git", "disable_code"), True),
    **{"console": "off", "save_code": False, "x_save_requirements": False, "host": "", "program": "nemo-kd"},
}


class Metrics:
    """On rank 0: `metrics.jsonl` and `samples.jsonl`, and TensorBoard and Weights & Biases as the config asks."""

    def __init__(self, folder: RunFolder, config: RunConfig, first_step: int, mode: int) -> None:
        """`mode` bounds who may read the samples."""
        self._samples = SampleLog(folder.samples, mode)
        self._file = folder.metrics.open("a", encoding="utf-8", buffering=1)
        self._board: Any = None
        self._wandb: Any = None
        if config.log.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(folder.tensorboard, purge_step=first_step + bool(first_step))
            restrict(folder.tensorboard, mode if config.log.samples else EVERYONE)
        if config.log.wandb_project:
            import wandb

            self._wandb = wandb.init(
                project=config.log.wandb_project,
                name=folder.path.name,
                id=folder.state["id"],
                resume="allow",
                dir=folder.path,
                config=public_settings(config, folder.state["origins"]),
                settings=wandb.Settings(**_NOTHING_OF_THE_MACHINE),
            )
            self._wandb.define_metric("*", step_metric="step")

    def write(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row) + "\n")
        numbers = {name: value for name, value in row.items() if name not in ("split", "step")}
        if row["split"] == "val":
            numbers = {val_name(name): value for name, value in numbers.items()}
        for name, value in numbers.items() if self._board else ():
            self._board.add_scalar(name, value, row["step"])
        if self._wandb:
            self._wandb.log(numbers | {"step": row["step"]})

    def write_samples(self, step: int, written: Iterable[SampleAnswers]) -> list[Comparison]:
        """Returns the message for `Console`. Samples hold the user's data, so Weights & Biases gets none."""
        comparisons = self._samples.write(step, written)
        for number, comparison in enumerate(comparisons, 1) if self._board else ():
            self._board.add_text(f"samples/{number}", board_table(comparison), step)
        return comparisons

    def flush(self) -> None:
        os.fsync(self._file.fileno())
        if self._board:
            self._board.flush()

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()


def was_validated(folder: RunFolder, step: int) -> bool:
    return folder.metrics.exists() and step in read_rows(folder.metrics)["val"]


def best_step(folder: RunFolder, among: Collection[int] | None = None) -> int | None:
    """The trained step with the highest `val_score`. Of equals, that with the lowest loss, and then the earliest."""
    faults = _faults(folder, among)
    return min(faults, key=faults.__getitem__, default=None)


def is_out_of_patience(folder: RunFolder, patience: int | None, step: int) -> bool:
    """Whether so many validations up to this step came after the best. To equal its score is not to beat it."""
    faults = [each[0] for each in _faults(folder, range(step + 1)).values()] if patience else []
    return bool(patience and faults and len(faults) - 1 - faults.index(min(faults)) >= patience)


def _faults(folder: RunFolder, among: Collection[int] | None) -> dict[int, tuple[float, ...]]:
    """For the trained steps that can be compared, in order: the negated score, if any, then `val_kl` or `val_lm`."""
    rows = read_rows(folder.metrics)["val"] if folder.metrics.exists() else {}
    rows = {step: row for step, row in sorted(rows.items()) if step and (among is None or step in among)}
    latest = rows[max(rows)] if rows else {}
    measure = "val_kl" if "val_kl" in latest else "val_lm"
    losses: dict[int, tuple[float, ...]] = {
        step: (row[measure],)
        for step, row in rows.items()
        # A resumed run may validate on other data. The student's own answers differ in length anyway.
        if measure in row and (row.get("val_tokens") == latest.get("val_tokens") or "answer_length" in row)
    }
    after = folder.state.get("scored", {}).get("after", 0)
    scored = (step for step, row in rows.items() if step > after and "val_score" in row)
    return {step: (-rows[step]["val_score"], *losses.get(step, [math.inf])) for step in scored} or losses
