"""Running a function on all of a job's ranks, and ending them together."""

import contextlib
import functools
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_kd.errors import HangError, RunError
from nemo_kd.processes.children import Children, Failure, Order, warm_up
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.secret import Secret
from nemo_kd.processes.team import Team
from nemo_kd.processes.watchdog import Watchdog


@dataclass
class Ranks:
    """One run of `function(rank, *args)` on each rank of `placement`."""

    placement: Placement
    log_dir: Path | None  # for their output; a temporary one is kept only after a failure, whose message names it
    on_gpu: bool
    team: Team | None = None
    timeout: float = float("inf")  # seconds without progress
    variables: dict[str, str] = field(default_factory=dict)
    cache: Path | None = None  # which the arguments point into
    preload: str = "torch"  # the module that ranks on a CPU import once, before they fork
    _children: Children = field(default_factory=Children)

    def warm_up(self) -> None:
        """Have `preload` imported, while this process prepares the arguments."""
        warm_up(self.on_gpu, self.preload)

    def ask_to_stop(self) -> None:
        """The ranks pass it on to those of the other tasks."""
        self._children.ask_to_stop()

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        on_message: Callable[[Any], object] = print,
        remake: Callable[[], tuple[Any, ...]] = tuple,
    ) -> list[Any]:
        """Each rank's result. If a rank fails or hangs, the others are ended, and the first failure is raised.

        A node of the team that doesn't see `cache` calls `remake` for arguments of its own.
        """
        logs = self.log_dir or Path(tempfile.mkdtemp(prefix="nemo_kd_logs_"))
        with contextlib.ExitStack() as stack:
            file = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"  # so that a lone task opens no port
            order = Order(
                placement=self.placement,
                log_dir=logs.absolute(),
                on_gpu=self.on_gpu,
                preload=self.preload,
                timeout=self.timeout,
                variables=self.variables,
                store=self.team.store_for_ranks() if self.team else functools.partial(_file_store, file),
                call=pickle.dumps((function, args)),
                secret=self.team.secret if self.team else Secret(),
            )
            stack.callback(self._children.end)  # after the other tasks are told, as it may take a while
            if self.team:
                stack.enter_context(self.team.running(order, self.cache, functools.partial(_call, function, remake)))
            self._children.start(order)
            results = self._watch(order, on_message)
        if not self.log_dir:
            shutil.rmtree(logs)
        return results

    def _watch(self, order: Order, on_message: Callable[[Any], object]) -> list[Any]:
        everyone = range(self.placement.world_size)
        watchdog = Watchdog(everyone, self.timeout)
        results: dict[int, Any] = {}
        failures: list[Failure] = []
        deadline = float("inf")
        while len(results) + len(failures) < len(everyone) and time.monotonic() < deadline:
            for rank, kind, value in [*self._children.events(0.25), *(self.team.events() if self.team else ())]:
                if kind == "pulse":
                    watchdog.hear(rank, value)
                elif kind == "message":
                    on_message(value)
                elif kind == "result":
                    results[rank] = value
                    watchdog.forget(rank)
                else:
                    failures.append(value)
                    # One failure breaks the others' collectives. Listen a moment, then tell the cause from its echoes.
                    deadline = min(deadline, time.monotonic() + 1)
            if not failures and (hang := watchdog.hang(stopping=self._children.stopping)):
                raise HangError(f"{hang}\nThe ranks' logs are in {order.log_dir}")
        if not failures:
            return [results[rank] for rank in everyone]
        first = min(failures)
        if first.error:
            raise first.error(first.text)
        raise RunError(f"Rank {first.rank} failed. Its log is {order.log(first.rank)}\n\n{first.text}")


def _file_store(file: str) -> Any:
    from torch.distributed import FileStore

    return FileStore(file)


def _call(function: Callable[..., Any], arguments: Callable[[], tuple[Any, ...]]) -> bytes:
    return pickle.dumps((function, arguments()))
