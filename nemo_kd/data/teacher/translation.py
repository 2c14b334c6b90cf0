"""From the student's tokens to the teacher's, and the classes in which their predictions are compared.

Offsets are counted in a text that has one character for each byte, and one of its own for each special token.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nemo_kd.data.teacher.spelling import END, Spelling, in_common
from nemo_kd.errors import refuse

_LEFT_OUT, _FIRST_PAIRED = "\u0101", 0x102
_SPECIAL = re.compile("([^\x00-\xff])")


@dataclass(frozen=True)
class Vocabulary:
    folder: Path
    size: int
    start: tuple[int, ...]  # what the tokenizer puts before a document
    end: tuple[int, ...]  # and after it
    stop_tokens: tuple[int, ...]  # all that end an answer, the template's first
    inner: frozenset[str | None] = frozenset()  # the names of those that stand within one


class Translated(NamedTuple):
    ids: np.ndarray
    """The teacher's."""
    places: np.ndarray
    """For each of the student's tokens, the teacher's that begins at the same byte, or -1."""
    sources: np.ndarray
    """For each of the teacher's tokens, the student's that holds its first byte, or -1."""


def unchanged(ids: np.ndarray) -> Translated:
    return Translated(ids, np.arange(len(ids)), np.arange(len(ids)))


class _Side(NamedTuple):
    spelling: Spelling
    texts: list[str]

    def first_token(self, text: str) -> str:
        """What the first token that it makes of `text` stands for, or nothing if it can't spell the first byte."""
        ids = [] if _SPECIAL.search(text) else self.spelling.encode(text)
        return self.texts[ids[0]] if ids and text.startswith(self.texts[ids[0]]) else ""


