"""Errors that are shown without a traceback."""

import contextlib
import difflib
import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

NAMED_AT_MOST = 8
TYPED_NAMES: dict[str, str] = {}
"""By the folder in a cache that stands for it, the name that the user gave a model."""


class Problem(NamedTuple):
    """One mistake. Code looks at `key` and `kind`; `text` is for the user, and names the cause and the way out."""

    key: str  # empty for a fault that lies in a file
    kind: Literal["invalid", "missing", "unknown", "unused"]
    text: str


def invalid(key: str, value: object, reason: str) -> Problem:
    return Problem(key, "invalid", f"{key}={value:g} {reason}" if type(value) is float else f"{key}={value} {reason}")


def missing(key: str, advice: str) -> Problem:
    return Problem(key, "missing", f"{key} is not set. {advice}")


def unused(key: str, reason: str) -> Problem:
    return Problem(key, "unused", f"{key} has no effect {reason}")


class UserError(ValueError):
    """One or more mistakes that the user can fix. Commands print them and exit with status 2."""

    def __init__(self, *problems: Problem | str) -> None:
        self.problems = [Problem("", "invalid", each) if isinstance(each, str) else each for each in problems]
        super().__init__(*(problem.text for problem in self.problems))

    def __str__(self) -> str:
        if len(self.args) == 1:
            return as_typed(self.args[0])
        return as_typed("\n".join([f"{len(self.args)} problems:", *(f"  - {text}" for text in self.args)]))


class RunError(RuntimeError):
    """A run that was set up correctly failed. Commands print why, and exit with status 1."""


class LastingError(RunError):
    """A failure that the next job of a chain would train for a while to reach again. It ends the chain."""


class LateUserError(UserError):
    """A mistake that only a rank has found. It ends a chain too; one that a check finds costs the next job little."""


class ServerError(RunError):
    """A teacher's server stays away, or its replies can't be used."""


class HangError(RunError):
    """Ranks were ended for making no progress."""


def refuse(problems: Iterable[Problem | str]) -> None:
    """Raise all the problems together, if there are any, but for those that only follow from a mistyped key."""
    found = UserError(*dict.fromkeys(problems)).problems
    mistyped = [problem.key for problem in found if problem.kind in ("invalid", "unknown")]

    def follows(problem: Problem) -> bool:
        """A key seems missing or idle for want of the ones that its message names."""
        named = [problem.key, *re.findall(r"\w+(?:\.[\w*]+)+", problem.text)]
        return problem.kind in ("missing", "unused") and any(fnmatch.filter(mistyped, key) for key in named if key)

    if found:
        raise UserError(*itertools.filterfalse(follows, found))


@contextlib.contextmanager
def collecting(problems: list[Problem], key: str = "") -> Iterator[None]:
    """Note the block's mistakes and go on, so that all are reported together. `key` names the input that it reads."""
    try:
        yield
    except UserError as error:
        problems += [Problem(key, "invalid", f"{key}: {each.text}") if key else each for each in error.problems]


def as_typed(message: str) -> str:
    """With models named as the user named them. A file of weights keeps its path, as the user may have to delete it."""
    for folder, name in TYPED_NAMES.items():
        message = name.join(re.split(re.escape(folder) + r"(?!/[\w-]+\.(?:safetensors|bin))", message))
    return message


def listed(names: list[str], separator: str = ", ", most: int = NAMED_AT_MOST) -> str:
    more = len(names) - most
    return separator.join(names[:most]) + (f" and {more} more" if more > 0 else "")


def first_line(error: BaseException) -> str:
    """Another library's message, as one sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ") + "."


def did_you_mean(word: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence, with its leading space, that offers the nearest known words; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=count, cutoff=0.5)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


class SlowPathWarning(UserWarning):
    """A fast path failed its check, and the plain one runs instead."""
