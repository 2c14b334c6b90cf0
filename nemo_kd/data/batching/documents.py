"""Samples of plain text: the documents run on, end to end, and are cut every `seq_length` tokens."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nemo_kd.data.batching.samples import IGNORE_INDEX, Example, Prompt, Sample, make_sample, prompt_of_text
from nemo_kd.data.corpus.storage import Corpus, MappedArray, array_hash
from nemo_kd.files.cache import cached_folder


class DocumentSamples:
    """Windows over some runs of a corpus. Neighbours share one token, so that each is predicted exactly once.

    A document's first token is never a loss token: nothing before it belongs to it.
    """

    def __init__(
        self, corpus: Corpus, runs: np.ndarray, seq_length: int, pack: bool, cache: Path, max_tokens: int | None = None
    ) -> None:
        self._corpus, self._seq_length, self._pack = corpus, seq_length, pack

        def build(folder: Path) -> None:
            runs[:, 0].tofile(folder / "starts")
            np.append(0, np.cumsum(runs[:, 1] - runs[:, 0])).tofile(folder / "edges")

        folder = cached_folder(cache / f"runs-{array_hash(runs)}", build)  # there may be too many to send to the ranks
        self._starts = MappedArray(folder / "starts")  # of each run, in the corpus
        self._edges = MappedArray(folder / "edges")  # between the runs, laid end to end
        tokens = int(self._edges.values[-1])
        self._width = min(seq_length, max_tokens or seq_length)
        self._count = self._windows = -(-max(tokens - 1, 0) // self._width)
        if max_tokens is not None and tokens - 1 > max_tokens:
            self._count = max_tokens // self._width
            tokens = self._count * self._width
        self.counts = Counter(samples=self._count, tokens=tokens, text=tokens)

    def __len__(self) -> int:
        return self._count

    def places(self, index: int) -> list[str]:
        ends = (np.searchsorted(self._corpus.offsets.values, [at + 1, at + size]) for at, size in self._parts(index))
        return list(dict.fromkeys(self._corpus.place(row) for low, high in ends for row in range(low - 1, high)))

    def _parts(self, index: int) -> Iterator[tuple[int, int]]:
        """The start in the corpus, and the size, of each run's share of a window."""
        at, edges = index * self._windows // self._count * self._width, self._edges.values
        end = min(at + self._width + 1, int(edges[-1]))
        while at < end:
            run = np.searchsorted(edges, at, "right") - 1
            size = int(min(end, edges[run + 1]) - at)
            yield self._starts.values[run] + at - edges[run], size
            at += size

    def _window(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens, and where among them another document begins."""
        offsets = self._corpus.offsets.values
        parts, boundaries, length = [], [], 0
        for start, size in self._parts(index):
            parts.append(self._corpus.tokens.values[start : start + size])
            low, high = np.searchsorted(offsets, [start + 1, start + size])
            boundaries += [np.array([length]), offsets[low:high] - start + length]
            length += size
        return np.concatenate(parts).astype(np.int64), np.concatenate(boundaries)[1:]

    def prompts(self, index: int) -> list[Prompt]:
        tokens, firsts = self._window(index)
        prompt = prompt_of_text(tokens[: self._width])
        return [prompt._replace(tokens=prompt.tokens[: firsts[0]]) if self._pack and len(firsts) else prompt]

    def frames(self, index: int) -> list[Example | None]:
        return []

    def added_for_teacher(self, prefix: int) -> tuple[int, int]:
        """The most tokens that the teacher's prompts add to an example, and to a sequence."""
        if not (self._pack and prefix and self.counts["tokens"]):
            return prefix, prefix
        offsets, edges = self._corpus.offsets.values, self._edges.values
        firsts = [edges]
        for start, edge, size in zip(self._starts.values, edges, np.diff(edges), strict=False):
            firsts.append(offsets[slice(*np.searchsorted(offsets, [start + 1, start + size]))] - start + edge)
        return prefix, prefix * (int(np.bincount(np.concatenate(firsts) // self._width).max()) + 1)

    def __getitem__(self, index: int) -> Sample:
        tokens, firsts = self._window(index)
        labels = tokens[1:].copy()
        labels[firsts - 1] = IGNORE_INDEX
        restarts = firsts[firsts < self._width] if self._pack else None
        return make_sample(self._seq_length, tokens[: self._width], labels, restarts)
