"""The ranks that are children of this process: starting them, hearing from them, and ending them."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import pickle
import platform
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

from nemo_kd.errors import LateUserError, RunError, UserError
from nemo_kd.portable.startup import seal_objects
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.secret import Secret
from nemo_kd.processes.signals import deaf_children
from nemo_kd.processes.watchdog import Pulse, pulse_interval

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_sending = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Order:
    """All that it takes to start a job's ranks, in any of its tasks."""

    placement: Placement
    log_dir: Path
    on_gpu: bool
    preload: str
    timeout: float  # seconds without progress
    variables: dict[str, str]
    store: Callable[[], Any]  # opens the `torch.distributed.Store` in which the ranks meet
    call: bytes  # the function and its arguments. Unpickling imports, so it waits until the output is redirected.
    secret: Secret

    def log(self, rank: int) -> Path:
        return self.log_dir / f"rank_{rank}.log"


class Event(NamedTuple):
    rank: int
    kind: Literal["pulse", "message", "result", "failure"]
    value: Any


@dataclass(frozen=True, order=True)
class Failure:
    time: float
    rank: int
    text: str = field(compare=False)
    error: type[Exception] | None = field(default=None, compare=False)  # None for a crash

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        kind = LateUserError if isinstance(error, UserError) else type(error) if isinstance(error, RunError) else None
        return cls(time.time(), rank, str(error) if kind else "".join(traceback.format_exception(error)), kind)


@dataclass
class Rank:
    """What the function gets to know on its rank."""

    index: int
    placement: Placement
    store: Callable[[], Any]
    _parent: Connection

    def report(self, message: object) -> None:
        self._send("message", message)

    @property
    def asked_to_stop(self) -> bool:
        return self._parent.poll()

    def _send(self, kind: str, value: object) -> None:
        with _sending:  # by value: torch would pass tensors as shared memory, which ends with this process
            self._parent.send_bytes(pickle.dumps((kind, value)))


def warm_up(on_gpu: bool, preload: str) -> Any:
    """The `multiprocessing` context from which every rank starts.

    On a CPU its server imports this module in the background, and forks the ranks. Those on GPUs can't be forked.
    """
    with deaf_children():  # by itself, as it lifts a part of the mask
        multiprocessing.resource_tracker.ensure_running()
    if not on_gpu:
        multiprocessing.set_forkserver_preload([preload])
        with deaf_children():
            multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("spawn" if on_gpu else "forkserver")


class Children:
    def __init__(self) -> None:
        self._processes: dict[int, Any] = {}
        self._running: dict[Connection, int] = {}
        self._finished: list[Connection] = []
        self.stopping = False

    def start(self, order: Order) -> None:
        context = warm_up(order.on_gpu, order.preload)
        order.log_dir.mkdir(parents=True, exist_ok=True)
        for index in order.placement.ranks:
            ours, theirs = context.Pipe()
            rank = Rank(index, order.placement, order.store, theirs)
            process = context.Process(target=_main, args=(rank, _environment(order, index), order))
            with main_hidden(), deaf_children():
                process.start()
            theirs.close()
            self._processes[index], self._running[ours] = process, index
        if self.stopping:
            self.ask_to_stop()

    def ask_to_stop(self) -> None:
        self.stopping = True
        for pipe in self._running:
            with contextlib.suppress(OSError):
                pipe.send("stop")

    def events(self, seconds: float) -> Iterator[Event]:
        """Those that arrive within this time. A rank's last is its result or its failure."""
        wait([*self._running, *(self._processes[index].sentinel for index in self._running.values())], seconds)
        for pipe, index in list(self._running.items()):
            status, over = self._processes[index].exitcode, False
            with contextlib.suppress(EOFError, ConnectionError):
                while not over and pipe.poll():
                    event = Event(index, *pipe.recv())
                    over = event.kind in ("result", "failure")
                    yield event
            if not over and status is not None:
                cause = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
                hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
                yield Event(index, "failure", Failure(time.time() - 1, index, f"It ended with {cause}.{hint}"))
            if over or status is not None:
                del self._running[pipe]
                self._finished.append(pipe)

    def end(self) -> None:
        """Ends the ranks' own helpers too: each rank leads a process group."""
        processes, self._processes, self._running, self._finished = self._processes, {}, {}, []
        for process in processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        deadline = time.monotonic() + 10
        for process in processes.values():
            process.join(max(deadline - time.monotonic(), 0))
            # One that is stuck in a driver or on a dead mount outlives SIGKILL, and Python would wait for it at exit.
            # Only this private set lets go of it.
            multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


def _environment(order: Order, index: int) -> dict[str, str]:
    placement = order.placement
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) // len(placement.ranks)
    defaults = {"OMP_NUM_THREADS": str(max(min(granted, cores) or cores // placement.devices, 1))}
    if placement.num_nodes == 1 and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    # Megatron's tensor parallelism relies on kernels starting in the order of their calls.
    defaults["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    hidden = {} if order.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    return defaults | dict(os.environ) | placement.environment(index) | order.variables | hidden


@contextlib.contextmanager
def main_hidden() -> Iterator[None]:
    """A new process would import the caller's script again, and one with no `__main__` guard would start over."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _send_pulses(rank: Rank, interval: float) -> None:
    with contextlib.suppress(OSError):
        while True:
            time.sleep(interval)
            rank._send("pulse", Pulse.take(rank.index % rank.placement.devices))


def _main(rank: Rank, environment: dict[str, str], order: Order) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    threading.Thread(target=_send_pulses, args=(rank, pulse_interval(order.timeout)), daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    try:
        with order.log(rank.index).open("ab", buffering=0) as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            if rank.index == 0:
                output.write(getattr(sys.modules.get(order.preload), "IMPORT_NOISE", b""))
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leave behind
        use_threads(int(environment["OMP_NUM_THREADS"]))
        if not order.on_gpu:
            keep_freed_memory()
            wake_without_preempting()
        seal_objects(order.secret.seal, order.secret.open)
        function, args = pickle.loads(order.call)  # made by this job in `Ranks.run`, and never read from a file
        outcome = ("result", function(rank, *args))
    except BaseException as error:
        outcome = ("failure", Failure.of(error, rank.index))
        with contextlib.suppress(OSError):
            traceback.print_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    rank._send(*outcome)
    # Leaving now would break a collective that a slower rank is still in. The parent ends them all at once.
    threading.Event().wait()


def use_threads(count: int) -> None:
    """Let the calling thread compute on `count` threads, and every other thread on itself alone.

    gloo's threads would otherwise start teams of their own. Once OpenMP has more threads than cores, it puts them
    to sleep between any two operations.
    """
    import torch

    torch.set_num_threads(count)
    torch.get_num_threads()  # undocumented: a thread takes the latest count once, when it first asks
    others = threading.Thread(target=torch.set_num_threads, args=(1,))
    others.start()
    others.join()


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, which then has to find and clear its pages for the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def wake_without_preempting() -> None:
    """For the calling thread and those that it starts.

    gloo's socket thread spins until it gets a connection's lock. If it has taken the core from the thread that holds
    the lock, it spins for a whole time slice.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
