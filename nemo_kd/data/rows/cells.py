"""Finding a column or a field, however it is spelled or nested, and its value as the type that it should have."""

import contextlib
import json
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.content import BadRow
from nemo_kd.data.sources.decoding import is_unicode

Renames = Mapping[str, str | None]
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
Steps = tuple[str, ...]
_DEEPEST = 3  # as in a batch's `result.message`, inside one more wrapper
# Text is taken for JSON only if it has a key that an API's request or reply has. Other JSON may well be an answer.
_KEY_OF_AN_API = re.compile(
    r'"(messages|contents|choices|candidates|stop_reason|stopReason|model|code|status_code|error|prompt)"\s*:'
)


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
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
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


def texts_of(value: Any, *, is_from_table: bool) -> list[str] | None:
    """A text, or a list of them. None for anything else."""
    items = parsed(value) if is_from_table else value
    if isinstance(items, list):
        return items if all(isinstance(item, str) for item in items) else None
    return [value] if isinstance(value, str) else None


def renamed(fields: dict[str, Any], renames: Renames, notices: set[Notice]) -> dict[str, Any]:
    """A row's columns or a turn's fields after `data.rename`. Texts that get the same name are joined."""
    if not renames:
        return fields
    result: dict[str, Any] = {}
    for name, value in fields.items():
        if (plain := plain_name(name)) in renames:
            notices.add(Notice("renamed", plain))
        if (target := renames.get(plain, name)) is None:
            notices.add(Notice("metadata", name))
        elif is_empty(result.get(target)):
            result[target] = value
        elif isinstance(value, str) and isinstance(result[target], str):
            result[target] += f"\n\n{value}" if value.strip() else ""
        elif not is_empty(value):
            raise BadRow(f"data.rename gives two values the name {target}, and only texts can be joined.")
    return result


class Cells(dict[str, Any]):
    """A row's columns or an object's fields. They are asked for by bare names, and an empty one counts as none."""

    def name(self, *wanted: str) -> str | None:
        """The first of these, as it is spelled here."""
        found = [
            name for name in self if bare_name(name) in wanted and not is_empty(self[name]) and self[name] != "null"
        ]
        return min(found, key=lambda name: wanted.index(bare_name(name)), default=None)

    def find(self, *wanted: str) -> Any:
        return self[name] if (name := self.name(*wanted)) else None

    def take(self, *wanted: str) -> Any:
        return self.pop(name) if (name := self.name(*wanted)) else None

    def other_than(self, *unwanted: str) -> "Cells":
        return Cells({name: value for name, value in self.items() if bare_name(name) not in unwanted})

    def objects(self, *wanted: str) -> list[dict[str, Any]]:
        """Empty for anything but a list of them."""
        items = parsed(self.find(*wanted))
        return items if isinstance(items, list) and all(isinstance(item, dict) for item in items) else []


def steps_of(name: str) -> Steps:
    """`choices[0].text` and `choices.0.text` are the same."""
    return tuple(filter(None, re.split(r"[.\[\]]", name)))


def taken_out(value: Any, steps: Steps) -> tuple[Any, Any]:
    """What stands at that place, or None, and a copy of the rest."""
    whole, step = parsed(value), steps[0]
    key: Any = None
    if isinstance(whole, dict):
        key = next((key for key in whole if plain_name(key) == plain_name(step)), None)
    elif isinstance(whole, list) and re.fullmatch(r"-?[0-9]{1,9}", step) and -len(whole) <= int(step) < len(whole):
        key = int(step)
    if key is None:
        return None, value
    found, inner = taken_out(whole[key], steps[1:]) if steps[1:] else (whole[key], None)
    rest = whole.copy()
    rest[key] = inner
    if isinstance(rest, dict) and inner in (None, {}, [None], [{}]):
        del rest[key]
    return found, value if found is None else rest


def cell_at(columns: dict[str, Any], name: str) -> Any:
    """None if there is none. A column that has dots in its name comes before a nested one."""
    found = (taken_out(columns, steps)[0] for steps in ((name,), steps_of(name)) if steps)
    return next((value for value in found if value is not None), None)


def as_nested(value: Any) -> dict[str, Any] | None:
    if isinstance(value, str) and value[:64].lstrip().startswith("{") and _KEY_OF_AN_API.search(value):
        value = parsed(value)
    return value if isinstance(value, dict) else None


def objects_in(values: dict[str, Any], fits: Callable[[Cells], object], above: Steps = ()) -> Iterator[Steps]:
    """The places of the outermost objects that fit."""
    for name, value in values.items():
        if (inner := as_nested(value)) and not plain_name(name).startswith("rejected"):
            if fits(Cells(inner)):
                yield (*above, name)
            elif len(above) + 1 < _DEEPEST:
                yield from objects_in(inner, fits, (*above, name))
