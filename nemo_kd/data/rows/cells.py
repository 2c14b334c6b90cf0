"""The value of a column or a turn's field, as the type that it should have."""

import json
import reprlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.rows.content import BadRow
from nemo_kd.data.sources.decoding import is_unicode

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == [] or value == {}  # pandas writes an empty cell as NaN


def as_string(value: Any, name: str) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "" if is_empty(value) else str(value)
    if not isinstance(value, str):
        raise BadRow(f"{name} is {reprlib.repr(value)}. It must be text.")
    if not is_unicode(value):
        raise BadRow(f"{name} holds half of a surrogate pair, such as \\ud83d. Mend or remove the row.")
    return value


def parsed(value: Any) -> Any:
    """A table holds lists and objects as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


@lru_cache(maxsize=1024)
def bare_name(name: str) -> str:
    """A name as an API spells it in any of its styles: `finishReason` and `Finish Reason` are `finishreason`."""
    return plain_name(name).replace("_", "")


def by_bare_name(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the nulls with which an API's library fills in the rest."""
    return {bare_name(name): value for name, value in fields.items() if value is not None}


def as_list(value: Any, name: str) -> list[Any]:
    return list(_as(list, value, name, "a list"))


def as_object(value: Any, name: str) -> dict[str, Any]:
    return dict(_as(dict, value, name, "an object"))


def _as(kind: type, value: Any, name: str, words: str) -> Any:
    if isinstance(value := parsed(value), kind):
        return value
    if is_empty(value) or value == "null":
        return ()
    if isinstance(value, str):
        raise BadRow(f"{name} is the text {reprlib.repr(value)}. It must be {words}, written as JSON.")
    raise BadRow(f"{name} is {reprlib.repr(value)}. It must be {words}.")


def as_flag(value: Any) -> bool | None:
    """None for anything but true, false, 1 and 0, as values or as text."""
    return _FLAGS.get(str(value).strip().lower())


def texts_of(value: Any, is_from_table: bool) -> list[str] | None:
    """A text, or a list of them. None for anything else."""
    items = parsed(value) if is_from_table else value
    if isinstance(items, list):
        return items if all(isinstance(item, str) for item in items) else None
    return [value] if isinstance(value, str) else None


def texts_in(value: Any) -> Iterator[str]:
    """Every string at any depth, but for those that only give a turn's structure."""
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), str):
            yield item
        elif isinstance(item, dict):
            waiting += [inner for key, inner in item.items() if key not in ("role", "from", "type")]
        elif isinstance(item, list):
            waiting += item
