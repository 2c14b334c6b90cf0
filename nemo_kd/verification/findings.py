"""The file that `selftest` leaves. It is made to be sent to strangers, so it names no path, address or secret."""

import json
import os
import re
import socket
from dataclasses import asdict, dataclass, field
from typing import Any

VERSION = 1
_FRAME = re.compile(r'File "(?:[^"]*/)?([^"/]+)", line (\d+), in (\S+)')
_QUOTED_PATH, _PATH = r"""(?<=['"])/[^'"\n]*""", r"""[^\s'"(\[=]*/[^\s'")\]]*"""
_ADDRESS = r"\b\d+(\.\d+){3}\b|\[[\da-f]*(:[\da-f]*){2,}\]"
_LEAST_SECRET = 8  # characters. Shorter values of variables, such as `1` or `true`, are words of any message.


@dataclass
class Findings:
    machine: dict[str, str]
    cases: list[dict[str, Any]] = field(default_factory=list)
    slow_paths: list[str] = field(default_factory=list)
    ended_by: dict[str, Any] | None = None  # an error outside the cases, or an interruption

    def as_json(self) -> str:
        # JSON has no word for an error that is not finite.
        values = json.loads(json.dumps({"version": VERSION} | asdict(self)), parse_constant=str)
        return json.dumps(values, indent=1) + "\n"


def failure(text: str) -> dict[str, Any]:
    """From an error's message, or a traceback: what went wrong, and the calls that led there."""
    lines = text.strip().splitlines()
    frames = [number for number, line in enumerate(lines) if _FRAME.search(line)]
    cause = [line for line in lines[frames[-1] if frames else 0 :] if not (frames and line.startswith(" "))]
    calls = [f"{file}:{line} {function}" for file, line, function in _FRAME.findall(text)]
    return {"error": public("\n".join(cause)), "calls": list(map(_without_names, calls))}


def public(text: str) -> str:
    return _without_names(re.sub(f"{_QUOTED_PATH}|{_PATH}|{_ADDRESS}", "<removed>", text))


def _without_names(text: str) -> str:
    """Any variable may hold a secret, whatever it is called."""
    values = {value for value in os.environ.values() if len(value) >= _LEAST_SECRET}
    names = sorted({*values, socket.gethostname(), os.environ.get("USER", "")} - {""}, key=len, reverse=True)
    return re.sub(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)", "<removed>", text)
