"""Reading each new checkpoint back, and only then deleting old ones, while the ranks train on."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import RunError
from nemo_kd.runs.folder import RunFolder
from nemo_kd.runs.metrics import best_step


def retention_of(config: RunConfig) -> dict[str, Any]:
    """Each checkpoint stores the rules that it was saved under, so that a job with others doesn't delete it."""
    return config.checkpoint.model_dump(include={"keep", "keep_every"}) | {"best": config.export.step == "best"}


class Retention:
    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        self._folder, self._rules = folder, retention_of(config)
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
        folder = self._folder
        try:
            folder.note(has_saved=True)
            while steps := folder.steps():
                rules = {step: [self._rules, folder.retention(step)] for step in steps}
                best = best_step(folder, [step for step in steps if any(each.get("best") for each in rules[step])])
                unwanted = [
                    step
                    for newer, step in enumerate(reversed(steps))
                    if step != best and not any(_keeps(each, step, newer) for each in rules[step])
                    if not folder.holds_other_files(step)
                ]
                # The one before the newest is the fallback, so nothing is deleted in its favour unless it is good too.
                count = min(self._rules["keep"], 2 if unwanted else 1)
                relied_on = {*steps[-count:], *([best] if best and unwanted else [])}
                if not any(map(folder.set_aside_if_damaged, sorted(relied_on))):
                    return folder.delete(unwanted)
        except OSError as error:
            raise RunError(f"The checkpoints in {folder.path} can't be checked or deleted: {error}") from error


def _keeps(rules: dict[str, Any], step: int, newer: int) -> bool:
    return newer < rules.get("keep", 0) or bool(rules.get("keep_every") and step % rules["keep_every"] == 0)
