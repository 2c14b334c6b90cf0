"""Showing how far pruning has come: as bars on a screen, and in a log as a line each minute."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

from nemo_kd.files.privacy import is_on_screen

log = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 60.0

_doing = ""


def counted(items: Sequence[T], name: str, unit: str) -> Iterator[T]:
    global _doing
    for number, item in enumerate(tqdm(items, name, unit=unit, disable=not is_on_screen(), leave=False), 1):
        _doing = f"{name}, {unit} {number:,} of {len(items):,}"
        yield item


@contextlib.contextmanager
def lines_in_a_log() -> Iterator[None]:
    """From a thread, as one item may take longer than a minute."""
    global _doing
    _doing, started, over = "Measuring the source", time.monotonic(), threading.Event()

    def write() -> None:
        while not over.wait(SECONDS_BETWEEN_LINES) and not is_on_screen():
            log.info("Pruning: %s (%s)", _doing, tqdm.format_interval(time.monotonic() - started))

    threading.Thread(target=write, daemon=True).start()
    try:
        yield
    finally:
        over.set()
