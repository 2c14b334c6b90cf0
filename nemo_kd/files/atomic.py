"""Writing so that an interruption never leaves something that looks whole."""

import contextlib
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nemo_kd.errors import UserError
from nemo_kd.files.lease import Lease, is_abandoned

_LEFTOVER = re.compile(r"\.(.+?)(\.[0-9a-f]{8})?\.(partial|replaced|lease)")
_FLUSH_SECONDS = 0.5


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file in one step."""
    staged = _beside(path, f"{uuid.uuid4().hex[:8]}.partial")
    try:
        with staged.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # else a machine that crashes may keep the new name and not the content
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def clear_partial_files(folder: Path, older_than_seconds: float = 0) -> None:
    """Remove what `write_bytes` left in `folder` when it was killed."""
    for file in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError):
            if not older_than_seconds or time.time() - file.stat().st_mtime > older_than_seconds:
                file.unlink()


@contextlib.contextmanager
def sole_writer(destination: Path, way_out: str = "Choose another folder.") -> Iterator[Lease]:
    """Wait until no other process, on any machine, writes `destination`."""
    with contextlib.ExitStack() as stack:
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            lease = stack.enter_context(Lease(_beside(destination, "lease")))
        except OSError as error:
            raise UserError(f"Can't write {destination}: {error.strerror}. {way_out}") from error
        yield lease


@contextlib.contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `destination` if the block succeeds, and vanishes if it doesn't."""
    clear_leftovers(destination.parent)
    with sole_writer(destination) as lease, staging(destination, lease) as staged, _flushed(staged):
        yield staged


@contextlib.contextmanager
def _flushed(folder: Path) -> Iterator[None]:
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


@contextlib.contextmanager
def staging(destination: Path, lease: Lease, *, resumable: bool = False) -> Iterator[Path]:
    """`staged_folder` for the `sole_writer`. If `resumable`, the folder holds what an interrupted writer left."""
    staged, replaced = _beside(destination, "partial"), _beside(destination, "replaced")
    _settle_replaced(replaced, destination)
    if not resumable:
        shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(exist_ok=True)
    try:
        yield staged
    except BaseException as error:
        if lease.is_ours and (not resumable or isinstance(error, UserError)):
            shutil.rmtree(staged, ignore_errors=True)
        raise
    if not lease.is_ours:
        raise UserError(f"Another process took over writing {destination} while this one was suspended. Run it again.")
    if destination.exists():
        destination.rename(replaced)
    staged.rename(destination)
    _settle_replaced(replaced, destination)


def remove_folder(folder: Path) -> None:
    """It vanishes in one step. What a killed command leaves of it is a leftover like any other."""
    with sole_writer(folder):
        shutil.rmtree(_beside(folder, "partial"), ignore_errors=True)
        shutil.rmtree(folder.rename(_beside(folder, "partial")))


def _settle_replaced(replaced: Path, destination: Path) -> None:
    """A writer that was killed between its two renames leaves only the old folder, under this name."""
    if replaced.exists() and not destination.exists():
        replaced.rename(destination)
    shutil.rmtree(replaced, ignore_errors=True)


def clear_leftovers(folder: Path) -> None:
    """Remove the unfinished folders that killed commands have left in `folder`. Those of running ones stay."""
    for path in sorted(folder.glob(".*")) if folder.is_dir() else ():
        if not (match := _LEFTOVER.fullmatch(path.name)):
            continue
        with contextlib.suppress(OSError):  # another user's, perhaps
            destination = folder / (match[1] + (match[2] or ""))
            if not _beside(destination, "lease").exists():
                if not (match[2] and path.is_dir()):
                    continue
                destination = folder / match[1]  # release 0.1.0 took no lease, and added a random part to the name
            if is_abandoned(file := _beside(destination, "lease")):
                with Lease(file):
                    for leftover in {path, _beside(destination, "partial"), _beside(destination, "replaced")} - {file}:
                        if leftover.suffix == ".replaced":
                            _settle_replaced(leftover, destination)
                        shutil.rmtree(leftover, ignore_errors=True)
