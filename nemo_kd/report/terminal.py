"""Samples side by side, as a few lines of plain text."""

import itertools
import re
import unicodedata

from nemo_kd.files.text import visible
from nemo_kd.report.samples import Column, Comparison

_PROMPT_LINES, _ANSWER_LINES = 3, 6
_NARROWEST_COLUMN = 24
_BAR = " │ "
_SHORTENED, _CUT_OFF = "[…]", "[cut off]"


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
