"""`samples.jsonl`, with the teacher's and the student's answers at each validation, and how they are shown."""

import html
import itertools
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

from nemo_kd.errors import UserError
from nemo_kd.files.privacy import EVERYONE
from nemo_kd.files.text import visible

log = logging.getLogger(__name__)

VERSION = 1
_PROMPT_LINES, _ANSWER_LINES = 3, 6
_NARROWEST_COLUMN = 24
_BAR = " │ "
_SHORTENED, _CUT_OFF = "[…]", "[cut off]"


@dataclass(frozen=True)
class SampleAnswers:
    """The answers to one prompt. A truncated answer reached the length limit before a stop token."""

    prompt: str
    teacher: str | None  # None without a live teacher
    student: str
    teacher_truncated: bool = False
    student_truncated: bool = False


class SampleRow(NamedTuple):
    step: int
    written: SampleAnswers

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

    def __init__(self, samples: Iterable[SampleRow]) -> None:
        self._first: dict[str, SampleRow] = {}
        for sample in samples:
            self._first.setdefault(sample.written.prompt, sample)

    def compare(self, sample: SampleRow) -> Comparison:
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


def read_samples(path: Path) -> list[SampleRow]:
    """A run may have no such file. A run that was killed may leave an unfinished last line, and NUL bytes."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    samples = [sample for line in lines if (sample := _parse(line.rpartition(b"\0")[2], path))]
    if damaged := len(lines) - len(samples):
        log.warning("%s has %d damaged line(s), which are left out.", path, damaged)
    return samples


def _parse(line: bytes, path: Path) -> SampleRow | None:
    try:
        row = json.loads(line.decode())
        version = int(row["version"])
    except (ValueError, TypeError, KeyError):
        return None
    if version > VERSION:
        raise UserError(f"{path} has version {version}, and this release reads version {VERSION}. Upgrade nemo_kd.")
    types: dict = {field.name: field.type for field in fields(SampleAnswers)}
    if not all(name in row and isinstance(row[name], kind) for name, kind in (types | {"step": int}).items()):
        return None
    return SampleRow(row["step"], SampleAnswers(**{name: row[name] for name in types}))


class SampleLog:
    """The file appears with the first sample."""

    def __init__(self, path: Path, mode: int = EVERYONE) -> None:
        self._path, self._mode = path, mode
        self._first = FirstAnswers(read_samples(path))

    def write(self, step: int, written: Iterable[SampleAnswers]) -> list[Comparison]:
        samples = [SampleRow(step, each) for each in written]
        if samples:
            self._path.touch(self._mode & 0o666)
            with self._path.open("ab") as file:
                file.writelines(sample.line() for sample in samples)
                file.flush()
                os.fsync(file.fileno())  # samples are few, so they need not wait for the next checkpoint
        return [self._first.compare(sample) for sample in samples]


def side_by_side(comparison: Comparison, width: int) -> str:
    """No line is wider than `width`. Where columns would be too narrow, the answers follow one another."""
    answers = comparison.answers
    lines = ["─" * width, *_prompt(comparison.prompt, width)]
    each = (width - len(_BAR) * (len(answers) - 1)) // len(answers)
    if each < _NARROWEST_COLUMN:
        lines += [line for answer in answers for line in ["", *_answer(answer, width)]]
    else:
        rows = itertools.zip_longest(*(_answer(answer, each) for answer in answers), fillvalue="")
        lines += ["", *(_BAR.join(cell + " " * (each - _width(cell)) for cell in row) for row in rows)]
    return "\n".join(line.rstrip() for line in lines)


def _prompt(text: str, width: int) -> list[str]:
    """A long prompt keeps its end, where the question is. Its start is often the same system prompt."""
    lines = _wrap(f"prompt: {text}", width)
    if len(lines) > _PROMPT_LINES + 1:
        lines = [*_wrap(f"prompt: {_SHORTENED}", width), *lines[-_PROMPT_LINES:]]
    return lines


def _answer(answer: Column, width: int) -> list[str]:
    lines = _wrap(answer.text, width)
    marks = [_SHORTENED] * (len(lines) > _ANSWER_LINES) + [_CUT_OFF] * answer.truncated
    return [*_wrap(f"{answer.label}:", width), *lines[:_ANSWER_LINES], *_wrap(" ".join(marks), width)]


def _wrap(text: str, width: int) -> list[str]:
    """`textwrap` counts characters, but a Chinese character or an emoji fills two cells of the terminal."""
    lines = [""] if text else []
    for word in re.findall(r" *[^ ]+| +", visible(text).replace("\n", "↵").replace("\t", "→")):
        if _width(lines[-1] + word) > width >= _width(word):
            lines.append(word.lstrip(" "))
            continue
        for character in word:  # a word that is wider than a line is broken anywhere
            if _width(lines[-1] + character) > width:
                lines.append("")
            lines[-1] += character
    return lines


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)


def board_table(comparison: Comparison) -> str:
    """TensorBoard renders Markdown, except inside a block of HTML. A blank line could end that, so this is one line."""
    columns = [Column("prompt", comparison.prompt), *comparison.answers]
    head = "".join(f"<th>{column.label}{', cut off' * column.truncated}</th>" for column in columns)
    body = "".join(f"<td>{_literal(column.text)}</td>" for column in columns)
    return f"<table><thead><tr>{head}</tr></thead><tbody><tr>{body}</tr></tbody></table>"


def _literal(text: str) -> str:
    """TensorBoard strips styles, and `<pre>` would not wrap, so the white space that HTML drops is spelled out."""
    escaped = html.escape(visible(text).expandtabs(4), quote=False)
    return re.sub(r"(?<![^ \n]) ", "&nbsp;", escaped).replace("\n", "<br>")
