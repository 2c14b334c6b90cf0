"""A tokenized source on disk: flat arrays that every rank maps into memory. Megatron's tokens stay in its file."""

import bisect
import itertools
import json
import os
import re
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from nemo_kd.data.batching.samples import IGNORE_INDEX
from nemo_kd.data.notices import Tally, add_to_tally
from nemo_kd.data.rows import Record
from nemo_kd.data.sources.decoding import OnBytes
from nemo_kd.data.sources.finding import IndexedPair
from nemo_kd.errors import UserError
from nemo_kd.files.atomic import write_text
from nemo_kd.files.hashing import digest
from nemo_kd.portable.startup import import_megatron

VERSION = 1
"""Part of every fingerprint, which checkpoints and recordings store. It changes only with the form of the arrays."""
PROMPT_ALONE = -200
"""As a row's first label, which is never trained on, this marks a prompt that awaits its answer."""
PREFIX = -300
"""In the teacher's corpus, this first label marks a row that only goes before the student's."""
_BLOCK = 1 << 22
_ARRAYS = ("tokens", "labels", "offsets", "numbers", "keys", "teachers")
_NUMBERED = re.compile(r"(.*, (?:line|row) )(\d+)", re.DOTALL)


class MappedArray:
    """An array in a file, opened on first use. It pickles as its path."""

    def __init__(self, path: Path, dtype: str = "int64") -> None:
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

    @property
    def filled_rows(self) -> int:
        return sum(self.shapes.values()) - self.empty_rows

    def save(self, folder: Path) -> None:
        (folder / "manifest.json").write_text(json.dumps(vars(self), indent=1), encoding="utf-8")


class Corpus:
    """Row `i` is `tokens[offsets[i]:offsets[i + 1]]`. `labels` are unshifted, and exist for examples only.

    `keys` has a hash of the source's row that each comes from, which is the same for any tokenizer and template.
    Under several teachers, `teachers` has the number of the one that each row names.
    """

    def __init__(self, folder: Path, tokens_file: Path | None = None) -> None:
        self.manifest = Manifest(**json.loads((folder / "manifest.json").read_bytes()))
        self.tokens = MappedArray(tokens_file or folder / "tokens", self.manifest.dtype)
        self.labels = MappedArray(folder / "labels", "int32")
        self.offsets = MappedArray(folder / "offsets")
        self.numbers = MappedArray(folder / "numbers")
        self.keys = MappedArray(folder / "keys", "uint64")
        self.teachers = MappedArray(folder / "teachers", "int16")
        self.rows, self.size = len(self.offsets.values) - 1, int(self.offsets.values[-1])

    def span(self, row: int) -> slice:
        return slice(*self.offsets.values[row : row + 2])

    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets.values)

    def place(self, row: int) -> str:
        """Where the user finds a row."""
        if not (places := self.manifest.places):
            return f"{self.tokens.path}, the document at token {self.offsets.values[row]:,}"
        _, start = places[bisect.bisect_right(places, row, key=lambda place: place[0]) - 1]
        return f"{start}{self.numbers.values[row] or ''}"

    def first_labels(self) -> np.ndarray:
        """Of each row. One that is empty has `IGNORE_INDEX`."""
        firsts, filled = np.full(self.rows, IGNORE_INDEX), self.lengths() > 0
        firsts[filled] = self.labels.values[self.offsets.values[:-1][filled]]
        return firsts

    def prefix_rows(self) -> np.ndarray:
        return (self.first_labels() == PREFIX) | (self.lengths() == 0)

    def id_problems(self, vocab_size: int, whose: str) -> Iterator[str]:
        if self.manifest.highest_id >= vocab_size:
            yield (
                f"{self.manifest.highest_id_place}: the id {self.manifest.highest_id} is beyond the {whose} vocabulary "
                f"of {vocab_size}. Tokenize the data with the {whose} tokenizer."
            )


def key_of_ids(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids, np.int32).data)


def array_hash(values: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values).tobytes())


