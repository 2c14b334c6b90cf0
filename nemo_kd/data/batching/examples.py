"""Samples of whole examples: one each, or several packed together."""

import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nemo_kd.data.batching.samples import (
    IGNORE_INDEX,
    Example,
    Prompt,
    Sample,
    counted_runs,
    make_sample,
    prompt_of_text,
)
from nemo_kd.data.corpus.storage import PREFIX, PROMPT_ALONE, VERSION, Corpus, MappedArray, array_hash
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Selection:
    """How rows become samples."""

    seq_length: int
    pack: bool
    answer_room: int = 0
    max_tokens: int | None = None


class Fit:
    """How a corpus's examples fit a length: which of them can become samples, and what the others lose."""

    def __init__(self, corpus: Corpus, selection: Selection, cache: Path) -> None:
        name = f"fit-{digest(VERSION, corpus.manifest.fingerprint, selection.seq_length, selection.answer_room)}"
        folder = cached_folder(cache / name, partial(_measure, corpus, selection))
        self.rows, self.counted = MappedArray(folder / "rows"), MappedArray(folder / "counted")
        self.counts = Counter[str](json.loads((folder / "counts.json").read_bytes()))


class ExampleSamples:
    """An example gives at most `seq_length` inputs, and the one token after them as a last label.

    A prompt alone takes up `answer_room` more tokens than it has, which stay padding until a model has answered.
    """

    def __init__(
        self, corpus: Corpus, fit: Fit, rows: np.ndarray, selection: Selection, cache: Path, teachers: Corpus | None
    ) -> None:
        """`rows` are some of those that `fit`. `teachers` has the same rows as the teacher reads them."""
        self._corpus, self._teachers, self._seq_length = corpus, teachers, selection.seq_length
        name = f"samples-{digest(VERSION, corpus.manifest.fingerprint, vars(selection), array_hash(rows))}"
        folder = cached_folder(cache / name, partial(_plan, corpus, fit, rows, selection))
        self._rows, self._bounds = MappedArray(folder / "rows"), MappedArray(folder / "bounds")
        self.counts = Counter[str](json.loads((folder / "counts.json").read_bytes()))

    def __len__(self) -> int:
        return self.counts["samples"]

    def places(self, index: int) -> list[str]:
        return [self._corpus.place(row) for row in self._rows_of(index)]

    def prompts(self, index: int) -> list[Prompt]:
        return [self._prompt(row) for row in self._rows_of(index)]

    def _prompt(self, row: int) -> Prompt:
        span = self._corpus.span(row)
        tokens = self._corpus.tokens.values[span][: self._seq_length].astype(np.int64)
        labels = self._corpus.labels.values[span][: self._seq_length + 1]
        answers, frame = counted_runs(labels >= 0), self._frame(row)
        if alone := labels[0] == PROMPT_ALONE:
            prompt = Prompt(tokens, alone=True)
        else:
            first, stop = answers[-1].start, answers[-1].stop
            prompt = Prompt(tokens[:first], alone=False) if first else prompt_of_text(tokens[:stop])
        if frame and not frame.is_prefix:
            asked = frame.tokens[: None if alone else counted_runs(frame.counted)[len(answers) - 1].start]
            frame = Example(asked, np.zeros(len(asked), bool))
        return prompt._replace(frame=frame)

    def frames(self, index: int) -> list[Example | None]:
        return [self._frame(row) for row in self._rows_of(index)]

    def _frame(self, row: int) -> Example | None:
        if (corpus := self._teachers) is None:
            return None
        span = corpus.span(row)
        tokens, labels = corpus.tokens.values[span].astype(np.int64), corpus.labels.values[span]
        if not len(labels) or labels[0] == PREFIX:
            return Example(tokens, labels >= 0, is_prefix=True)
        if self._corpus.labels.values[self._corpus.offsets.values[row]] >= 0:  # the student's has no prompt
            size = (labels >= 0).argmax()
            return Example(tokens[:size], np.zeros(size, bool), is_prefix=True)
        return Example(tokens, labels >= 0)

    def added_for_teacher(self, prefix: int) -> tuple[int, int]:
        """The most tokens that the teacher's prompts add to an example, and to a sequence."""
        if not len(self):
            return 0, 0
        added = np.full(self._corpus.rows, prefix)
        if self._teachers:
            ours, theirs = (
                corpus.lengths() - _counted_tokens(corpus, self._seq_length)[1]
                for corpus in (self._corpus, self._teachers)
            )
            added = np.where(self._teachers.prefix_rows(), theirs, np.maximum(theirs - ours, 0))
        added = added[self._rows.values]
        return int(added.max()), int(np.add.reduceat(added, self._bounds.values[:-1]).max())

    def _rows_of(self, index: int) -> np.ndarray:
        return self._rows.values[self._bounds.values[index] : self._bounds.values[index + 1]]

    def __getitem__(self, index: int) -> Sample:
        tokens, labels = [], []
        for row in self._rows_of(index):
            start, end = self._corpus.offsets.values[row : row + 2]
            stop = min(end, start + self._seq_length)
            tokens.append(self._corpus.tokens.values[start:stop])
            labels.append(self._corpus.labels.values[start + 1 : min(end, stop + 1)])
            if stop == end:
                labels.append(np.array([IGNORE_INDEX]))
        restarts = np.cumsum([len(example) for example in tokens])[:-1]
        return make_sample(self._seq_length, np.concatenate(tokens), np.concatenate(labels), restarts)


