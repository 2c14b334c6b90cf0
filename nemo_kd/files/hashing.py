"""Knowing files by their content."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

SAMPLE_BYTES = 2**30
"""`sampled_hash` reads this much at most, and so all of anything smaller."""
_SAMPLE_BLOCK, _READ_BLOCK = 2**16, 2**20
_READERS = 16  # a cluster's file system answers slowly, but many at once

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


def _file_hashes(files: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(lambda file: _hash(Stretch.of(file), 1), files))


def checksums_of(folder: Path, pattern: str = "**/*", *, known: Collection[str] = ()) -> dict[str, str]:
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.glob(pattern)) if path.is_file())
    new = [name for name in names if name not in known]
    return dict(zip(new, _file_hashes([folder / name for name in new]), strict=True))


def mismatch(folder: Path, checksums: Checksums) -> str | None:
    """What is wrong with the folder, if anything is. An `OSError` says nothing of its files, and is left to rise."""
    if missing := [name for name in checksums if not (folder / name).is_file()]:
        return f"{missing[0]} is missing"
    found = _file_hashes([folder / name for name in checksums])
    wrong = [name for name, checksum in zip(checksums, found, strict=True) if checksums[name] != checksum]
    return f"{wrong[0]} fails its checksum" if wrong else None


def is_read_whole(stretches: Sequence[Stretch]) -> bool:
    return sum(stretch.size for stretch in stretches) <= SAMPLE_BYTES


def sampled_hash(stretches: Sequence[Stretch]) -> str:
    """One hash of them all. Above `SAMPLE_BYTES`, it takes evenly spaced blocks of each, from its start to its end."""
    share = SAMPLE_BYTES / max(sum(stretch.size for stretch in stretches), 1)
    with ThreadPoolExecutor(_READERS) as pool:
        return xxhash.xxh3_128_hexdigest("".join(pool.map(lambda stretch: _hash(stretch, share), stretches)).encode())


def _hash(stretch: Stretch, share: float) -> str:
    size, count = stretch.size, max(int(stretch.size * share) // _SAMPLE_BLOCK, 2)
    if share >= 1 or count * _SAMPLE_BLOCK >= size:
        blocks = [(at, min(_READ_BLOCK, size - at)) for at in range(0, size, _READ_BLOCK)]
    else:
        blocks = [((size - _SAMPLE_BLOCK) * index // (count - 1), _SAMPLE_BLOCK) for index in range(count)]
    content = xxhash.xxh3_128()
    with stretch.path.open("rb") as file:
        for offset, length in blocks:
            file.seek(stretch.start + offset)
            content.update(file.read(length))
    return content.hexdigest()
