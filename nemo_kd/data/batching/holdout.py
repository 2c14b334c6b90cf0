"""Dividing the data between training and validation. Rows are known by their content, so equal ones stay together."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nemo_kd.data.corpus.storage import Corpus, key_of_ids
from nemo_kd.data.sources.finding import Source

_MOST_RUNS = 1024
_TOKEN_RUN = 512
_FEW_DOCUMENTS = 10
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_NO_RUNS, _NO_KEYS = np.empty((0, 2), np.int64), np.empty(0, np.uint64)


@dataclass(frozen=True)
class Split:
    """What a run or a recording keeps for as long as it lives."""

    fraction: float
    """The share that is held out of the training data."""
    by_content: bool = True
    """Otherwise rows are held out by position, and none of `data.val_path` is looked for among the training rows."""
    avoids_val_path: bool = True
    """Rows that are in both are validated on. Otherwise they are trained on."""


class UsableRows(NamedTuple):
    """A corpus, and those of its rows that can become samples."""

    corpus: Corpus
    usable: np.ndarray

    @property
    def keys(self) -> np.ndarray:
        return self.corpus.keys.values[self.usable]

    def ids(self, row: int) -> np.ndarray:
        return self.corpus.tokens.values[self.corpus.span(row)]

    @property
    def came_tokenized(self) -> bool:
        return any(self.corpus.keys.values[row] == key_of_ids(self.ids(row)) for row in self.usable[:1])

    def part(self, chosen: np.ndarray) -> np.ndarray:
        """Of examples, the numbers of those rows. Of documents, [runs, 2] starts and ends among the tokens."""
        rows, offsets = self.usable[chosen], self.corpus.offsets.values
        return rows if self.corpus.manifest.has_labels else _merged(np.stack([offsets[rows], offsets[rows + 1]], 1))

    def without(self, part: np.ndarray) -> np.ndarray:
        if self.corpus.manifest.has_labels:
            return np.setdiff1d(self.usable, part, assume_unique=True)
        rest = np.concatenate([[0], part.ravel(), [self.corpus.size]]).reshape(-1, 2)
        return rest[rest[:, 0] < rest[:, 1]]


_BySource = Mapping[Source, UsableRows]


class Division:
    """Each source's part, in the form that `UsableRows.part` gives."""

    def __init__(self, training: _BySource, validation: _BySource, split: Split) -> None:
        self.held_out = _held_out(training, split)
        self.trained = {name: rows.without(self.held_out[name]) for name, rows in training.items()}
        self.validated = {name: rows.part(np.ones(len(rows.usable), bool)) for name, rows in validation.items()}
        self.shared: dict[Source, int] = {}
        """How many of a source's rows it leaves to the other side."""
        self.is_one_set = False
        """Both sides are the same rows, which is a request to measure the fit to the training data."""
        if not validation:
            return
        ours, theirs = _comparable_keys(training, validation), _comparable_keys(validation, training)
        wanted = _union(list(theirs.values()))
        common = {name: _among(keys, wanted) for name, keys in ours.items()}
        found = _union([keys[common[name]] for name, keys in ours.items()])
        self.is_one_set = not split.fraction and len(found) == len(wanted) and all(map(np.all, common.values()))
        if self.is_one_set or not split.by_content:
            return
        if split.avoids_val_path:
            for name, rows in training.items():
                self.trained[name] = rows.without(rows.part(common[name]))
                self.shared[name] = int(common[name].sum())
            return
        seen = _union(
            [ours[name][common[name] & _touched(rows, self.trained[name])] for name, rows in training.items()]
        )
        for name, rows in validation.items():
            self.validated[name] = rows.part(~(is_seen := _among(theirs[name], seen)))
            self.shared[name] = int(is_seen.sum())


def _comparable_keys(side: _BySource, other: _BySource) -> dict[Source, np.ndarray]:
    """A row of text takes the key of its tokens if the other side has those, with or without a start and an end."""
    keys = {name: rows.keys for name, rows in side.items()}
    texts = [name for name, rows in side.items() if not rows.came_tokenized]
    if texts and len(known := _union([rows.keys for rows in other.values() if rows.came_tokenized])):
        for name, cut in itertools.product(texts, [slice(start, end) for start in (0, 1) for end in (None, -1)]):
            found = np.fromiter((key_of_ids(side[name].ids(row)[cut]) for row in side[name].usable), np.uint64)
            keys[name] = np.where(_among(found, known), found, keys[name])
    return keys


def _held_out(training: _BySource, split: Split) -> dict[Source, np.ndarray]:
    if not split.by_content:
        return {name: _by_position(rows, split.fraction) for name, rows in training.items()}
    chosen = [_chosen(rows, split.fraction) for rows in training.values()] if split.fraction else []
    keys, passages = _union([keys for keys, _ in chosen]), [passage for _, passages in chosen for passage in passages]
    parts = {name: rows.part(_among(rows.keys, keys)) for name, rows in training.items()}
    for name, rows in training.items() if passages else ():
        if not rows.corpus.manifest.has_labels:
            parts[name] = _merged(np.concatenate([parts[name], *_in_each_copy(rows.corpus, passages)]))
    return parts


