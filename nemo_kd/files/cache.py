"""The cache: folders that are built once, and built again if they are found damaged."""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs

from nemo_kd.errors import UserError
from nemo_kd.files.atomic import beside, check_still_ours, is_disk_full, sole_writer, staging
from nemo_kd.files.hashing import Stretch, content_hash, digest
from nemo_kd.files.owned import CACHE_MARKER
from nemo_kd.files.paths import user_path
from nemo_kd.files.privacy import EVERYONE, restrict

log = logging.getLogger(__name__)

HASHES = ".hashes"
"""The folder in which `content_hash` remembers."""

_READ_AT_EACH_USE = 2**30  # bytes; a larger entry is read again only after one of its files was written to
_ELSEWHERE = "Set cache_dir, or NEMO_KD_CACHE for a command without that key, to another folder."


def default_cache_dir() -> Path:
    return user_path(os.environ.get("NEMO_KD_CACHE") or platformdirs.user_cache_dir("nemo_kd"))


def cached_folder(
    folder: Path, build: Callable[[Path], object], *, resumable: bool = False, mode: int = EVERYONE
) -> Path:
    """Return the entry `folder`, filled by `build` the first time. Other jobs wait for the one that builds.

    A `resumable` build finds in its folder what an interrupted one had written. `mode` bounds who may read it.
    """
    if any(each.exists() and not os.access(each, os.R_OK) for each in (folder, beside(folder, "partial"))):
        folder = folder.with_name(f"{folder.name}-{os.getuid()}")  # another user's is closed to this one
    if not _is_intact(folder):
        try:
            _build(folder, build, resumable, mode)
        except Exception as error:
            if isinstance(error, UserError) or not is_disk_full(error):
                raise
            raise UserError(f"The disk that holds {folder.parent} is full. Free some space. {_ELSEWHERE}") from error
    restrict(folder, mode)
    return folder


def _build(folder: Path, build: Callable[[Path], object], resumable: bool, mode: int) -> None:
    with sole_writer(folder, _ELSEWHERE) as lease:
        if _is_intact(folder):
            return
        if (folder / CACHE_MARKER).exists():
            log.warning("The cache's %s is damaged, and is made again.", folder)
        with staging(folder, lease, resumable=resumable) as staged:
            restrict(staged, mode)
            build(staged)
            (staged / CACHE_MARKER).write_bytes(_seal(staged))
            check_still_ours(folder, lease)
            shutil.rmtree(folder, ignore_errors=True)
            staged.rename(folder)


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / CACHE_MARKER).read_bytes() == _seal(folder)
    except FileNotFoundError:
        return False


def _seal(folder: Path) -> bytes:
    files = [Stretch.of(path) for path in sorted(folder.rglob("*")) if path.name != CACHE_MARKER and path.is_file()]
    memory = folder.parent / HASHES if sum(file.size for file in files) > _READ_AT_EACH_USE else None
    return digest([(file.path.relative_to(folder), file.size) for file in files], content_hash(files, memory)).encode()
