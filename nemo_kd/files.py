"""Writing so that an interruption never leaves something that looks whole."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock

from nemo_kd.errors import UserError


def default_cache_dir() -> Path:
    return Path(os.environ.get("NEMO_KD_CACHE") or platformdirs.user_cache_dir("nemo_kd")).expanduser()


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{suffix}")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file in one step."""
    staged = _beside(path, "partial")
    try:
        staged.write_bytes(content)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `destination` if the block succeeds, and vanishes if it doesn't."""
    staged = _beside(destination, "partial")
    try:
        staged.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Can't write {destination}: {error.strerror}. Choose another folder.") from error
    try:
        yield staged
        replaced = _beside(destination, "replaced")
        if destination.exists():
            destination.rename(replaced)
        staged.rename(destination)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def cached_folder(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return `folder`, filled by `build` the first time. Other ranks and jobs wait for the one that builds."""
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_name(f".{folder.name}.lock")).acquire()
    except OSError as error:
        raise UserError(
            f"Can't write to {folder.parent}: {error.strerror}. Set cache_dir to another folder."
        ) from error
    with lock:
        if not folder.is_dir():
            for abandoned in folder.parent.glob(f".{folder.name}.*.partial"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with staged_folder(folder) as staged:
                build(staged)
    return folder