class Translation:
    def __init__(self, student: Vocabulary, teacher: Vocabulary) -> None:
        self.student, self.teacher = student, teacher
        ours, theirs = (side.spelling for side in self._sides)
        self.renumbering: np.ndarray | None = None
        """The teacher's id for each of the student's, if both have the same tokens."""
        if ours.ids.keys() == theirs.ids.keys() and len(ours.ids) == student.size == teacher.size:
            self.renumbering = np.array([theirs.ids[name] for name in sorted(ours.ids, key=ours.ids.__getitem__)])
            self.classes = np.arange(student.size), self.renumbering.argsort()
        else:
            refuse(
                f"teacher.cross_tokenizer needs byte-level BPE or SentencePiece, and the tokenizer in {each.folder} "
                "is neither. Choose another model."
                for each, spelling in ((student, ours), (teacher, theirs))
                if not spelling.keeps_bytes
            )
            self.classes = _classes(*self._sides)
        self.sizes = tuple(np.array([len(text) for text in side.texts]) for side in self._sides)
        """The bytes of each token, the student's and then the teacher's. A special token counts as one."""
        ends = np.isin(self.classes[0], self.classes[1][list(teacher.stop_tokens)])
        ends[[ours.ids[name] for name in student.inner if name in ours.ids]] = False
        self.stop_tokens = tuple(dict.fromkeys([*student.stop_tokens, *np.flatnonzero(ends).tolist()]))
        """In the student's ids, what ends an answer for either model."""

    def __getstate__(self) -> dict[str, Any]:
        """A rank opens the tokenizers itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_sides", "_specials")}

    @cached_property
    def _sides(self) -> tuple[_Side, _Side]:
        """A special token that only the student has is the text of its name, which the teacher can judge."""
        vocabularies = (self.student, self.teacher)
        ours, theirs = (Spelling(each.folder, each.size) for each in vocabularies)
        # One model may end its answers with the token that ends the other's reasoning.
        at_odds = {name for name in self.student.inner if theirs.ids.get(name or "") in self.teacher.stop_tokens}
        at_odds |= {name for name in self.teacher.inner if ours.ids.get(name or "") in self.student.stop_tokens}
        paired = sorted(ours.added & theirs.added & (ours.special | theirs.special) - at_odds)
        marks = {name: chr(_FIRST_PAIRED + index) for index, name in enumerate(paired)}
        sides = _Side(ours, list(ours.texts)), _Side(theirs, list(theirs.texts))
        for (spelling, texts), vocabulary, own in zip(sides, vocabularies, ((), theirs.special), strict=True):
            for name, mark in (dict.fromkeys(own, _LEFT_OUT) | marks).items():
                texts[spelling.ids[name]] = mark
            for index in vocabulary.stop_tokens if all(each.stop_tokens for each in vocabularies) else ():
                texts[index] = END
        # A token may end an answer for only one of the two. The other's then has no partner, and is an end too.
        shared = set(sides[0].texts) & set(sides[1].texts)
        for _, texts in sides:
            texts[:] = [END if text >= chr(_FIRST_PAIRED) and text not in shared else text for text in texts]
        return sides

    @cached_property
    def _specials(self) -> dict[str, int]:
        found = {text: index for index, text in enumerate(self._sides[1].texts) if _SPECIAL.match(text)}
        return found | dict.fromkeys([END] if self.teacher.stop_tokens else [], next(iter(self.teacher.stop_tokens), 0))

    def translate(self, ids: np.ndarray) -> Translated:
        """The same bytes in the teacher's tokens. Between two documents come its own end and start."""
        if self.renumbering is not None:
            return unchanged(self.renumbering[ids])
        (_, ours), (spelling, theirs) = self._sides
        texts = ["" if index in self.student.start and ours[index] != END else ours[index] for index in ids.tolist()]
        bounds, whole = _bounds(texts), "".join(texts)
        made: list[int] = []
        spans: list[tuple[int, int]] = []
        at = 0
        for part in _SPECIAL.split(whole):
            end = at + len(part)
            if not _SPECIAL.match(part):
                tokens = spelling.encode(part)
            elif ids[bounds.searchsorted(at, "right") - 1] in self.student.end and self.teacher.end:
                tokens = [*self.teacher.end, *(self.teacher.start if end < len(whole) else ())]
            else:
                tokens = [self._specials[part]]
            for token in tokens:  # a byte that the teacher can't spell is skipped, or becomes its unknown token
                found = whole.find(theirs[token], at, end)
                spans.append((at, at) if found < 0 else (found, found + len(theirs[token])))
                at = spans[-1][1]
            made, at = made + tokens, end
        starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
        starts[starts == ends] = -1
        sources = np.where(starts < 0, -1, bounds.searchsorted(starts, "right") - 1)
        return Translated(np.array(made, np.int64), _places(bounds[:-1], starts), sources)

    def align(self, answer: np.ndarray, own: np.ndarray) -> np.ndarray:
        """The `places` of the student's tokens of an answer among the teacher's `own` of the same answer.

        Each template has its own marks for reasoning and calls, and a tokenizer's normalizer may change characters.
        """
        ours, theirs = (
            [side.texts[index] for index in ids.tolist()] for side, ids in zip(self._sides, (answer, own), strict=True)
        )
        starts, found = _bounds(ours)[:-1], np.full(len(ours), -1)
        for start, their_start, size in in_common("".join(ours), "".join(theirs)):
            inside = slice(*starts.searchsorted([start, start + size]))
            found[inside] = starts[inside] - start + their_start
        return _places(found, _bounds(theirs)[:-1])


def _bounds(texts: list[str]) -> np.ndarray:
    return np.cumsum([0, *map(len, texts)])


def _places(wanted: np.ndarray, starts: np.ndarray) -> np.ndarray:
    known = dict(zip(starts.tolist(), range(len(starts)), strict=True))
    return np.array([known.get(offset, -1) for offset in wanted.tolist()], np.int64)


def _classes(student: _Side, teacher: _Side) -> tuple[np.ndarray, np.ndarray]:
    """Each token's class. The teacher's tokens that are left out have the number after the last class."""
    shared = {text: index for index, text in enumerate(sorted(set(student.texts) & set(teacher.texts) - {""}))}

    def class_of(text: str, other: _Side, own: _Side, default: int) -> int:
        while text and text not in shared:  # each turn gives a shorter one
            text, other, own = other.first_token(text), own, other
        return shared.get(text, default)

    # The student's mass must all be in some class, so a byte that the teacher lacks counts as a question mark.
    return (
        np.array([class_of(text, teacher, student, shared.get("?", 0)) for text in student.texts]),
        np.array([class_of(text, student, teacher, len(shared)) for text in teacher.texts]),
    )
