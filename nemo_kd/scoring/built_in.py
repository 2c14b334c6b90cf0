"""The built-in scores. Each takes an answer, without its reasoning, and the reference as the row has it.

`None` leaves out an example whose reference is of no use to that score.
"""

import contextlib
import re
from collections.abc import Callable
from decimal import Decimal
from json import dumps, loads
from typing import Any

# A comma belongs to a number only before a group of three digits, and a hyphen after a word or a digit is no sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212][$€£]?)?"
    r"(?P<digits>(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,4}(?!\w))?)"
)


def exact(answer: str, reference: Any) -> bool | None:
    return _any_of(reference, str.strip, lambda wanted: wanted == answer.strip())


def contains(answer: str, reference: Any) -> bool | None:
    return _any_of(reference, str.strip, lambda wanted: wanted in answer)


def number(answer: str, reference: Any) -> bool | None:
    return _any_of(reference, _last_number, lambda wanted: wanted == _last_number(answer))


def json(answer: str, reference: Any) -> bool | None:
    wanted = _parsed(reference if isinstance(reference, str) else dumps(reference, default=str))
    return wanted == _parsed(answer) if wanted else None


def _any_of(reference: Any, read: Callable[[str], Any], matches: Callable[[Any], bool]) -> bool | None:
    """A list holds several references, each of which is right."""
    given = reference if isinstance(reference, list) else [reference]
    texts = (each if isinstance(each, str) else dumps(each, default=str, ensure_ascii=False) for each in given)
    wanted = [each for each in map(read, texts) if each not in (None, "")]
    return any(map(matches, wanted)) if wanted else None


def _last_number(text: str) -> Decimal | None:
    *_, last = None, *_NUMBER.finditer(text)
    return Decimal("-" * bool(last["sign"]) + last["digits"].replace(",", "")) if last else None


def _parsed(text: str) -> list[Any]:
    """One value, or one from each line, as for several tool calls. Empty if the text is no JSON."""

    def wrapped(digits: str) -> tuple[Decimal]:  # as `true` would otherwise equal 1
        return (Decimal(digits),)

    for parts in ([text], text.strip().split("\n")):
        with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
            return [loads(part, parse_int=wrapped, parse_float=wrapped) for part in parts]
    return []
