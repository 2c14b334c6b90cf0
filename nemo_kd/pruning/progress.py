"""How far pruning is. The rank that does the work reports it, and the process that started the rank shows it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from nemo_kd.files.privacy import is_on_screen

log = logging.getLogger(__name__)

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 60.0


class Place(NamedTuple):
    stage: str
    unit: str
    number: int
    total: int


def report(message: str | Place) -> None:
    """The rank puts its own way to send in the place of this."""


def with_progress(items: Sequence[T], stage: str, unit: str) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        report(Place(stage, unit, number, len(items)))
        yield item


@contextlib.contextmanager
def shown() -> Iterator[Callable[[Any], None]]:
    """A bar on a screen, and in a log a line each minute. Those come from a thread, as one item may take longer."""
    doing, started, over = "Measuring the source", time.monotonic(), threading.Event()
    bars: list[tqdm] = []

    def hear(message: str | Place) -> None:
        nonlocal doing
        if bars and (isinstance(message, str) or message.number == 1):
            bars.pop().close()
        if isinstance(message, str):
            return log.info("%s", message)
        doing = f"{message.stage}, {message.unit} {message.number:,} of {message.total:,}"
        if not bars:
            bars.append(tqdm(None, message.stage, message.total, False, unit=message.unit, disable=not is_on_screen()))
        bars[0].update(message.number - 1 - bars[0].n)

    def write() -> None:
        while not over.wait(SECONDS_BETWEEN_LINES) and not is_on_screen():
            log.info("Pruning: %s (%s)", doing, tqdm.format_interval(time.monotonic() - started))

    threading.Thread(target=write, daemon=True).start()
    try:
        yield hear
    finally:
        over.set()
        for bar in bars:
            bar.close()
