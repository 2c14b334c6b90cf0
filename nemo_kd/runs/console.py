"""What the terminal shows of a run: the phase that it is in, its progress, and the results of each validation."""

import shutil
import statistics
import sys
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from tqdm import tqdm

from nemo_kd.files.privacy import is_on_screen
from nemo_kd.runs.samples import Comparison, side_by_side

_LEGEND = (
    "Speeds count the tokens that are in the loss, on all ranks, and so no padding or prompts. MFU is their FLOPs as "
    "a share of what the devices reach in a plain matrix product."
)
_SECONDS_BETWEEN_LINES = 60
_RECENT_STEPS = 50


class Phase(NamedTuple):
    """What a run is doing between training steps."""

    name: str
    done: int = 0
    total: int = 0


ConsoleUpdate = Phase | dict[str, Any] | list[Comparison]


class Console:
    """Keeps one line of status up to date. In a log file, it writes that line once a minute."""

    def __init__(self, first_step: int, max_steps: int, *, is_private: bool = False) -> None:
        """The text of data that `is_private` is shown on a screen, and kept out of a log."""
        self._step, self._max_steps = first_step, max_steps
        self._seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._phase: Phase | None = Phase("Starting the ranks")
        self._since = self._last_line = time.monotonic()
        self._figures = ""
        is_live = is_on_screen()
        self._shows_text = is_live or not is_private
        self._line = tqdm(bar_format="{desc}", dynamic_ncols=True, leave=False, disable=not is_live)
        self._closed, self._drawing = threading.Event(), threading.RLock()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._ticker.start()

    def __call__(self, message: ConsoleUpdate) -> None:
        with self._drawing:
            if isinstance(message, Phase):
                if not self._phase or self._phase.name != message.name:
                    self._since = time.monotonic()
                self._phase = message
            elif isinstance(message, list):
                for comparison in message if self._shows_text else ():
                    self._write(side_by_side(comparison, shutil.get_terminal_size().columns))
            elif message["split"] == "train":
                self._after_step(message)
            else:
                self._write(_validation(message))
            self._draw()

    def close(self) -> None:
        self._closed.set()
        self._ticker.join()
        self._line.close()

    def _after_step(self, row: dict[str, Any]) -> None:
        if is_first := not self._seconds:
            self._write(_LEGEND)
        self._step, self._phase = row["step"], None
        self._seconds.append(row["step_seconds"])
        speed = f"{row['tokens_per_second']:,.0f} tokens/s, MFU {row['share_of_limit']:.0%}"
        speed += (
            f", {row['teacher_wait_seconds']:.1f} s waiting for the teacher" if "teacher_wait_seconds" in row else ""
        )
        self._figures = f"loss {row['loss']:.4f}, {speed}{_answers(row)}"
        if self._step == self._max_steps or (is_first and self._line.disable):
            self._write(self._status())

    def _status(self) -> str:
        if phase := self._phase:
            count = f", batch {phase.done:,} of {phase.total:,}" if phase.total else ""
            when = f" after step {self._step:,}" if self._step else ""
            return f"{phase.name}{when}{count} ({tqdm.format_interval(time.monotonic() - self._since)})"
        # From the steps alone, and without a job's first, which compiles kernels.
        usual = statistics.fmean(list(self._seconds)[1:] or self._seconds)
        left = f", {tqdm.format_interval(usual * (self._max_steps - self._step))} left" * (self._step < self._max_steps)
        return f"Step {self._step:,} of {self._max_steps:,}{left}: {self._figures}"

    def _tick(self) -> None:
        while not self._closed.wait(1):
            with self._drawing:
                self._draw()

    def _draw(self) -> None:
        if not self._line.disable:
            self._line.set_description_str(self._status())
        elif time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._write(self._status())

    def _write(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr)


def _validation(row: dict[str, Any]) -> str:
    """A line for all tokens, and one for each of several teachers."""
    by_teacher: dict[str, dict[str, Any]] = {"": {}}
    for column, value in row.items():
        name, _, teacher = column.partition("/")
        by_teacher.setdefault(teacher, {}).update({name: value} if name.startswith(("val_", "teacher_")) else {})
    lines = [f"Step {row['step']:,}{_figures(by_teacher.pop(''))}{_answers(row)}"]
    return "\n".join([*lines, *(f"  {teacher}{_figures(terms)}" for teacher, terms in by_teacher.items())])


def _figures(terms: dict[str, Any]) -> str:
    tokens = f", on {terms.pop('val_tokens'):,} held-out tokens" if "val_tokens" in terms else ""
    if terms.get("val_kd_logits") == terms.get("val_kl"):
        terms.pop("val_kd_logits", None)
    figures = ", ".join(f"{name} {value:.4f}" for name, value in terms.items())
    return f"{tokens}: {figures or 'no figures'}"


def _answers(row: dict[str, Any]) -> str:
    if "answer_length" not in row:
        return ""
    return f", answers of {row['answer_length']:,.1f} tokens, {row['truncated_share']:.0%} cut off"
