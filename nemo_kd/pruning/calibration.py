"""Passes over the calibration text: its batches of whole documents with no padding, and their progress."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nemo_kd.data import Sample
from nemo_kd.errors import UserError
from nemo_kd.files.privacy import is_on_screen

log = logging.getLogger(__name__)

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 60.0
_BATCH_TOKENS = 2048
_doing = ""


@dataclass(frozen=True)
class Documents:
    """Documents laid end to end. Attention stays inside each, and its positions start at 0."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    loss_mask: Tensor  # [tokens], whether training has a loss there
    lengths: list[int]


def calibration_batches(samples: Iterable[Sample], tokens: int, device: str, window: int = 0) -> list[Documents]:
    """At most `tokens` tokens from the first samples, and at most `window` of them from any one document."""
    groups: list[list[tuple[np.ndarray, np.ndarray]]] = []
    room = 0
    for ids, mask in _documents(samples):
        # The end of a document, since its start may be a prompt that every document shares.
        length = min(len(ids), tokens, window or tokens)
        if length > room:
            groups.append([])
            room = _BATCH_TOKENS
        groups[-1].append((ids[-length:], mask[-length:]))
        room -= length
        tokens -= length
        if not tokens:
            break
    if not groups:
        raise UserError("The calibration data has no counted token. Give data with text or answers in it.")
    return [
        Documents(
            tokens=torch.from_numpy(np.concatenate([ids for ids, _ in group]).astype(np.int64)).to(device),
            positions=torch.cat([torch.arange(len(ids)) for ids, _ in group]).to(device),
            loss_mask=torch.from_numpy(np.concatenate([mask for _, mask in group])).to(device),
            lengths=[len(ids) for ids, _ in group],
        )
        for group in groups
    ]


def last_tokens(batches: list[Documents], tokens: int) -> Documents:
    """As one batch, the fewest documents at their end that hold this many tokens."""
    lengths = [length for batch in batches for length in batch.lengths]
    lengths = lengths[-1 - int(np.searchsorted(np.cumsum(lengths[::-1]), min(tokens, sum(lengths)))) :]
    columns = (torch.cat([getattr(batch, name) for batch in batches]) for name in ("tokens", "positions", "loss_mask"))
    ids, positions, loss_mask = (column[-sum(lengths) :] for column in columns)
    return Documents(ids, positions, loss_mask, lengths)


def _documents(samples: Iterable[Sample]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for sample in samples:
        starts = np.flatnonzero(sample["position_ids"] == 0)
        for ids, mask in zip(np.split(sample["tokens"], starts), np.split(sample["loss_mask"], starts), strict=True):
            if mask.any():
                end = np.flatnonzero(mask)[-1] + 1  # what follows is padding, or affects no loss
                yield ids[:end], mask[:end] > 0


def with_progress(items: Sequence[T], name: str, unit: str) -> Iterator[T]:
    """With a bar on a screen. For a log, it notes where it is."""
    global _doing
    for number, item in enumerate(tqdm(items, name, unit=unit, disable=not is_on_screen(), leave=False), 1):
        _doing = f"{name}, {unit} {number:,} of {len(items):,}"
        yield item


@contextlib.contextmanager
def lines_in_a_log() -> Iterator[None]:
    """A line of progress each minute. From a thread, as one item may take longer than a minute."""
    global _doing
    _doing, started, over = "Measuring the source", time.monotonic(), threading.Event()

    def write() -> None:
        while not over.wait(SECONDS_BETWEEN_LINES) and not is_on_screen():
            log.info("Pruning: %s (%s)", _doing, tqdm.format_interval(time.monotonic() - started))

    threading.Thread(target=write, daemon=True).start()
    try:
        yield
    finally:
        over.set()
