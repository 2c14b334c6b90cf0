"""Noticing that a job hangs, and telling the rank that is stuck from those that wait for it."""

import re
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass

_IN_A_COLLECTIVE = re.compile(r"torch/distributed/(distributed_c10d|c10d_logger)|\.wait\(\)|run_backward\(")
_GRACE_SECONDS = 20.0

_progress, _saving = 0, False


def made_progress(*, saving: bool = False) -> None:
    """Called on a rank whenever it has finished a piece of work. `saving` says that a checkpoint comes next."""
    global _progress, _saving
    _progress, _saving = _progress + 1, saving


@dataclass(frozen=True)
class Pulse:
    """What a thread of each rank reports of the main thread, every few seconds."""

    progress: int = 0
    saving: bool = False
    waits_for_others: bool = False
    where: str = ""

    @classmethod
    def take(cls, device: int) -> "Pulse":
        frame = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=1)[0]
        waits = bool(_IN_A_COLLECTIVE.search(f"{frame.filename} {frame.line}"))
        # NCCL's calls return at once, so a rank that waits shows by the unfinished work on its GPU.
        cuda = sys.modules.get("torch.cuda")
        if cuda and getattr(cuda, "_initialized", False):
            waits |= not cuda.default_stream(device).query()
        return cls(_progress, _saving, waits, f"{frame.filename}, line {frame.lineno}, in {frame.name}")


def pulse_interval(timeout: float) -> float:
    return min(timeout / 20, 2)


class AwakeTime:
    """Seconds, for a loop that asks often. A long gap means that the job was suspended, and hardly counts."""

    def __init__(self) -> None:
        self._seconds, self._asked = 0.0, time.monotonic()

    def now(self) -> float:
        before, self._asked = self._asked, time.monotonic()
        self._seconds += min(self._asked - before, 5)
        return self._seconds


class Watchdog:
    def __init__(self, ranks: Iterable[int], timeout: float) -> None:
        self._timeout = timeout
        self._pulses = dict.fromkeys(ranks, Pulse())
        self._heard, self._moved = dict.fromkeys(self._pulses, 0.0), dict.fromkeys(self._pulses, 0.0)
        self._time = AwakeTime()
        self._clock = self._not_stopping = self._longest_pause = 0.0

    def hear(self, rank: int, pulse: Pulse) -> None:
        if rank not in self._pulses:
            return
        if pulse.progress != (before := self._pulses[rank]).progress:
            if before.progress:  # starting up doesn't count
                self._longest_pause = max(self._longest_pause, self._clock - self._moved[rank])
            self._moved[rank] = self._clock
        self._pulses[rank], self._heard[rank] = pulse, self._clock

    def forget(self, rank: int) -> None:
        del self._pulses[rank]

    def hang(self, *, stopping: bool) -> str | None:
        """What to tell the user, once a rank has stood still for too long. A job that should stop waits less."""
        self._clock = self._time.now()
        if not stopping:
            self._not_stopping = self._clock
        limit, grace = self._timeout, max(_GRACE_SECONDS, 5 * self._longest_pause)
        if self._clock - self._not_stopping > grace and not any(pulse.saving for pulse in self._pulses.values()):
            limit = min(limit, grace)
        idle = {rank: self._clock - self._moved[rank] for rank in self._pulses}
        if (longest := max(idle.values(), default=0)) <= limit:
            return None
        stalled = [rank for rank in idle if idle[rank] > limit / 2]
        silent = [rank for rank in stalled if self._clock - self._heard[rank] > limit / 2]
        stuck = silent or [rank for rank in stalled if not self._pulses[rank].waits_for_others] or stalled
        lines = [
            f"Rank {rank} " + ("doesn't answer." if silent else f"is at {self._pulses[rank].where}.")
            for rank in stuck[:8]
        ]
        cause = "after a request to stop" if limit < self._timeout else "(trainer.timeout_minutes)"
        names = f"Rank {stuck[0]}" + (f" and {len(stuck) - 1} more" if stuck[1:] else "")
        return "\n".join([f"{names} made no progress for {longest:.0f} s {cause}, so the job was ended.", *lines])