def _chosen(rows: UsableRows, fraction: float) -> tuple[np.ndarray, list[tuple[np.uint64, int, int]]]:
    """The keys of whole rows or, where documents are few or too unequal, passages: a key, a start and an end."""
    keys, corpus = rows.keys, rows.corpus
    if not len(keys):
        return _NO_KEYS, []
    # A row's side follows from its key alone, except that each side gets at least one.
    low, high = keys.min(), keys.max()
    is_held = ((keys < np.uint64(fraction * 2**64)) | (keys == low)) & (keys != high)
    if corpus.manifest.has_labels:
        return keys[is_held], []
    lengths = corpus.lengths()
    if _is_near(lengths[is_held].sum() / corpus.size, fraction) and len(np.unique(keys[:10_000])) >= _FEW_DOCUMENTS:
        return keys[is_held], []
    firsts = np.sort(np.unique(keys, return_index=True)[1])
    edges = np.append(0, lengths[firsts].cumsum())
    return _NO_KEYS, [
        (keys[firsts[at]], max(start - edges[at], 0), min(end, edges[at + 1]) - edges[at])
        for start, end in _passages(int(edges[-1]), fraction)
        for at in range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, end))
    ]


def _in_each_copy(corpus: Corpus, passages: list[tuple[np.uint64, int, int]]) -> list[np.ndarray]:
    keys, offsets = corpus.keys.values, corpus.offsets.values
    copies: dict[np.uint64, list[int]] = {}
    for row in np.flatnonzero(_among(keys, _union([np.array([key for key, _, _ in passages])]))):
        copies.setdefault(keys[row], []).append(row)
    return [
        np.minimum(offsets[row] + [[start, end]], offsets[row + 1])
        for key, start, end in passages
        for row in copies.get(key, ())
    ]


def _by_position(rows: UsableRows, fraction: float) -> np.ndarray:
    corpus, count = rows.corpus, len(rows.usable)
    held = min(max(round(count * fraction), 1), count - 1)
    runs = _spread(count, held, min(held, _MOST_RUNS)) if fraction and count > 1 else _NO_RUNS
    if corpus.manifest.has_labels:
        return np.concatenate([rows.usable[:0], *(rows.usable[start:end] for start, end in runs)])
    runs = corpus.offsets.values[runs]
    if count >= _FEW_DOCUMENTS and _is_near(np.diff(runs).sum() / corpus.size, fraction):
        return runs
    return _passages(corpus.size, fraction)


def _is_near(share: float, fraction: float) -> bool:
    return fraction / 4 <= share <= min(max(2 * fraction, 0.15), (1 + fraction) / 2)


def _passages(size: int, fraction: float) -> np.ndarray:
    if not fraction or size < 4:
        return _NO_RUNS
    held = min(max(round(size * fraction), 2), size - 2)
    return _spread(size, held, min(max(min(held, size - held) // _TOKEN_RUN, 1), _MOST_RUNS))


def _spread(count: int, held: int, runs: int) -> np.ndarray:
    """[runs, 2] starts and ends that cover `held` of `count` items, from all through them."""
    taken = np.arange(runs + 1) * held // runs
    # An irrational offset within each stretch keeps the runs from locking on to a period in the data.
    left = ((np.arange(runs) + np.arange(1, runs + 1) * _GOLDEN_RATIO % 1) / runs * (count - held + 1)).astype(np.int64)
    return np.stack([left + taken[:-1], left + taken[1:]], axis=1)


def _touched(rows: UsableRows, part: np.ndarray) -> np.ndarray:
    """Whether each usable row has a token in the part."""
    if rows.corpus.manifest.has_labels:
        return np.isin(rows.usable, part)
    offsets = rows.corpus.offsets.values
    return np.searchsorted(part[:, 1], offsets[:-1], "right") < np.searchsorted(part[:, 0], offsets[1:])


def _union(keys: list[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([_NO_KEYS, *keys]))


def _among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`known` is sorted. Unlike `np.isin`, this leaves the many `keys` unsorted."""
    return known[np.searchsorted(known, keys) % len(known)] == keys if len(known) else np.zeros(len(keys), bool)


def _merged(runs: np.ndarray) -> np.ndarray:
    if not len(runs):
        return _NO_RUNS
    starts, ends = runs[np.argsort(runs[:, 0], kind="stable")].T
    ends = np.maximum.accumulate(ends)
    has_gap = starts[1:] > ends[:-1]
    return np.stack([starts[np.append(True, has_gap)], ends[np.append(has_gap, True)]], 1)
