"""Knowing files by their content."""

import contextlib
import hashlib
import json
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from nemo_kd.files.atomic import remember

_BLOCK = 2**20
_READERS = 16  # a cluster's file system answers slowly, but many at once
_SETTLED_SECONDS = 2  # within one tick of a file system's clock, a second write leaves the same times

Checksums = Mapping[str, str]
"""Each file's XXH3-128, by its path within the folder."""


class Stretch(NamedTuple):
    path: Path
    start: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "Stretch":
        return cls(path, 0, path.stat().st_size)


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def checksum(stretches: Iterable[Stretch]) -> str:
    """Of their bytes, end to end."""
    content, buffer = xxhash.xxh3_128(), memoryview(bytearray(_BLOCK))
    for path, start, left in stretches:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while size := file.readinto(buffer[:left]):
                content.update(buffer[:size])
                left -= size
    return content.hexdigest()


def _checksums(stretches: Iterable[Stretch]) -> list[str]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(checksum, ([stretch] for stretch in stretches)))


def checksums_for(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Of those of the files that exist."""
    present = [name for name in names if (folder / name).is_file()]
    return dict(zip(present, _checksums(Stretch.of(folder / name) for name in present), strict=True))


def checksums_of(folder: Path, pattern: str = "**/*", *, known: Collection[str] = ()) -> dict[str, str]:
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.glob(pattern)))
    return checksums_for(folder, (name for name in names if name not in known))


def mismatch(folder: Path, checksums: Checksums) -> str | None:
    """What is wrong with the folder, if anything is. An `OSError` says nothing of its files, and is left to rise."""
    if missing := [name for name in checksums if not (folder / name).is_file()]:
        return f"{missing[0]} is missing"
    wrong = [name for name, found in checksums_for(folder, checksums).items() if checksums[name] != found]
    return f"{wrong[0]} fails its checksum" if wrong else None


def content_hash(stretches: Sequence[Stretch], memory: Path | None = None) -> str:
    """One hash of all their bytes. It is remembered in the folder `memory` until one of the files is written to."""
    states = _states(stretches)
    note = memory / digest(stretches, states) if memory and stretches else None
    with contextlib.suppress(OSError, ValueError):
        if note:
            known, check = note.read_text(encoding="ascii").split()
            if check == digest(note.name, known):
                return known
    is_settled = all(time.time() - changed / 1e9 > _SETTLED_SECONDS for *_, changed in states)
    found = xxhash.xxh3_128_hexdigest("".join(_checksums(stretches)).encode())
    if note and is_settled:
        remember(note, f"{found} {digest(note.name, found)}\n")
    return found


def file_hashes(files: Sequence[Path], memory: Path) -> list[str]:
    """Each is remembered by itself, so a new file among many costs one read."""
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(lambda file: content_hash([Stretch.of(file.resolve())], memory), files))


def _states(stretches: Sequence[Stretch]) -> list[tuple[int, int, int, int]]:
    """Unlike the time of modification, that of the last change can't be set back."""
    files = (path.stat() for path in dict.fromkeys(stretch.path for stretch in stretches))
    return [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]
