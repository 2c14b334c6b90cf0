"""The cache: folders that are built once, and built again if they are found damaged."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from nemo_kd.files.atomic import sole_writer, staging
from nemo_kd.files.hashing import Stretch, digest, sampled_hash
from nemo_kd.files.paths import user_path

log = logging.getLogger(__name__)
_SEAL = ".seal"


def default_cache_dir() -> Path:
    return user_path(os.environ.get("NEMO_KD_CACHE") or platformdirs.user_cache_dir("nemo_kd"))


def cached_folder(folder: Path, build: Callable[[Path], object], *, resumable: bool = False) -> Path:
    """Return `folder`, filled by `build` the first time. Other jobs wait for the one that builds.

    A `resumable` build finds in its folder what an interrupted one had written.
    """
    if _is_intact(folder):
        return folder
    with sole_writer(folder, "Set cache_dir to another folder.") as lease:
        if _is_intact(folder):
            return folder
        if (folder / _SEAL).exists():
            log.warning("The cache's %s is damaged, and is made again.", folder)
        with staging(folder, lease, resumable=resumable) as staged:
            build(staged)
            (staged / _SEAL).write_bytes(_seal(staged))
    return folder


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _seal(folder)
    except FileNotFoundError:
        return False


def _seal(folder: Path) -> bytes:
    files = [Stretch.of(path) for path in sorted(folder.rglob("*")) if path.name != _SEAL and path.is_file()]
    return digest([(file.path.relative_to(folder), file.size) for file in files], sampled_hash(files)).encode()