def _measure(corpus: Corpus, selection: Selection, folder: Path) -> None:
    lengths, first_labels = corpus.lengths(), corpus.first_labels()
    counted, counted_if_whole = _counted_tokens(corpus, selection.seq_length)
    alone = first_labels == PROMPT_ALONE
    kept = np.where(alone, lengths < selection.seq_length, counted > 0)
    np.flatnonzero(kept).tofile(folder / "rows")
    counted.tofile(folder / "counted")
    is_too_long = np.where(alone, ~kept, counted < counted_if_whole)
    counts = {
        "examples": (alone | (counted_if_whole > 0)).sum(),
        "longest": (lengths + alone * selection.answer_room)[is_too_long].max(initial=0),
        "truncated": (kept & is_too_long).sum(),
        "answer_cut_off": (~kept & ~alone & is_too_long).sum(),
        "no_room": (~kept & alone).sum(),
        "no_answer": (~alone & (counted_if_whole == 0)).sum(),
        "all_counted": (kept & (first_labels >= 0) & (counted_if_whole == lengths - 1)).sum(),
    }
    _write_counts(folder, counts)


def _plan(corpus: Corpus, fit: Fit, rows: np.ndarray, selection: Selection, folder: Path) -> None:
    lengths, alone = corpus.lengths(), corpus.first_labels() == PROMPT_ALONE
    sizes = np.minimum(lengths + alone * min(selection.answer_room, selection.seq_length), selection.seq_length)
    if selection.max_tokens is not None:
        rows = rows[_within(sizes[rows], selection.max_tokens)]
    samples = best_fit(sizes[rows], selection.seq_length) if selection.pack else np.arange(len(rows))
    rows[np.argsort(samples, kind="stable")].tofile(folder / "rows")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(samples))])
    bounds.tofile(folder / "bounds")
    counts = {
        "samples": len(bounds) - 1,
        "rows": len(rows),
        "tokens": sizes[rows].sum(),
        "counted": fit.counted.values[rows].sum(),
        "prompts": alone[rows].sum(),
        "room": (sizes - lengths)[rows][alone[rows]].sum(),
    }
    _write_counts(folder, counts)


def _write_counts(folder: Path, counts: dict[str, int]) -> None:
    (folder / "counts.json").write_text(json.dumps({name: int(count) for name, count in counts.items()}))


def unanswered_rows(corpus: Corpus) -> np.ndarray:
    """Those with no loss token, at any length."""
    return np.flatnonzero(_counted_tokens(corpus, 1)[1] == 0)


def _counted_tokens(corpus: Corpus, seq_length: int) -> np.ndarray:
    """[2, rows]: the loss tokens of each row, after truncation and before."""
    counts = [np.zeros((2, 0), np.int64)]
    for labels, starts, ends in in_blocks(corpus):
        before = np.concatenate([[0], np.cumsum(labels != IGNORE_INDEX)])
        starts = np.minimum(starts + 1, ends)  # nothing predicts the first token
        stops = np.stack([np.minimum(starts + seq_length, ends), ends])
        counts.append(before[stops] - before[starts])
    return np.concatenate(counts, axis=1)


def in_blocks(corpus: Corpus) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The labels of a few rows at a time, and where among them each row starts and ends."""
    for first in range(0, corpus.rows, _ROWS_AT_ONCE):
        offsets = corpus.offsets.values[first : first + _ROWS_AT_ONCE + 1]
        yield corpus.labels.values[offsets[0] : offsets[-1]], offsets[:-1] - offsets[0], offsets[1:] - offsets[0]


def _within(sizes: np.ndarray, budget: int) -> np.ndarray:
    """A fixed choice of rows, from all through the data, whose sizes add up to no more than the budget."""
    order = np.argsort(np.arange(len(sizes), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    order = order[sizes[order] <= budget]
    return np.sort(order[np.cumsum(sizes[order]) <= budget])


def best_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """The sample that each example goes in: longest first, each into the fullest sample that has room."""
    samples = np.empty(len(sizes), np.int64)
    with_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the sorted keys of `with_room` that have a sample
    count = 0
    for example in np.argsort(-sizes, kind="stable"):
        size = int(sizes[example])
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            sample, room, count = count, capacity, count + 1
        else:
            room = rooms[at]
            sample = with_room[room].pop()
            if not with_room[room]:
                del rooms[at]
        samples[example] = sample
        if not with_room[room - size]:
            bisect.insort(rooms, room - size)
        with_room[room - size].append(sample)
    return samples
