"""Knowing files by their content."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

SAMPLE_BYTES = 2**30
"""`sampled_hash` reads this much at most, and so all of anything smaller."""
_SAMPLE_BLOCK, _READ_BLOCK = 2**16, 2**20
_READERS = 16  # a cluster's file system answers slowly, but many at once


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


def file_hashes(files: Sequence[Path]) -> list[str]:
    """The XXH3-128 of each file."""
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(lambda file: _hash(Stretch.of(file), 1), files))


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
