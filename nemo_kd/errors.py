"""Errors that are shown without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """One or more mistakes that the user can fix. Commands print them and exit with status 2.

    Each names the key or file, the value, and the way out.
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n".join([f"{len(self.problems)} problems:", *(f"  - {problem}" for problem in self.problems)])


class RunError(RuntimeError):
    """A run that was set up correctly failed. Commands print why, and exit with status 1."""


class LastingError(RunError):
    """A failure that the next job of a chain would train for a while to reach again. It ends the chain."""


class LateUserError(UserError):
    """A mistake that only a rank has found. It ends a chain too; one that a check finds costs the next job little."""


class HangError(RunError):
    """Ranks were ended for making no progress."""


def refuse(problems: Iterable[str]) -> None:
    """Raise all the problems together, if there are any."""
    if unique := dict.fromkeys(problems):
        raise UserError(*unique)


def did_you_mean(word: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence, with its leading space, that offers the nearest known words; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=count, cutoff=0.5)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""
