"""`samples.jsonl`: what the teacher and the student answered at each validation."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

from nemo_kd.errors import UserError

log = logging.getLogger(__name__)
VERSION = 1


@dataclass(frozen=True)
class Written:
    """The answers to one prompt. A truncated answer reached the length limit before a stop token."""

    prompt: str
    teacher: str | None  # None without a live teacher
    student: str
    teacher_truncated: bool = False
    student_truncated: bool = False


class Sample(NamedTuple):
    step: int
    written: Written

    def line(self) -> bytes:
        return json.dumps({"version": VERSION, "step": self.step} | vars(self.written)).encode() + b"\n"


class Column(NamedTuple):
    label: str
    text: str
    truncated: bool = False


class Comparison(NamedTuple):
    """A prompt, and the answers to show side by side."""

    prompt: str
    answers: list[Column]


class FirstAnswers:
    """The student's earliest answer to each prompt, which is shown as the student before."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._first: dict[str, Sample] = {}
        for sample in samples:
            self._first.setdefault(sample.written.prompt, sample)

    def compare(self, sample: Sample) -> Comparison:
        """The answer to a new prompt is remembered as its first."""
        step, now = sample
        first_step, before = self._first.setdefault(now.prompt, sample)
        answers = [] if now.teacher is None else [Column("teacher", now.teacher, now.teacher_truncated)]
        if first_step < step:
            answers.append(Column(f"student before (step {first_step})", before.student, before.student_truncated))
        answers.append(Column(f"student now (step {step})", now.student, now.student_truncated))
        return Comparison(now.prompt, answers)


def last_comparisons(path: Path) -> list[Comparison]:
    samples = read_samples(path)
    first = FirstAnswers(samples)
    return [first.compare(sample) for sample in samples if sample.step == samples[-1].step]


def read_samples(path: Path) -> list[Sample]:
    """A run may have no such file. A run that was killed may leave an unfinished last line, and NUL bytes."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    samples = [sample for line in lines if (sample := _parse(line.rpartition(b"\0")[2], path))]
    if damaged := len(lines) - len(samples):
        log.warning("%s has %d damaged line(s), which are left out.", path, damaged)
    return samples


def _parse(line: bytes, path: Path) -> Sample | None:
    try:
        row = json.loads(line.decode())
        version = int(row["version"])
    except (ValueError, TypeError, KeyError):
        return None
    if version > VERSION:
        raise UserError(f"{path} has version {version}, and this release reads version {VERSION}. Upgrade nemo_kd.")
    types: dict = {field.name: field.type for field in fields(Written)}
    if not all(name in row and isinstance(row[name], kind) for name, kind in (types | {"step": int}).items()):
        return None
    return Sample(row["step"], Written(**{name: row[name] for name in types}))
