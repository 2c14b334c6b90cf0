"""A tokenized source on disk: flat arrays that every rank maps into memory."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from nemo_kd.errors import UserError
from nemo_kd.files import digest

VERSION = 1
"""Part of every cache key: raise it when the same input would be stored differently."""


class MappedArray:
    """An array in a file, opened on first use. It pickles as its path."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.path, self.dtype = path.absolute(), dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self.path, self.dtype)

    @property
    def values(self) -> np.ndarray:
        return _map(self)


@lru_cache(maxsize=128)  # each map holds a file descriptor, and a blend can have thousands of shards
def _map(array: MappedArray) -> np.ndarray:
    if not array.path.stat().st_size:
        return np.empty(0, array.dtype)
    return np.memmap(array.path, array.dtype, mode="r").view(np.ndarray)


@dataclass
class Manifest:
    version: int = VERSION
    fingerprint: str = ""
    dtype: str = "int32"
    has_labels: bool = False
    """True for examples, which stay whole. Documents run on from one sample into the next."""
    shapes: dict[str, int] = field(default_factory=Counter)
    """Rows read, by shape."""
    empty_rows: int = 0
    highest_id: int = -1
    highest_id_place: str = ""

    def save(self, folder: Path) -> None:
        (folder / "manifest.json").write_text(json.dumps(vars(self), indent=1), encoding="utf-8")


class Corpus:
    """Row `i` is `tokens[offsets[i]:offsets[i + 1]]`. `labels` are unshifted, and exist for examples only."""

    def __init__(self, folder: Path, tokens_file: Path | None = None) -> None:
        try:
            self.manifest = Manifest(**json.loads((folder / "manifest.json").read_bytes()))
            self.tokens = MappedArray(tokens_file or folder / "tokens", self.manifest.dtype)
            self.labels = MappedArray(folder / "labels", "int32")
            self.offsets = MappedArray(folder / "offsets", "int64")
            if self.size != len(self.tokens.values) or (
                self.manifest.has_labels and self.size != len(self.labels.values)
            ):
                raise ValueError("lengths differ")
        except (OSError, ValueError, IndexError) as error:
            raise UserError(f"The cached data in {folder} is damaged. Delete that folder and run again.") from error

    @property
    def size(self) -> int:
        return int(self.offsets.values[-1])


class CorpusWriter:
    def __init__(self, files: dict[str, BinaryIO]) -> None:
        self.manifest = Manifest()
        self._files = files
        self._hashes = {name: xxhash.xxh3_128() for name in files}
        self._size = 0
        self._write("offsets", np.zeros(1, np.int64))

    def _write(self, name: str, values: np.ndarray) -> None:
        self._files[name].write(values.data)
        self._hashes[name].update(values.data)

    def add(self, place: str, ids: np.ndarray, labels: np.ndarray | None = None, *, ends_row: bool = True) -> None:
        self._write("tokens", ids)
        highest = int(ids.max(initial=-1))
        if labels is not None:
            self.manifest.has_labels = True
            self._write("labels", labels)
            highest = int(labels.max(initial=highest))
        if highest > self.manifest.highest_id:
            self.manifest.highest_id, self.manifest.highest_id_place = highest, place
        self._size += len(ids)
        if ends_row:
            self._write("offsets", np.array([self._size], np.int64))

    def fingerprint(self) -> str:
        return digest([content.hexdigest() for content in self._hashes.values()])


@contextmanager
def write_corpus(folder: Path) -> Iterator[CorpusWriter]:
    with ExitStack() as stack:
        writer = CorpusWriter(
            {name: stack.enter_context((folder / name).open("wb")) for name in ("tokens", "labels", "offsets")}
        )
        yield writer
    writer.manifest.fingerprint = writer.fingerprint()
    writer.manifest.save(folder)
