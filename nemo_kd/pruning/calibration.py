"""The calibration text, in batches of whole documents."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_kd.data import Sample
from nemo_kd.errors import UserError

Passage = tuple[np.ndarray, np.ndarray]  # its ids, and whether training has a loss at each
_BATCH_TOKENS = 2048


class Documents(NamedTuple):
    """One in each row, padded at its end. All three are [rows, length], on the host."""

    tokens: Tensor
    loss_mask: Tensor
    real: Tensor


def calibration_documents(samples: Iterable[Sample], tokens: int, window: int = 0) -> list[Passage]:
    """At most `tokens` tokens from the first samples, and at most `window` of them from any one document."""
    taken = []
    for ids, mask in _documents(samples):
        # The end of a document, since its start may be a prompt that every document shares.
        length = min(len(ids), tokens, window or tokens)
        taken.append((ids[-length:], mask[-length:]))
        if not (tokens := tokens - length):
            break
    if not taken:
        raise UserError("The calibration data has no counted token. Give data with text or answers in it.")
    return taken


def batched(documents: list[Passage]) -> list[Documents]:
    """Those of about one length share a batch, which so needs little padding. Within it they keep their order."""
    groups: list[list[int]] = []
    for index in sorted(range(len(documents)), key=lambda index: -len(documents[index][0])):
        if not groups or (len(groups[-1]) + 1) * len(documents[groups[-1][0]][0]) > _BATCH_TOKENS:
            groups.append([])
        groups[-1].append(index)
    in_order = (map(documents.__getitem__, sorted(group)) for group in groups)
    rows = ([(ids.astype(np.int64), mask, np.ones_like(mask)) for ids, mask in group] for group in in_order)
    return [
        Documents(*(pad_sequence(list(map(torch.tensor, each)), True) for each in zip(*group, strict=True)))
        for group in rows
    ]


def last_tokens(documents: list[Passage], tokens: int) -> list[Passage]:
    """The fewest documents at their end that hold this many tokens."""
    lengths = [len(ids) for ids, _ in reversed(documents)]
    return documents[-1 - int(np.searchsorted(np.cumsum(lengths), min(tokens, sum(lengths)))) :]


def _documents(samples: Iterable[Sample]) -> Iterator[Passage]:
    for sample in samples:
        starts = np.flatnonzero(sample["position_ids"] == 0)
        for ids, mask in zip(np.split(sample["tokens"], starts), np.split(sample["loss_mask"], starts), strict=True):
            if mask.any():
                end = np.flatnonzero(mask)[-1] + 1  # what follows is padding, or affects no loss
                yield ids[:end], mask[:end] > 0
