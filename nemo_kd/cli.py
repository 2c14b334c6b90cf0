"""What every command shares: messages on standard error, and exit statuses."""

import functools
import io
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Protocol

from nemo_kd.errors import RunError, UserError


class Command(Protocol):
    def __call__(self, argv: Sequence[str] | None = None) -> int: ...


def command(body: Callable[[list[str]], int | None]) -> Command:
    """Make a `main` that returns its exit status, and shows a user's mistake without a traceback."""

    @functools.wraps(body)
    def main(argv: Sequence[str] | None = None) -> int:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may be ASCII
            sys.stdout.reconfigure(errors="backslashreplace")
        logger = logging.getLogger("nemo_kd")
        logger.handlers = [logging.StreamHandler(sys.stderr)]
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            return body(list(sys.argv[1:] if argv is None else argv)) or 0
        except (UserError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2 if isinstance(error, UserError) else 1
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 130

    return main
