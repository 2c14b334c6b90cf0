"""What the trainer is given."""

from typing import Protocol

import numpy as np

UNCOUNTED = -100

Sample = dict[str, np.ndarray]
"""`tokens`, `labels` (shifted; 0 where uncounted), `loss_mask` and `position_ids`, each of `seq_length`."""


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...

    def places(self, index: int, /) -> list[str]:
        """Where in the user's files a sample comes from."""


def make_sample(seq_length: int, tokens: np.ndarray, labels: np.ndarray, restarts: np.ndarray | None = None) -> Sample:
    """Pad on the right. `labels` are shifted already, and positions start again at each index in `restarts`."""
    sample = blank_sample(seq_length)
    counted = labels != UNCOUNTED
    sample["tokens"][: len(tokens)] = tokens
    sample["labels"][: len(labels)] = np.where(counted, labels, 0)
    sample["loss_mask"][: len(labels)] = counted
    if restarts is not None:
        starts = np.zeros(seq_length, np.int64)
        starts[restarts] = restarts
        sample["position_ids"] -= np.maximum.accumulate(starts)
    return sample


def blank_sample(seq_length: int) -> Sample:
    """A sample that counts nothing, to fill a last batch."""
    return {
        "tokens": np.zeros(seq_length, np.int64),
        "labels": np.zeros(seq_length, np.int64),
        "loss_mask": np.zeros(seq_length, np.float32),
        "position_ids": np.arange(seq_length, dtype=np.int64),
    }
