"""A job that a launcher has started as several tasks.

The first task does all that a lone process would: it checks, prepares, watches and exports. The others only start
their ranks when it says so, and pass on what those report. They talk through the store that the ranks meet in.
That store has no password, so each message is JSON, or a pickle that is sealed with the job's secret.
"""

import contextlib
import functools
import json
import logging
import os
import pickle
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from nemo_kd.errors import RunError
from nemo_kd.files.cache import default_cache_dir
from nemo_kd.processes.children import Children, Event, Failure, Order
from nemo_kd.processes.placement import LOOPBACK, Task, find_task
from nemo_kd.processes.secret import VARIABLE, Secret
from nemo_kd.processes.signals import handling_signals
from nemo_kd.processes.watchdog import AwakeTime

log = logging.getLogger(__name__)
_JOIN_SECONDS = 900  # a node may still be pulling its container
_POLL_SECONDS, _BEAT_SECONDS = 0.25, 2
SILENT_SECONDS = 120
_NO_SECRET = (
    "The job's tasks share no folder through which to pass its secret, or can't open the first task's messages. Put "
    f"cache_dir on a disk that all nodes see, or give every task the same random text in {VARIABLE}."
)


@dataclass(frozen=True)
class Start:
    order: Order
    # A file in the first task's cache. A node that can't see it has a cache of its own, which `remake` fills.
    probe: Path | None
    remake: Callable[[], bytes]


def lead_or_follow(job: "Callable[[Team | None], int | None]", *, starts_ranks: bool) -> int:
    """Run `job` if this is the first task or the only one, and otherwise serve it. Returns the job's exit status."""
    task = find_task()
    if task is None or not starts_ranks:
        return 0 if task and task.index else job(None) or 0
    if task.index:
        return _follow(task)
    team, status = Team(task), 1
    try:
        status = job(team) or 0
    finally:
        team.dismiss(status)
    return status


class Team:
    """The first task's view of the others."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._server = None if _launcher_has_a_store() else _serve(task)
        self._store, self._prefix = _join(task)
        self._orders = self._events = 0
        self._salt = secrets.token_hex(16)
        self.secret = Secret.from_variable(self._salt) or Secret()
        self._time, self._looked = AwakeTime(), 0.0
        self._beats = dict.fromkeys(range(1, task.count), (0, 0.0))  # each one's count, and when it last rose

    def store_for_ranks(self) -> Callable[[], Any]:
        return functools.partial(_connect, self._task, f"{self._prefix}/ranks_{self._orders}")

    @contextlib.contextmanager
    def running(self, order: Order, cache: Path | None, remake: Callable[[], bytes]) -> Iterator[None]:
        order.log_dir.mkdir(parents=True, exist_ok=True)
        folders = filter(None, (cache, order.log_dir, default_cache_dir(), Path(tempfile.gettempdir())))
        try:
            with self.secret.left_in(folders) as files:
                # A cache that can only be read was filled beforehand, for every node.
                start = Start(order, next((file for file in files if file.parent == cache), None), remake)
                label = f"starts/{self._orders + 1}"
                self._store.set(label, self.secret.seal(pickle.dumps(start), label))
                self._tell({"files": list(map(str, files)), "salt": self._salt})
                while self._store.add(f"ready/{self._orders}", 0) < self._task.count - 1:
                    self._check_alive()
                    time.sleep(_POLL_SECONDS)
            if self._store.add("without_secret", 0):
                raise RunError(_NO_SECRET)
            yield
        finally:
            self._tell(None)

    def events(self) -> Iterator[Event]:
        """Those of the other tasks' ranks, since the last `running` began."""
        self._check_alive()
        while self._store.check([key := f"events/{self._events + 1}"]):
            orders, events = pickle.loads(self.secret.open(self._store.get(key), key))
            self._store.delete_key(key)
            self._events += 1
            yield from events if orders == self._orders else ()

    def dismiss(self, status: int) -> None:
        self._tell(status)
        deadline = time.monotonic() + (20 if status else _JOIN_SECONDS)
        while self._store.add("left", 0) < self._task.count - 1 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._server = None

    def _check_alive(self) -> None:
        """srun by itself lets the other tasks go on when one dies."""
        if (now := self._time.now()) < self._looked + _BEAT_SECONDS:
            return
        self._looked = now
        for index, (before, since) in self._beats.items():
            if (count := self._store.add(f"beats/{index}", 0)) != before:
                self._beats[index] = (count, now)
            elif now - since > (SILENT_SECONDS if count else _JOIN_SECONDS):
                raise RunError(
                    f"Task {index} has {'stopped answering' if count else 'not joined'}, so the job was ended."
                )

    def _tell(self, order: dict[str, Any] | int | None) -> None:
        """A mapping says where the secret is, and starts the ranks. `None` ends them, and a status the tasks."""
        self._orders += 1
        self._store.set(f"orders/{self._orders}", json.dumps(order))


