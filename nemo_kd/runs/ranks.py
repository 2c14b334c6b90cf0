"""Running a function on ranks that are children of this process, and ending them all together."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from nemo_kd.errors import RunError, UserError
from nemo_kd.runs.placement import Placement

_PRELOAD = "nemo_kd.runs.preload"


@dataclass
class Rank:
    """What the function gets to know on its rank."""

    index: int
    placement: Placement
    store_path: str | None  # where ranks of one parent meet, so that they open no port
    _parent: Connection

    def report(self, message: object) -> None:
        self._parent.send(("message", message))

    @property
    def asked_to_stop(self) -> bool:
        return self._parent.poll()


@dataclass(frozen=True, order=True)
class _Failure:
    time: float
    rank: int
    text: str
    kind: str = "crash"


def warm_up(on_gpu: bool) -> None:
    """Start importing NeMo in the background. Ranks on GPUs can't be forked, and each imports it."""
    if not on_gpu:
        multiprocessing.set_forkserver_preload([_PRELOAD])
        multiprocessing.forkserver.ensure_running()


class Ranks:
    """One run of `function(rank, *args)` on each rank of `placement`. Their output goes to files in `log_dir`."""

    def __init__(self, placement: Placement, log_dir: Path, *, on_gpu: bool) -> None:
        self.placement, self.log_dir, self.on_gpu = placement, log_dir, on_gpu
        self._pipes: dict[Connection, int] = {}
        self._stopping = False

    def ask_to_stop(self) -> None:
        self._stopping = True
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send("stop")

    def run(self, function: Callable[..., Any], *args: Any, on_message: Callable[[Any], object] = print) -> list[Any]:
        """Each rank's result. If a rank fails, the others are ended, and the first failure is raised."""
        warm_up(self.on_gpu)
        context: Any = multiprocessing.get_context("spawn" if self.on_gpu else "forkserver")
        self.log_dir.mkdir(parents=True, exist_ok=True)
        call = pickle.dumps((function, args))  # unpickling imports, so it waits until the output is redirected
        processes = {}
        with tempfile.TemporaryDirectory() as scratch:
            store = None if self.placement.address else f"{scratch}/store"
            try:
                for index in self.placement.ranks:
                    ours, theirs = context.Pipe()
                    rank = Rank(index, self.placement, store, theirs)
                    process = context.Process(
                        target=_main, args=(rank, self._environment(index), self._log(index), call)
                    )
                    with _main_hidden():
                        process.start()
                    theirs.close()
                    processes[index], self._pipes[ours] = process, index
                if self._stopping:
                    self.ask_to_stop()
                return self._watch(processes, on_message)
            finally:
                self._pipes = {}
                for process in processes.values():
                    _end(process)

    def _log(self, index: int) -> Path:
        return self.log_dir.absolute() / f"rank_{index}.log"

    def _environment(self, index: int) -> dict[str, str]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        defaults = {"OMP_NUM_THREADS": str(max(cores // self.placement.devices, 1))}
        if self.placement.num_nodes == 1 and sys.platform == "linux":
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
        # Megatron's tensor parallelism relies on kernels starting in the order of their calls.
        defaults["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        hidden = {} if self.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        return defaults | dict(os.environ) | self.placement.environment(index) | hidden

    def _watch(self, processes: dict[int, Any], on_message: Callable[[Any], object]) -> list[Any]:
        results: dict[int, Any] = {}
        failures: list[_Failure] = []
        for index, kind, value in self._events(processes, failures):
            if kind == "message":
                on_message(value)
            elif kind == "result":
                results[index] = value
            else:
                failures.append(value)
        if not failures:
            return [results[index] for index in self.placement.ranks]
        first = min(failures)
        if first.kind != "crash":
            raise (UserError if first.kind == "user" else RunError)(first.text)
        raise RunError(f"Rank {first.rank} failed. Its log is {self._log(first.rank)}\n\n{first.text}")

    def _events(self, processes: dict[int, Any], failures: list[_Failure]) -> Iterator[tuple[int, str, Any]]:
        running = dict(self._pipes)
        # One failure breaks the others' collectives. Listen a moment longer, then tell the cause from its echoes.
        while running and not (failures and time.time() > min(failures).time + 1):
            wait([*running, *(processes[index].sentinel for index in running.values())], timeout=0.5)
            for pipe, index in list(running.items()):
                status, kind = processes[index].exitcode, None
                with contextlib.suppress(EOFError, ConnectionError):
                    while kind in (None, "message") and pipe.poll():
                        kind, value = pipe.recv()
                        yield index, kind, value
                if kind in ("result", "failure"):
                    del running[pipe]
                elif status is not None:
                    del running[pipe]
                    cause = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
                    hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
                    yield index, "failure", _Failure(time.time() - 1, index, f"It ended with {cause}.{hint}")


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """A new process would import the caller's script again, and one with no `__main__` guard would start over."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _end(process: Any) -> None:
    """Ends the rank's own helpers too: it leads a process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _main(rank: Rank, environment: dict[str, str], log: Path, call: bytes) -> None:
    # Signals are the parent's business: it asks the ranks to save and stop.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    try:
        with log.open("ab", buffering=0) as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            if rank.index == 0:
                output.write(getattr(sys.modules.get(_PRELOAD), "IMPORT_NOISE", b""))
        import torch

        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
        function, args = pickle.loads(call)  # made by our parent in `Ranks.run`, and never read from a file
        outcome = ("result", function(rank, *args))
    except BaseException as error:
        kind = "user" if isinstance(error, UserError) else "run" if isinstance(error, RunError) else "crash"
        text = traceback.format_exc() if kind == "crash" else str(error)
        outcome = ("failure", _Failure(time.time(), rank.index, text, kind))
        with contextlib.suppress(OSError):
            traceback.print_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # By value: torch would pass tensors as shared memory, which ends with this process.
    rank._parent.send_bytes(pickle.dumps(outcome))
    # Leaving now would break a collective that a slower rank is still in. The parent ends them all at once.
    threading.Event().wait()
