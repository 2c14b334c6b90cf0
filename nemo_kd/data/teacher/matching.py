"""The stretches that two renderings of one answer have in common. The texts have a character for each byte."""

import difflib
import itertools
import os
import re
from collections.abc import Iterator

END = "\u0100"
"""Stands for any token that ends an answer."""
_WORD = re.compile("[A-Za-z0-9]+|[\xc0-\xff][\x80-\xbf]*|.", re.DOTALL)  # or one character, as its bytes
_SURE = 12  # bytes in common that are no chance
_WINDOW = 200  # bytes in which two texts are first looked at, to find where they meet again
_AROUND_AN_ANSWER = " \t\r\n" + END


def in_common(ours: str, theirs: str) -> Iterator[tuple[int, int, int]]:
    """Where each stretch that both hold begins in the one and in the other, and its size."""
    core, their_core = ours.strip(_AROUND_AN_ANSWER), theirs.strip(_AROUND_AN_ANSWER)
    if not (ours.startswith(theirs) or theirs.startswith(ours)) and (core in theirs or their_core in ours):
        # With the position after it, where either model may end the answer.
        if core in theirs:
            yield ours.find(core), theirs.rfind(core), len(core) + 1
        else:
            yield ours.rfind(their_core), theirs.find(their_core), len(their_core) + 1
        return
    # Comparing all with all would take quadratic time, and the two differ only here and there.
    at = their_at = 0
    while max(len(ours) - at, len(theirs) - their_at) > _WINDOW and at < len(ours) and their_at < len(theirs):
        ahead = ours[at : at + _WINDOW], theirs[their_at : their_at + _WINDOW]
        found = [(0, 0, len(ahead[0]))] if ahead[0] == ahead[1] else _matches(*ahead)
        is_dense = sum(size for _, _, size in found) >= _WINDOW / 3
        while found and found[-1][2] < _SURE and not (is_dense and max(found[-1][:2]) < _WINDOW * 3 / 4):
            found.pop()  # it may be chance
        yield from ((at + start, their_at + their_start, size) for start, their_start, size in found)
        if found:
            at, their_at = at + found[-1][0] + found[-1][2], their_at + found[-1][1] + found[-1][2]
        else:
            at, their_at = _next_meeting(ours, theirs, at, their_at)
    last = _matches(ours[at:], theirs[their_at:]) if at < len(ours) and their_at < len(theirs) else []
    yield from ((at + start, their_at + their_start, size) for start, their_start, size in last)


def _next_meeting(ours: str, theirs: str, at: int, their_at: int) -> tuple[int, int]:
    """Where both go on with the same text, or else where their last windows begin."""
    step = 2 * _SURE
    for start in range(at + 1, len(ours) - step, step):
        if (their_start := theirs.find(ours[start : start + step], their_at)) >= 0:
            return start, their_start
    return max(at, len(ours) - _WINDOW), max(their_at, len(theirs) - _WINDOW)


def _matches(ours: str, theirs: str) -> list[tuple[int, int, int]]:
    words, their_words = _WORD.findall(ours), _WORD.findall(theirs)
    starts, their_starts = ([0, *itertools.accumulate(map(len, each))] for each in (words, their_words))
    found = []
    for tag, first, end, their_first, their_end in difflib.SequenceMatcher(
        None, words, their_words, autojunk=False
    ).get_opcodes():
        start, their_start = starts[first], their_starts[their_first]
        one, other = ours[start : starts[end]], theirs[their_start : their_starts[their_end]]
        shared = one if tag == "equal" else os.path.commonprefix([one, other])  # noqa: RUF071 (these are words)
        if len(shared) >= _SURE or re.search(rf"[\w{END}]", shared):  # punctuation is what any two frames share
            found.append((start, their_start, len(shared)))
    return found
