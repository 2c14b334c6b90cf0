"""A lock that holds between machines.

Many cluster file systems honour `flock` only within one node. Creating a file exclusively works on all of them, so a
lease is a file. Its holder keeps rewriting it, and a lease that has fallen silent passes to whoever asks next.
`filelock` has such a lease only from release 3.30 on, which is newer than NVIDIA's container.
"""

import contextlib
import itertools
import os
import re
import socket
import threading
import time
import uuid
from io import FileIO
from pathlib import Path

import psutil

SILENT_SECONDS = 60.0
_BEAT_SECONDS = 2.0
_CLOCK_SKEW_SECONDS = 600


class HeldError(Exception):
    """A living process has the lease."""


class Lease:
    """A context manager. Without `wait`, it raises `HeldError` as soon as the holder gives a sign of life."""

    def __init__(self, file: Path, *, wait: bool = True) -> None:
        self._file, self._wait = file, wait
        self._name = f"{_machine()} {os.getpid()} {uuid.uuid4().hex}\n".encode()
        self._released = threading.Event()

    def __enter__(self) -> "Lease":
        while True:
            try:
                stream = self._file.open("xb", buffering=0)
                break
            except FileExistsError:
                self._outwait_holder()
        try:
            stream.write(self._name)
        except OSError:
            self._file.unlink()
            raise
        self._heart = threading.Thread(target=self._beat, args=(stream,), daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        if self.is_ours:
            self._file.unlink()

    @property
    def is_ours(self) -> bool:
        """False if this process was suspended for so long that another took over."""
        return (_read(self._file) or b"").startswith(self._name)

    def _beat(self, stream: FileIO) -> None:
        with stream:
            for count in itertools.count():
                if self._released.wait(_BEAT_SECONDS):
                    return
                with contextlib.suppress(OSError):
                    os.pwrite(stream.fileno(), str(count).encode(), len(self._name))
                    os.fsync(stream.fileno())  # else NFS would keep it on this machine

    def _outwait_holder(self) -> None:
        seen, since = _read(self._file), time.monotonic()
        while seen is not None:
            alive = _holder_is_alive(seen)
            if alive and not self._wait:
                raise HeldError
            if not alive and (is_abandoned(self._file) or time.monotonic() - since > SILENT_SECONDS):
                # Two may find it dead at once, and the slower must not remove the lease that the faster has taken.
                with Lease(self._file.with_name(f"{self._file.name}.takeover")):
                    if _read(self._file) == seen:
                        self._file.unlink()
                return
            time.sleep(0.1)
            if (now := _read(self._file)) != seen:
                if now is not None and not self._wait:
                    raise HeldError
                seen, since = now, time.monotonic()


def is_lease(file: Path) -> bool:
    """Whether a `Lease` wrote it."""
    with file.open("rb") as stream:
        return bool(re.match(rb"\S+ \d+ [0-9a-f]{32}\n", stream.read(512)))


def is_abandoned(file: Path) -> bool:
    """Whether it is plain, without watching the file, that nobody holds this lease."""
    try:
        age, alive = time.time() - file.stat().st_mtime, _holder_is_alive(file.read_bytes())
    except FileNotFoundError:
        return True
    return age > _CLOCK_SKEW_SECONDS if alive is None else not alive


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None


def _holder_is_alive(content: bytes) -> bool | None:
    """`None` if it is on another machine, or if its process id may have passed to another process."""
    words = content.decode(errors="replace").split()
    if len(words) < 3 or words[0] != _machine() or not words[1].isdecimal():
        return None
    try:
        status = psutil.Process(int(words[1])).status()
    except psutil.NoSuchProcess:
        return False
    return {psutil.STATUS_ZOMBIE: False, psutil.STATUS_STOPPED: True}.get(status)


def _machine() -> str:
    """The same for processes that see each other's ids. Containers may share a host name and not those."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"