def _follow(task: Task) -> int:
    from torch.distributed import DistError

    children = Children()
    try:
        store, prefix = _join(task)
        with _beating(task, prefix), handling_signals(lambda _: children.ask_to_stop()):
            status = _obey(task, store, children)
    except DistError as error:
        cause = str(error).splitlines()[0]
        raise RunError(f"Task {task.index} has no contact with the first task at {task.host}: {cause}") from error
    finally:
        children.end()
    with contextlib.suppress(DistError):
        store.add("dismissed", 1)
        while store.add("dismissed", 0) < task.count - 1:
            time.sleep(_POLL_SECONDS)
        store.add("left", 1)
    # The first task closes the store now, before a next command could meet it. If it failed, it also says why, which
    # a launcher that kills all tasks when one fails would cut short.
    time.sleep(2)
    return status


@contextlib.contextmanager
def _beating(task: Task, prefix: str) -> Iterator[None]:
    from torch.distributed import DistError

    def beat() -> None:
        with contextlib.suppress(DistError):
            while store.add(f"beats/{task.index}", 1) and not over.wait(_BEAT_SECONDS):
                pass

    store, over = _connect(task, prefix), threading.Event()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _obey(task: Task, store: Any, children: Children) -> int:
    def post(events: list[Event]) -> None:
        assert secret
        key = f"events/{store.add('events', 1)}"
        store.set(key, secret.seal(pickle.dumps((orders, events)), key))

    orders, waiting, secret = 0, None, None
    while True:
        if events := list(children.events(_POLL_SECONDS)):
            post(events)
        if store.check([f"orders/{orders + 1}"]):
            orders, waiting = orders + 1, None
            told = json.loads(store.get(f"orders/{orders}"))
            children.end()
            if isinstance(told, int):
                return told
            if told and (start := _opened_start(store, orders, told)):
                secret = start.order.secret
                try:
                    waiting = _own_order(task, start)
                except Exception as error:
                    rank = task.ranks(start.order.placement.world_size)[0]
                    post([Event(rank, "failure", Failure.of(error, rank))])
            if told:
                store.add(f"ready/{orders}", 1)
        # All start together, so that no rank's time runs out while another node prepares.
        if waiting and store.add(f"ready/{orders}", 0) == task.count - 1:
            children.start(waiting)
            waiting = None


def _opened_start(store: Any, number: int, told: dict[str, Any]) -> Start | None:
    label, secret = (
        f"starts/{number}",
        Secret.from_files(map(Path, told["files"])) or Secret.from_variable(told["salt"]),
    )
    with contextlib.suppress(RunError):
        if secret:
            return pickle.loads(secret.open(store.get(label), label))
    store.add("without_secret", 1)
    return None


def _own_order(task: Task, start: Start) -> Order:
    order = start.order
    if start.probe and not start.probe.exists():
        log.info("Task %d doesn't see the first task's cache_dir, and prepares its own inputs.", task.index)
        order = replace(order, call=start.remake())
    return replace(order, placement=replace(order.placement, ranks=task.ranks(order.placement.world_size)))


def _launcher_has_a_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _serve(task: Task) -> Any:
    from torch.distributed import DistError, TCPStore

    try:
        local = socket.create_server((LOOPBACK, task.port)).detach() if task.host in (LOOPBACK, "localhost") else None
        return TCPStore(task.host, task.port, is_master=True, wait_for_workers=False, master_listen_fd=local)
    except (OSError, DistError) as error:
        raise RunError(f"The job's tasks can't meet on port {task.port}: {error}. Set MASTER_PORT.") from error


def _join(task: Task) -> tuple[Any, str]:
    """torchrun's store outlives a command, so each command that a task runs there takes a new part of it."""
    attempt = f"nemo_kd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix = f"{attempt}/{_connect(task, attempt).add(f'commands_of_{task.index}', 1)}"
    return _connect(task, prefix), prefix


def _connect(task: Task, prefix: str) -> Any:
    from torch.distributed import PrefixStore, TCPStore

    return PrefixStore(prefix, TCPStore(task.host, task.port, timeout=timedelta(seconds=_JOIN_SECONDS)))
