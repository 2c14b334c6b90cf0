"""A user's function, in a process of its own.

There it has the main thread, whose signals math-verify needs for its time limits. It can't touch a rank's random
numbers, and if it crashes or hangs, the run goes on.
"""

import contextlib
import inspect
import math
import multiprocessing
import pkgutil
import reprlib
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nemo_kd.errors import UserError
from nemo_kd.processes.children import main_hidden


class OwnFunction:
    def __init__(self, name: str, seconds: float) -> None:
        """`seconds` is the most that one call may take."""
        self._name, self._seconds = name, seconds
        self._process: Any = None

    def __call__(self, arguments: dict[str, list[Any]]) -> list[float | None]:
        if not self._process:
            self._start()
        try:
            self._pipe.send(arguments)
            is_late = not self._pipe.poll(min(self._seconds, 1e6))
            outcome = f"took over {self._seconds:g} s, a quarter of trainer.timeout_minutes." if is_late else None
            outcome = outcome or self._pipe.recv()
        except (EOFError, ConnectionError):
            outcome = "ended its process."
        if isinstance(outcome, list):
            return outcome
        self.close()
        raise UserError(f"score.function={self._name} {outcome}")

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._name, theirs))
        with main_hidden():
            self._process.start()
        theirs.close()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            self._pipe.close()
            process.kill()
            process.join()


def _serve(name: str, pipe: Connection) -> None:
    sys.path.append(str(Path.cwd()))
    sys.stdout = sys.stderr  # a command's own output may be JSON
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            pipe.send(_outcome(name, pipe.recv()))


def _outcome(name: str, arguments: dict[str, list[Any]]) -> list[float | None] | str:
    """The scores, or what went wrong."""
    try:
        function = pkgutil.resolve_name(name)
        taken = _taken_by(function, arguments)
    except Exception as error:
        return f"can't be loaded: {_described(error)} It is looked for on Python's path, in --config-dir and here."
    try:
        inspect.signature(function).bind(**taken)
    except TypeError as error:
        return f"can't be called: {error}. Its arguments can be {', '.join(arguments)}."
    try:
        result = function(**taken)
    except Exception as error:
        return f"raised {_described(error)}"
    count = len(arguments["completions"])
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        scores = [None if each is None else float(each) for each in result]
        is_text = isinstance(result, Mapping) or any(isinstance(each, str | bytes) for each in result)
        if len(scores) == count and not is_text and all(math.isfinite(each or 0) for each in scores):
            return scores
    return f"returned {reprlib.repr(result)}. It must return a list with a finite number or None for each of {count}."


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _described(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if not frame.filename.startswith("<") and "importlib" not in frame.filename]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own and "pkgutil" not in own[-1].filename else ""
    return f"{type(error).__name__}: {str(error)[:300].rstrip('.')}{where}."
