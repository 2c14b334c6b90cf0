"""Choosing the held-out part. It depends on the data and the fraction, never on the seed."""

import numpy as np

_MOST_RUNS = 1024
_TOKEN_RUN = 512
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def held_out_runs(count: int, fraction: float, shortest: int = 1) -> np.ndarray:
    """[runs, 2] starts and ends that cover `fraction` of `count` items, from all through them.

    Both sides get at least `shortest` items, or nothing is held out.
    """
    if not fraction or count < 2 * shortest:
        return np.empty((0, 2), np.int64)
    held = min(max(round(count * fraction), shortest), count - shortest)
    return _spread(count, held, min(held // shortest, _MOST_RUNS))


def _spread(count: int, held: int, runs: int) -> np.ndarray:
    taken = np.arange(runs + 1) * held // runs
    # An irrational offset within each stretch keeps the runs from locking on to a period in the data.
    left = ((np.arange(runs) + np.arange(1, runs + 1) * _GOLDEN_RATIO % 1) / runs * (count - held + 1)).astype(np.int64)
    return np.stack([left + taken[:-1], left + taken[1:]], axis=1)


def held_out_tokens(offsets: np.ndarray, fraction: float) -> np.ndarray:
    """Runs of tokens: whole documents if those come near the fraction, else passages out of the documents."""
    size, documents = int(offsets[-1]), len(offsets) - 1
    if not fraction or size < 4:
        return np.empty((0, 2), np.int64)
    runs = offsets[held_out_runs(documents, fraction)]
    share = np.diff(runs).sum() / size
    if documents >= 10 and fraction / 4 <= share <= min(max(2 * fraction, 0.15), (1 + fraction) / 2):
        return runs
    held = min(max(round(size * fraction), 2), size - 2)
    return _spread(size, held, min(max(min(held, size - held) // _TOKEN_RUN, 1), _MOST_RUNS))


def complement(runs: np.ndarray, count: int) -> np.ndarray:
    rest = np.concatenate([[0], runs.ravel(), [count]]).reshape(-1, 2)
    return rest[rest[:, 0] < rest[:, 1]]
