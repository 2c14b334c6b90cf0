"""Arrow's records as the rows that JSON lines would give."""

import datetime
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nemo_kd.errors import UserError, first_line

Restore = Callable[[Any], Any]
_TEXT_FIELDS = ("content", "value", "text", "prompt", "completion", "output", "response", "answer")
_USUAL_ORDER = (
    "id",
    "type",
    "name",
    "function",
    "description",
    "items",
    "enum",
    "parameters",
    "properties",
    "required",
)


def arrow_rows(name: str, batches: Iterable[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            nested = {field.name: restore for field in batch.schema if (restore := _restorer(field))}
            for row in batch.to_pylist():
                number += 1
                yield f"{name}, row {number}", row | {key: _apply(nested[key], row[key]) for key in nested}
    except (OSError, pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{name} is damaged or cut off: {first_line(error)} Copy it again.") from error


def _apply(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _restorer(field: Any, of_tools: bool = False) -> Restore | None:
    """What undoes Arrow's way of storing a field. None if its values are right as they are."""
    from pyarrow import types

    kind, of_tools = field.type, of_tools or field.name in ("tools", "functions", "tool_calls")
    # A release of pyarrow that doesn't know the type keeps its name in the metadata.
    if getattr(kind, "extension_name", "") == "arrow.json" or b"arrow.json" in (field.metadata or {}).values():
        return lambda text: _from_json(text, field.name)
    if types.is_struct(kind):  # each object has the keys of all, with null for those that it lacked
        inner = {name: _restorer(kind.field(name), of_tools) for name in _keys_in_order(field, of_tools)}
        return lambda values: {key: _apply(each, values[key]) for key, each in inner.items() if values[key] is not None}
    if types.is_map(kind):
        item = _restorer(kind.item_field, of_tools)
        return lambda pairs: {str(key): _apply(item, value) for key, value in pairs}
    if hasattr(kind, "value_field") and (item := _restorer(kind.value_field, of_tools)):
        return lambda values: [_apply(item, value) for value in values]
    return _date_as_text if types.is_timestamp(kind) or types.is_date(kind) else None


def _keys_in_order(field: Any, of_tools: bool) -> list[str]:
    """pyarrow sorts the keys of Python's objects. Templates print tools as JSON, so theirs get the usual order back."""
    keys = [child.name for child in field.type]
    if of_tools and keys == sorted(keys) and field.name not in ("properties", "arguments"):
        keys.sort(key=lambda key: _USUAL_ORDER.index(key) if key in _USUAL_ORDER else len(_USUAL_ORDER))
    return keys


def _from_json(text: str, name: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text  # as `datasets` reads it
    # `datasets` stores a text that happens to be JSON as it is, such as the answer `1.50` or a tool's result.
    are_parts = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    is_structure = are_parts and all(item.keys() & {"type", "role", "from"} for item in value)
    return text if name in _TEXT_FIELDS and not isinstance(value, str) and not is_structure else value


def _date_as_text(value: datetime.date) -> str:
    """Arrow's JSON reader takes text such as 2024-07-26 for a time."""
    return value.isoformat().removesuffix("T00:00:00")
