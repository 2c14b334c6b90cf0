"""A tokenized source on disk: flat arrays that every rank maps into memory."""

import bisect
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from nemo_kd.data.batching.samples import UNCOUNTED
from nemo_kd.data.corpus.notices import Tally
from nemo_kd.files.atomic import write_text
from nemo_kd.files.hashing import digest

VERSION = 1
"""Part of every fingerprint, which checkpoints and recordings store. It changes only with the form of the arrays."""
PROMPT_ALONE = -200
"""As a row's first label, which never counts, this marks a prompt that awaits its answer."""
PREFIX = -300
"""In the teacher's corpus, this first label marks a row that only goes before the student's."""
_ARRAYS = ("tokens", "labels", "offsets", "numbers", "keys")
_NUMBERED = re.compile(r"(.*, (?:line|row) )(\d+)", re.DOTALL)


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
    prompts: int = 0
    """Rows that are a prompt alone, whether or not they are stored as that."""
    teacher_contexts: int = 0
    notices: Tally = field(default_factory=dict)
    highest_id: int = -1
    highest_id_place: str = ""
    places: list[tuple[int, str]] = field(default_factory=list)
    """From each of these rows on, what goes before a row's number to say where it stands: `a.jsonl, line `."""

    def save(self, folder: Path) -> None:
        (folder / "manifest.json").write_text(json.dumps(vars(self), indent=1), encoding="utf-8")


class Corpus:
    """Row `i` is `tokens[offsets[i]:offsets[i + 1]]`. `labels` are unshifted, and exist for examples only.

    `keys` has a hash of the source's row that each comes from, which is the same for any tokenizer and template.
    """

    def __init__(self, folder: Path, tokens_file: Path | None = None) -> None:
        self.manifest = Manifest(**json.loads((folder / "manifest.json").read_bytes()))
        self.tokens = MappedArray(tokens_file or folder / "tokens", self.manifest.dtype)
        self.labels = MappedArray(folder / "labels", "int32")
        self.offsets = MappedArray(folder / "offsets", "int64")
        self.numbers = MappedArray(folder / "numbers", "int64")
        self.keys = MappedArray(folder / "keys", "uint64")

    def place(self, row: int) -> str:
        """Where the user finds a row."""
        if not (places := self.manifest.places):
            return f"{self.tokens.path}, the document at token {self.offsets.values[row]:,}"
        _, start = places[bisect.bisect_right(places, row, key=lambda place: place[0]) - 1]
        return f"{start}{self.numbers.values[row] or ''}"

    def first_labels(self) -> np.ndarray:
        """Of each row. One that is empty has `UNCOUNTED`."""
        offsets = self.offsets.values
        firsts, filled = np.full(len(offsets) - 1, UNCOUNTED), np.diff(offsets) > 0
        firsts[filled] = self.labels.values[offsets[:-1][filled]]
        return firsts

    def prefix_rows(self) -> np.ndarray:
        return (self.first_labels() == PREFIX) | (np.diff(self.offsets.values) == 0)

    @property
    def size(self) -> int:
        return int(self.offsets.values[-1])


def key_of_ids(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids, np.int32).data)


def array_hash(values: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values).tobytes())


@dataclass
class Position:
    """How far reading has come: in which file, at which of its records, and after how many pieces of that."""

    file: int = 0
    record: int = 0
    pieces: int = 0


class CorpusWriter:
    """Goes on from the last `save`, if the folder has one."""

    def __init__(self, folder: Path, files: dict[str, BinaryIO]) -> None:
        self._journal, self._files = folder / "journal.json", files
        if not self._restore():
            self.manifest, self.position = Manifest(), Position()
            self._cut_to(dict.fromkeys(files, 0))
            self._write("offsets", np.zeros(1, np.int64))
        self._size, self._rows = files["tokens"].tell() // 4, files["numbers"].tell() // 8

    def save(self) -> None:
        """Call it when all that was read up to `position` has been added."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        state = {"manifest": vars(self.manifest), "position": vars(self.position)}
        state["sizes"] = {name: file.tell() for name, file in self._files.items()}
        write_text(self._journal, json.dumps(state | {"check": digest(state, self._digests())}))

    def _restore(self) -> bool:
        try:
            state = json.loads(self._journal.read_bytes())
            check = state.pop("check")
            self.manifest, self.position = Manifest(**state["manifest"]), Position(**state["position"])
            self.manifest.shapes = Counter(self.manifest.shapes)
            self._cut_to(state["sizes"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return False
        return bool(check == digest(state, self._digests()))

    def _cut_to(self, sizes: dict[str, int]) -> None:
        self._hashes = {name: xxhash.xxh3_128() for name in self._files}
        for name, file in self._files.items():
            file.truncate(sizes[name])
            file.seek(0)
            while block := file.read(2**24):
                self._hashes[name].update(block)

    def _digests(self) -> list[str]:
        return [content.hexdigest() for content in self._hashes.values()]

    def _write(self, name: str, values: np.ndarray) -> None:
        self._files[name].write(values.data)
        self._hashes[name].update(values.data)

    def add(
        self, place: str, ids: np.ndarray, labels: np.ndarray | None = None, *, key: int = 0, ends_row: bool = True
    ) -> None:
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
            start, number = match.groups() if (match := _NUMBERED.fullmatch(place)) else (place, 0)
            if not self.manifest.places or self.manifest.places[-1][1] != start:
                self.manifest.places.append((self._rows, start))
            self._write("offsets", np.array([self._size], np.int64))
            self._write("numbers", np.array([int(number)], np.int64))
            self._write("keys", np.array([key], np.uint64))
            self._rows += 1

    def finish(self) -> None:
        self.manifest.fingerprint = digest(self._digests()[: _ARRAYS.index("numbers")])  # blank lines don't count
        self.manifest.save(self._journal.parent)
        self._journal.unlink(missing_ok=True)


@contextmanager
def write_corpus(folder: Path) -> Iterator[CorpusWriter]:
    with ExitStack() as stack:
        for name in _ARRAYS:
            (folder / name).touch()
        writer = CorpusWriter(folder, {name: stack.enter_context((folder / name).open("r+b")) for name in _ARRAYS})
        yield writer
    writer.finish()
