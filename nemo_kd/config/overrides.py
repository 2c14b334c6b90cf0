"""`KEY=VALUE` arguments. Hydra's grammar, except that text needs no quoting."""

import itertools
import json
import os
import typing
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from pydantic.fields import FieldInfo

from nemo_kd.config.teachers import as_only_teacher
from nemo_kd.errors import UserError
from nemo_kd.files.hashing import digest
from nemo_kd.files.privacy import is_on_screen
from nemo_kd.files.text import MOST_LEVELS

_TEXT_MAPPINGS = (
    "executor.env.",
    "executor.sbatch.",
    "executor.prepare.sbatch.",
    "student.architecture.hybrid_override_pattern",
)


@dataclass(frozen=True)
class Override:
    key: str
    choices: list[Any]  # several in a sweep; for `~KEY`, the value that it must have, if one is given
    deletes: bool = False


def parse_override(argument: str, known: dict[str, FieldInfo], *, sweeps: bool) -> Override:
    name, equals, text = argument.partition("=")
    key = name.lstrip("+~")
    if name.startswith("~"):
        given = parse_override(f"{key}={text}", known, sweeps=False).choices if equals else []
        return Override(key, given, deletes=True)
    if not equals or not key:
        raise UserError(f"{argument!r} is not KEY=VALUE. `--help` lists the keys.")

    field = known.get(as_only_teacher(key).replace("teacher.data", "data.path"))  # which takes the same text
    annotation = str if key.startswith(_TEXT_MAPPINGS) else field.annotation if field else None
    options = (str, annotation) if annotation == list[str] else typing.get_args(annotation) or (annotation,)
    if str in options and typing.get_origin(annotation) not in (tuple, dict) and not _is_quoted(text):
        takes_lists = any(typing.get_origin(option) is list for option in options)
        pieces = _split(text) if sweeps and not os.path.lexists(text) else [text]
        return Override(key, [_text(piece, takes_lists) for piece in pieces])

    if max(itertools.accumulate((each in "[{(") - (each in "]})") for each in text), default=0) > MOST_LEVELS:
        raise UserError(f"{key} is nested more than {MOST_LEVELS} levels deep, which no key takes.")
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return Override(key, [text])  # validation will name the key, and say what it takes
    if not parsed.is_sweep_override():
        return Override(key, [parsed.value()])
    if not sweeps or not parsed.is_discrete_sweep():
        raise UserError(f"{argument} has several values. Choose one, or list them and add --multirun.")
    return Override(key, [_plain(choice) for choice in parsed.sweep_string_iterator()])


def as_printed(key: str, value: Any) -> Any:
    """A log gets only a hash of the teacher's prompt."""
    is_private = as_only_teacher(key) == "teacher.system_prompt" and value and not is_on_screen()
    return f"({digest(value)[:8]})" if is_private else value


def as_override(key: str, value: Any) -> str:
    return f"{key}={'...' if key.startswith('executor.env') else as_text(value)}"


def as_text(value: Any) -> str:
    """A value as a command line would give it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _plain(text: str) -> Any:
    return OverridesParser.create().parse_override(f"key={text}").value()


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "'\""


def _text(text: str, takes_lists: bool) -> Any:
    if takes_lists and text.startswith("[") and text.endswith("]") and not os.path.lexists(text):
        return [item[1:-1] if _is_quoted(item) else item for item in _split(text[1:-1])]
    return None if text == "null" else text


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    pieces, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and not pieces[-1].strip():
            quote = character
        elif character == "," and depth == 0:
            pieces.append("")
            continue
        else:
            depth += (character in "[{(") - (character in "]})")
        pieces[-1] += character
    return [piece.strip() for piece in pieces]
