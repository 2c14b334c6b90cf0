"""Writing so that an interruption never leaves something that looks whole."""

import contextlib
import errno
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nemo_kd.errors import UserError
from nemo_kd.files.lease import HeldError, Lease, is_abandoned, is_lease
from nemo_kd.files.privacy import EVERYONE

_FLUSH_SECONDS = 0.5


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def write_text(path: Path, text: str, mode: int = EVERYONE) -> None:
    write_bytes(path, text.encode(), mode)


def write_bytes(path: Path, content: bytes, mode: int = EVERYONE) -> None:
    """Replace a file in one step. It gets no permission that `mode`, or the file before it, lacks."""
    staged = beside(path, f"{uuid.uuid4().hex[:8]}.partial")
    with contextlib.suppress(FileNotFoundError):
        mode &= path.stat().st_mode
    try:
        staged.touch(mode & 0o666 | 0o600)
        with staged.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # else a machine that crashes may keep the new name and not the content
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def remember(path: Path, text: str) -> None:
    """Write a note that only saves later work. A cache may be read-only, so a failure is passed over."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)


def clear_partial_files(folder: Path, older_than_seconds: float = 0) -> None:
    """Remove what `write_bytes` left in `folder` when it was killed."""
    for file in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError):
            if not older_than_seconds or time.time() - file.stat().st_mtime > older_than_seconds:
                file.unlink()


@contextlib.contextmanager
def sole_writer(destination: Path, way_out: str, *, wait: bool = True) -> Iterator[Lease]:
    """No other process, on any machine, writes `destination` meanwhile. Without `wait`, it may raise `HeldError`."""
    with contextlib.ExitStack() as stack:
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            lease = stack.enter_context(Lease(beside(destination, "lease"), wait=wait))
        except OSError as error:
            raise UserError(f"Can't write in {destination.parent}: {error.strerror}. {way_out}") from error
        yield lease


@contextlib.contextmanager
def staging(destination: Path, lease: Lease, *, resumable: bool = False) -> Iterator[Path]:
    """A folder for the `sole_writer` to fill, and to rename when it is whole. It vanishes if the block fails.

    If `resumable`, it holds what an interrupted writer left.
    """
    staged = beside(destination, "partial")
    if not resumable:
        shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(exist_ok=True)
    try:
        yield staged
    except BaseException as error:
        if lease.is_ours and (not resumable or isinstance(error, UserError)):
            shutil.rmtree(staged, ignore_errors=True)
        raise


def check_still_ours(destination: Path, lease: Lease) -> None:
    if not lease.is_ours:
        raise UserError(f"Another process took over writing {destination} while this one was suspended. Run it again.")


def is_disk_full(error: BaseException) -> bool:
    """Libraries in Rust and C++ raise their own classes, with the system's words in them or in an earlier error."""
    is_named = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
    return is_named or bool(error.__context__ and is_disk_full(error.__context__))


@contextlib.contextmanager
def flushed(folder: Path) -> Iterator[None]:
    """The folder's files are on disk when the block ends. They are flushed as they grow, so little is left by then."""
    finished = threading.Event()

    def keep_flushing() -> None:
        while not finished.wait(_FLUSH_SECONDS):
            _flush(folder)

    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(keep_flushing)
        try:
            yield
        finally:
            finished.set()
    flushing.result()  # the system reports a failed write only once
    _flush(folder)


def _flush(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError), Path(parent, name).open("rb") as file:  # it may be renamed
                os.fsync(file.fileno())


def clear_leftovers(folder: Path) -> None:
    """Remove the unfinished folders that killed commands have left in `folder`. Those of running ones stay."""
    for file in sorted(folder.glob(".*.lease")):
        with contextlib.suppress(OSError, HeldError):  # another user's, perhaps
            if is_lease(file) and is_abandoned(file):
                with Lease(file, wait=False):
                    shutil.rmtree(file.with_suffix(".partial"), ignore_errors=True)
