"""What every command shares: messages on standard error, and exit statuses."""

import argparse
import contextlib
import errno
import functools
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from nemo_kd.errors import LastingError, LateUserError, RunError, UserError, as_typed
from nemo_kd.processes.placement import END_CHAIN


class _Unread:
    """A stream that falls silent when its reader goes away, so that a closed terminal or pipe ends no run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


def end_chain(status: int) -> None:
    """If this job is one of a chain."""
    if marker := os.environ.get(END_CHAIN):
        Path(marker).write_text(f"{status}\n")


def positive(text: str) -> int:
    """The type of a flag that takes a count."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(as_typed(self.format(record)), file=sys.stderr)


@contextlib.contextmanager
def messages_on_stderr() -> Iterator[None]:
    logger = logging.getLogger("nemo_kd")
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [_AboveTheBars()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def command(body: Callable[[list[str]], int | None]) -> Callable[..., int]:
    """Make a `main` that returns its exit status, and shows a user's mistake without a traceback."""

    @functools.wraps(body)
    def main(argv: Sequence[str] | None = None) -> int:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may be ASCII
            sys.stdout.reconfigure(errors="backslashreplace")
        with (
            contextlib.redirect_stdout(_Unread(sys.stdout)),
            contextlib.redirect_stderr(_Unread(sys.stderr)),
            messages_on_stderr(),
        ):
            try:
                return body(list(sys.argv[1:] if argv is None else argv)) or 0
            except (UserError, RunError) as error:
                print(f"error: {error}", file=sys.stderr)
                if isinstance(error, LateUserError | LastingError):
                    end_chain(1)
                return 2 if isinstance(error, UserError) else 1
            except KeyboardInterrupt:
                print("Interrupted.", file=sys.stderr)
                return 130

    return main
