"""Finding a field however its name is spelled, and inside a column that holds an object or one as JSON text."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.rows.cells import bare_name, is_empty, parsed

Steps = tuple[str, ...]
_DEEPEST = 3  # as in a batch's `result.message`, inside one more wrapper
# Text is taken for JSON only if it has a key that an API's request or reply has. Other JSON may well be an answer.
_OF_AN_API = re.compile(
    r'"(messages|contents|choices|candidates|stop_reason|stopReason|model|code|status_code|error|prompt)"\s*:'
)


class Fields(dict[str, Any]):
    """They are asked for by bare names, and one that is empty is as good as none."""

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


def as_nested(value: Any) -> dict[str, Any] | None:
    if isinstance(value, str) and value[:64].lstrip().startswith("{") and _OF_AN_API.search(value):
        value = parsed(value)
    return value if isinstance(value, dict) else None


def objects_in(values: dict[str, Any], fits: Callable[[Fields], object], above: Steps = ()) -> Iterator[Steps]:
    """The places of the outermost objects that fit."""
    for name, value in values.items():
        if (inner := as_nested(value)) and not plain_name(name).startswith("rejected"):
            if fits(Fields(inner)):
                yield (*above, name)
            elif len(above) + 1 < _DEEPEST:
                yield from objects_in(inner, fits, (*above, name))
