"""Writing checkpoints, so that the newest one under its real name is always whole."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import lightning.pytorch as pl
from torch.distributed.checkpoint.api import CheckpointException

from nemo_kd.errors import RunError
from nemo_kd.files.hashing import checksums_of
from nemo_kd.jobs.train.inputs import TrainingInputs
from nemo_kd.portable.transfers import gathered
from nemo_kd.processes.children import Rank
from nemo_kd.processes.watchdog import made_progress
from nemo_kd.runs.folder import Progress, RunFolder


class Saver:
    def __init__(self, rank: Rank, inputs: TrainingInputs, context: Path) -> None:
        self._rank, self._inputs, self._config = rank, inputs, inputs.config.checkpoint
        self._context, self._last_save = context, time.time()
        self.longest_seconds = 0.0

    def is_due(self, step: int) -> bool:
        config = self._config
        by_step = any(every and step % every == 0 for every in (config.every_n_steps, config.keep_every))
        return by_step or (
            config.every_minutes is not None and time.time() - self._last_save > 60 * config.every_minutes
        )

    def save(self, trainer: pl.Trainer, progress: Progress) -> None:
        self.wait(trainer)
        started, folder = time.time(), self._inputs.folder
        staged = folder.staging(progress.step)

        def commit() -> None:
            # Each rank hashes its own files, which its node still has in memory.
            ranks = gathered(checksums_of(staged, f"weights/__{self._rank.index}_*.distcp"))
            if trainer.is_global_zero:
                folder.commit(progress, self._context, dict(item for each in ranks for item in each.items()))
                self._rank.report(progress)
            self.longest_seconds = max(self.longest_seconds, time.time() - started)

        with self._writing():
            in_background = self._config.async_save
            trainer.save_checkpoint(staged, storage_options={"finalize_fn": commit} if in_background else {})
            if not in_background:
                commit()
        self._last_save = time.time()

    def wait(self, trainer: pl.Trainer, *, blocking: bool = True) -> None:
        if self._config.async_save:
            with self._writing():
                trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=blocking)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        made_progress(saving=True)
        try:
            yield
        except (OSError, RuntimeError, CheckpointException) as error:
            folder = self._inputs.folder
            cause = str(error).strip().splitlines()[-1]
            free = shutil.disk_usage(folder.path).free / 1e9
            raise RunError(
                f"A checkpoint couldn't be written to {folder.path}, where {free:.1f} GB are free: {cause}\n"
                f"{last_whole(folder)}"
            ) from error
        made_progress()


def last_whole(folder: RunFolder) -> str:
    steps = folder.steps()
    return f"The checkpoint of step {steps[-1]} is whole." if steps else "There is no checkpoint yet."
