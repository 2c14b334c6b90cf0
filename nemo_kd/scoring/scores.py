"""Scored answers, their means with 95% intervals, and the rows that they are stored as."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

VERSION = 1
_Z = statistics.NormalDist().inv_cdf(0.975)


class Generated(NamedTuple):
    """One model's answers to all the scored prompts."""

    answers: Sequence[tuple[list[int], bool]]  # the tokens, and whether they were cut off before a stop token
    tokens_per_second: float | None


class ScoredAnswer(NamedTuple):
    answer: str
    truncated: bool
    score: float | None


class ScoredExample(NamedTuple):
    place: str
    prompt: Any  # a text, or turns
    reference: Any
    student: ScoredAnswer
    teacher: ScoredAnswer | None
    teacher_id: str = ""  # among several

    @property
    def scores(self) -> list[Any]:
        return [each.score for each in (self.student, self.teacher) if each]

    def row(self) -> dict[str, Any]:
        theirs = {f"teacher_{name}": value for name, value in self.teacher._asdict().items()} if self.teacher else {}
        asked = {"place": self.place, "prompt": self.prompt, "reference": self.reference}
        return asked | self.student._asdict() | theirs | ({"teacher_id": self.teacher_id} if self.teacher_id else {})

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "ScoredExample":
        def answer(prefix: str) -> ScoredAnswer:
            return ScoredAnswer(*(row[prefix + name] for name in ScoredAnswer._fields))

        teacher = answer("teacher_") if "teacher_answer" in row else None
        return cls(row["place"], row["prompt"], row["reference"], answer(""), teacher, row.get("teacher_id", ""))


class Estimate(NamedTuple):
    """With its 95% interval, which for a share may have no upper end."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Scores:
    examples: Sequence[ScoredExample]
    tokens_per_second: float | None  # of generating
    teacher_tokens_per_second: float | None

    @property
    def counted(self) -> list[ScoredExample]:
        """Those with a score for each model, so that both means are over the same examples."""
        return [each for each in self.examples if None not in each.scores]

    def by_suffix(self) -> dict[str, "Scores"]:
        """These under "", and those on each of several teachers' own prompts under `/NAME`."""
        names = sorted({each.teacher_id for each in self.counted} - {""})
        own = {name: [each for each in self.examples if each.teacher_id == name] for name in names}
        return {"": self} | {f"/{name}": replace(self, examples=examples) for name, examples in own.items()}

    @property
    def _columns(self) -> list[Any]:
        """The student's scores, and the teacher's if it has any."""
        return list(zip(*(each.scores for each in self.counted), strict=True))

    @property
    def student(self) -> Estimate:
        return mean_of(self._columns[0])

    @property
    def teacher(self) -> Estimate | None:
        return next(map(mean_of, self._columns[1:]), None)

    @property
    def share(self) -> Estimate | None:
        """Of the teacher's score. It has no meaning where scores are negative, or the teacher's is 0."""
        ours, *theirs = self._columns
        return share_of(ours, *theirs) if theirs and min(ours + theirs[0]) >= 0 and any(theirs[0]) else None


def mean_of(scores: Sequence[float]) -> Estimate:
    """Wilson's interval for scores that are all or nothing, which holds even if all are equal. Else Student's."""
    count, mean, full = len(scores), statistics.fmean(scores), max(scores, key=abs) or 1
    if set(scores) <= {0, full}:
        right = sum(map(bool, scores))
        middle, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
        low, high = sorted(full * min(max((middle + sign * spread) / (count + _Z**2), 0), 1) for sign in (-1, 1))
        return Estimate(mean, min(low, mean), max(high, mean))
    from scipy.special import stdtrit

    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(scores) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin)


def share_of(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """The ratio of two means over the same examples, from the interval of each (Donner and Zou's MOVER, 2012)."""
    top, bottom = mean_of(ours), mean_of(theirs)
    varies = len(set(ours)) > 1 and len(set(theirs)) > 1
    # Two models that agree on a few examples need not agree on all, so few examples earn little correlation.
    correlation = statistics.correlation(ours, theirs) * len(ours) / (len(ours) + _Z**2) if varies else 0.0

    def terms(above: float, below: float) -> tuple[float, float, float]:
        """Of the quadratic whose root is the ratio, given the end of each interval that bears on it."""
        middle = top.value * bottom.value - correlation * abs((above - top.value) * (below - bottom.value))
        square, constant = below * (2 * bottom.value - below), above * (2 * top.value - above)
        return square, middle + math.sqrt(max(middle**2 - square * constant, 0)), constant

    low, high = 0.0, math.inf
    if top.low > 0:
        _, root, constant = terms(top.low, bottom.high)
        low = constant / root
    if bottom.low > 0:
        square, root, _ = terms(top.high, bottom.low)
        high = root / square
    return Estimate(top.value / bottom.value, low, high)
