"""Rows that are decoded together, with their cache: which row has which pages, and the passes that come next."""

import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_kd.backends.decoding.cache import Pages, Pass
from nemo_kd.backends.decoding.decoder import Decoder
from nemo_kd.backends.sampling import PAGE, TOKENS_PER_PASS, Answer, Request, seed_of
from nemo_kd.portable.transfers import indices_to_device, to_device

_NOWHERE = 2**40  # the first position of a page that holds no token
Padding = Callable[[int, int], int]
"""From a count of rows or pages, and the most that there can be, to the count that a decode step is given."""


class Work(NamedTuple):
    step: Callable[[], Pass]  # made when its turn comes, as a decode step's takes memory for each page
    size: int  # its tokens, with padding
    tokens: Tensor | None  # None for those that the step before has chosen
    seeds: Tensor | None = None  # of a decode step: [real rows, 1]


@dataclass
class _Row:
    number: int
    request: Request
    slot: int
    tokens: list[int]  # the prompt, and the answer so far. The cache holds all but the last.
    pages: list[int] = field(default_factory=list)

    @property
    def left(self) -> int:
        return len(self.request.prompt) + self.request.limit - len(self.tokens)

    def place(self, position: int) -> int:
        return self.pages[position // PAGE] * PAGE + position % PAGE


class Lane:
    """A row that ends gives its place to a request that waits."""

    def __init__(self, decoder: Decoder, requests: dict[int, Request], slots: int, padded: Padding) -> None:
        # Those that may run longest start first, so that few are left to run alone at the end.
        self._waiting = collections.deque(sorted(requests.items(), key=lambda each: -each[1].limit))
        self._rows, self._padded, self._multiple = list[_Row](), padded, decoder.multiple
        needs = sorted(math.ceil((len(each.prompt) + each.limit - 1) / PAGE) for each in requests.values())[::-1]
        self._slots, self._pages, self._used = min(slots, len(requests)), max(sum(needs[:slots]), 2), 0
        self._free = list(range(self._slots))
        self.caches = [decoder.caches(chunk, self._pages + 1, self._slots + 1) for chunk in range(decoder.chunks)]

    def next_passes(self, steps: int) -> list[Work]:
        """The prompts that now have a place, and then up to so many decode steps."""
        new = []
        while self._waiting and self._free:
            number, request = self._waiting.popleft()
            new.append(_Row(number, request, self._free.pop(), list(request.prompt)))
        self._rows += new
        for row in self._rows:
            count = math.ceil((len(row.tokens) - 1 + min(steps, row.left)) / PAGE) - len(row.pages)
            row.pages += range(self._used, self._used + count)
            self._used += count
        steps = min(steps, max((row.left for row in self._rows), default=0))
        return [*map(self.prefill, _in_passes(new)), *(self._decode_steps(steps) if steps else ())]

    def prefill(self, rows: Sequence[_Row]) -> Work:
        """Of all but each one's last token, which the next decode step reads. With no rows, it is all padding."""
        lengths = [len(row.tokens) - 1 for row in rows]
        padding = -sum(lengths) % self._multiple if rows else self._multiple
        tokens = [token for row in rows for token in row.tokens[:-1]] + [0] * padding
        positions = [*itertools.chain.from_iterable(map(range, lengths))] + [0] * padding
        places = [row.place(position) for row in rows for position in range(len(row.tokens) - 1)]
        places += [self._pages * PAGE] * padding
        slots = [row.slot for row in rows] + [self._slots] * bool(padding)
        ids, at, into, kept = indices_to_device(*map(torch.tensor, (tokens, positions, places, slots)))
        return Work(partial(Pass, at, into, kept, (*lengths, *[padding] * bool(padding))), len(tokens), ids)

    def _decode_steps(self, count: int) -> Iterator[Work]:
        """All that they need goes to the device at once. A row that reaches its limit stays at its last position."""
        rows = self._rows
        size = math.ceil(self._padded(len(rows), self._slots) / self._multiple) * self._multiple
        tokens, slots, firsts = np.zeros(size, int), np.full(size, self._slots), np.full(size, self._used)
        positions, places = np.zeros((count, size), int), np.full((count, size), self._pages * PAGE)
        span, order = min(self._padded(self._used, self._pages), self._pages), list[int]()
        owners, starts = np.full(span, size - 1), np.full(span, _NOWHERE)
        for index, row in enumerate(rows):
            own = [len(row.tokens) - 1 + min(step, row.left - 1) for step in range(count)]
            positions[:, index], places[:, index] = own, list(map(row.place, own))
            tokens[index], slots[index], firsts[index] = row.tokens[-1], row.slot, len(order)
            owners[row.pages], starts[row.pages] = index, range(0, len(row.pages) * PAGE, PAGE)
            order += row.pages
        seeds = [[[seed_of(*row.request.key, len(row.tokens) + step)] for row in rows] for step in range(count)]
        columns = (tokens, seeds, positions, places, slots, owners, starts, [*order, *range(self._used, span)], firsts)
        ids, draws, at, into, *shared = indices_to_device(*map(torch.tensor, columns))
        for step in range(count):
            yield Work(partial(_decode_step, at[step], into[step], *shared), size, None if step else ids, draws[step])

    def take(self, chosen: Sequence[Sequence[int]], stop_tokens: Collection[int]) -> dict[int, Answer]:
        """From the tokens that each decode step chose, to the answers that have ended, without what followed."""
        ended: dict[int, Answer] = {}
        for row, tokens in zip(self._rows, zip(*chosen, strict=True), strict=True):
            for token in tokens:
                row.tokens.append(token)
                if token in stop_tokens or not row.left:
                    ended[row.number] = Answer(row.tokens[len(row.request.prompt) :], token not in stop_tokens)
                    self._free.append(row.slot)
                    break
        if ended:
            self._rows = [row for row in self._rows if row.number not in ended]
            self._close_gaps()
        return ended

    def _close_gaps(self) -> None:
        """The last pages fill those that were freed, so that a decode step reads no others than are in use."""
        held = {page for row in self._rows for page in row.pages}
        self._used = len(held)
        gaps = [page for page in range(self._used) if page not in held]
        if moves := dict(zip(sorted(held)[self._used - len(gaps) :], gaps, strict=True)):
            sources, targets = to_device(torch.tensor([list(moves), gaps]))
            for cache in itertools.chain.from_iterable(self.caches):
                cache.move_pages(sources, targets)
            for row in self._rows:
                row.pages = [moves.get(page, page) for page in row.pages]


def _in_passes(rows: Sequence[_Row]) -> list[list[_Row]]:
    passes: list[list[_Row]] = []
    tokens = TOKENS_PER_PASS
    for row in (row for row in rows if row.tokens[1:]):
        if tokens + len(row.tokens) - 1 > TOKENS_PER_PASS:  # a longer prompt is alone: Llama 4 counts places in a pass
            passes.append([])
            tokens = 0
        passes[-1].append(row)
        tokens += len(row.tokens) - 1
    return passes


def _decode_step(
    positions: Tensor, places: Tensor, slots: Tensor, owners: Tensor, starts: Tensor, by_row: Tensor, firsts: Tensor
) -> Pass:
    ages = (positions[owners] - starts)[:, None] - torch.arange(PAGE, device=owners.device)
    return Pass(positions, places, slots, pages=Pages(owners, ages, by_row, firsts))
