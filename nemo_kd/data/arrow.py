"""Arrow's records as the rows that JSON lines would give."""

import datetime
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nemo_kd.errors import UserError, first_line

Restore = Callable[[Any], Any]
_TEXT_FIELDS = ("content", "value", "text", "prompt", "completion", "output", "response", "answer")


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


def _restorer(field: Any) -> Restore | None:
    """What undoes Arrow's way of storing a field. None if its values are right as they are."""
    from pyarrow import types

    kind = field.type
    # A release of pyarrow that doesn't know the type keeps its name in the metadata.
    if getattr(kind, "extension_name", "") == "arrow.json" or b"arrow.json" in (field.metadata or {}).values():
        return lambda text: _from_json(text, field.name)
    if types.is_struct(kind):  # each object has the keys of all, with null for those that it lacked
        inner = {child.name: _restorer(child) for child in kind}
        return lambda values: {key: _apply(inner[key], value) for key, value in values.items() if value is not None}
    if types.is_map(kind):
        item = _restorer(kind.item_field)
        return lambda pairs: {str(key): _apply(item, value) for key, value in pairs}
    if hasattr(kind, "value_field") and (item := _restorer(kind.value_field)):
        return lambda values: [_apply(item, value) for value in values]
    return _date_as_text if types.is_timestamp(kind) or types.is_date(kind) else None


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
