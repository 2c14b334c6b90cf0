"""The file that `selftest` leaves. It is made to be sent to strangers, so it names no path, address or secret."""

import json
import os
import re
import socket
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1
_FRAME = re.compile(r'File "(?:[^"]*/)?([^"/]+)", line (\d+), in (\S+)')
_TRACEBACK = re.compile(r"^(Rank \d+ failed\. Its log.*\n+|Traceback.*\n|  File .*\n(    .*\n)*)", re.MULTILINE)
_QUOTED_PATH, _PATH = r"""(?<=['"])/[^'"\n]*""", r"""[^\s'"(\[=]*/[^\s'")\]]*"""
_ADDRESS = r"\b\d+(\.\d+){3}\b|(?<![\w:])([\da-f]{1,4}:){7}[\da-f]+|(?<![\w:])[\da-f:]*::[\da-f:]+(?!\w)"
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
    calls = [_without_names(f"{file}:{line} {function}") for file, line, function in _FRAME.findall(text)]
    return {"error": public(_TRACEBACK.sub("", text).strip()), "calls": calls}


def public(text: str) -> str:
    """Known folders go first, since a path's own spaces would hide where it ends."""
    folders = {os.environ.get("HOME", "/"), tempfile.gettempdir(), sys.prefix, str(Path.cwd())} - {"/"}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder, "/")
    return _without_names(re.sub(f"{_QUOTED_PATH}|{_PATH}|{_ADDRESS}", "<removed>", text))


def _without_names(text: str) -> str:
    """Any variable may hold a secret, whatever it is called."""
    values = {value for value in os.environ.values() if len(value) >= _LEAST_SECRET} | {os.environ.get("USER") or "/"}
    names = [*map(re.escape, sorted(values, key=len, reverse=True)), re.escape(socket.gethostname().split(".")[0])]
    return re.sub(rf"(?<![^\W_])({'|'.join(names)})(\.[\w-]+)*(?![^\W_])", "<removed>", text)
