"""Reading each new checkpoint back, and only then deleting old ones, while the ranks train on."""

from concurrent.futures import Future, ThreadPoolExecutor

from nemo_kd.config.schema import CheckpointConfig
from nemo_kd.errors import RunError
from nemo_kd.runs.best import best_step
from nemo_kd.runs.folder import RunFolder


class Retention:
    def __init__(self, folder: RunFolder, config: CheckpointConfig, *, keeps_best: bool = False) -> None:
        self._folder, self._config, self._keeps_best = folder, config, keeps_best
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[None] | None = None

    def after_save(self) -> None:
        # One pass deals with all that was saved before it, so one that is still waiting is dropped.
        if self._latest and not self._latest.cancel() and self._latest.done():
            self._latest.result()
        self._latest = self._thread.submit(self._thin_out)

    def close(self) -> None:
        self._thread.shutdown()
        if self._latest:
            self._latest.result()

    def _thin_out(self) -> None:
        folder, keep, every = self._folder, self._config.keep, self._config.keep_every
        try:
            folder.note(has_saved=True)
            while steps := folder.steps():
                best = best_step(folder, steps) if self._keeps_best else None
                unwanted = [step for step in steps[:-keep] if step != best and (not every or step % every)]
                # The one before the newest is the fallback, so nothing is deleted in its favour unless it is good too.
                relied_on = {*steps[-min(keep, 2 if unwanted else 1) :], *([best] if best and unwanted else [])}
                if not any(map(folder.set_aside_if_damaged, sorted(relied_on))):
                    return folder.delete(unwanted)
        except OSError as error:
            raise RunError(f"The checkpoints in {folder.path} can't be checked or deleted: {error}") from error
