"""A bound on the work that a user's template or config may ask for."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator


class OutOfTime(BaseException):
    """Not an `Exception`, which Jinja and OmegaConf would catch."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Of this thread's processor time, so that a busy or suspended machine doesn't reach it."""
    if threading.current_thread() is not threading.main_thread():  # the only one that signals interrupt
        yield
        return
    deadline = time.thread_time() + seconds

    def check(*_: object) -> None:
        if time.thread_time() > deadline:
            raise OutOfTime

    handler = signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds / 8, seconds / 8)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        # A tick may be on its way to another thread, and by default it would end the process.
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)