@dataclass
class Position:
    """How far reading has come: in which file, at which of its records, and after how many segments of that."""

    file: int = 0
    record: int = 0
    pieces: int = 0

    def rest_of(self, files: list[Iterator[Record]]) -> Iterator[Record]:
        """The records from here on. It moves along as they are taken."""
        for records in files[self.file :]:
            for record in itertools.islice(records, self.record, None):
                yield record
                self.record, self.pieces = self.record + 1, 0
            self.file, self.record = self.file + 1, 0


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

    def count(self, record: Record) -> None:
        self.manifest.shapes[record.shape] += 1
        self.manifest.teacher_contexts += bool(record.teacher_only)
        add_to_tally(self.manifest.notices, record.notices, record.place)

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

    def name_teacher(self, number: int) -> None:
        self._write("teachers", np.array([number], np.int16))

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


def index_pair(pair: IndexedPair, folder: Path, progress: OnBytes) -> None:
    """Check every id of the pair, and hash each document."""
    offsets, dtype = _document_offsets(pair)
    tokens_file = pair.paths[0]
    manifest = Manifest(dtype=dtype.name, shapes={"Megatron documents": len(offsets) - 1})
    offsets = np.unique(offsets)
    manifest.empty_rows = manifest.shapes["Megatron documents"] - (len(offsets) - 1)
    content = xxhash.xxh3_128(offsets.tobytes())
    with tokens_file.open("rb") as file:
        for start in range(0, int(offsets[-1]), _BLOCK):
            ids = np.fromfile(file, dtype, _BLOCK)
            content.update(ids.data)
            progress(ids.nbytes)
            lowest, highest = int(ids.argmin()), int(ids.argmax())
            low, high = (f"{tokens_file}, token {start + at:,}" for at in (lowest, highest))
            if ids[lowest] < 0:
                raise UserError(f"{low}: the id {ids[lowest]} is negative. Write the pair again with a wider dtype.")
            if ids[highest] > manifest.highest_id:
                manifest.highest_id, manifest.highest_id_place = int(ids[highest]), high
    manifest.fingerprint = content.hexdigest()
    offsets.tofile(folder / "offsets")
    tokens = MappedArray(tokens_file, dtype.name).values
    keys = (key_of_ids(tokens[start:end]) for start, end in itertools.pairwise(offsets))
    np.fromiter(keys, np.uint64, len(offsets) - 1).tofile(folder / "keys")
    manifest.save(folder)


def _document_offsets(pair: IndexedPair) -> tuple[np.ndarray, np.dtype]:
    datasets = import_megatron("megatron.core.datasets.indexed_dataset")
    tokens_file, index_file = pair.paths
    try:
        # Megatron's destructor fails on a dataset that it couldn't open, so the likely faults are found first.
        _check_index_header(index_file)
        dataset = datasets.IndexedDataset(str(pair.prefix), mmap=False)
    except (AssertionError, ValueError, IndexError, struct.error) as error:
        raise UserError(
            f"{index_file} is cut off, or is not an index that Megatron-Core reads. Copy or write it again."
        ) from error
    dtype = np.dtype(dataset.index.dtype)
    starts = np.concatenate([[0], np.cumsum(dataset.sequence_lengths, dtype=np.int64)])
    if dtype.kind not in "iu" or not np.array_equal(starts[:-1] * dtype.itemsize, dataset.index.sequence_pointers):
        raise UserError(f"{index_file} doesn't describe consecutive token ids. Write it with IndexedDatasetBuilder.")
    expected, found = int(starts[-1]) * dtype.itemsize, tokens_file.stat().st_size
    if expected != found:
        raise UserError(f"{tokens_file} has {found:,} bytes, but its index describes {expected:,}. Copy both again.")
    return starts[dataset.document_indices], dtype


def _check_index_header(path: Path) -> None:
    header = struct.Struct("<9sQBQQ")
    with path.open("rb") as file:
        magic, _, _, sequences, documents = header.unpack(file.read(header.size))
    if magic != b"MMIDIDX\0\0" or path.stat().st_size < header.size + 12 * sequences + 8 * documents:
        raise ValueError(path)
