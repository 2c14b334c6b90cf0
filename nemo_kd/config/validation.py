"""From plain values to a typed config, with every mistake found in one pass."""

import copy
import difflib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from nemo_kd.config.section import Section
from nemo_kd.errors import Problem, invalid

AnySection = TypeVar("AnySection", bound=Section)


def keys_of(schema: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    """Every key, by its dotted name."""
    keys: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys |= keys_of(field.annotation, f"{prefix}{name}.")
        else:
            keys[prefix + (field.alias or name)] = field
    return keys


def values_of(config: Section) -> dict[str, Any]:
    """Every key's value, as JSON has it."""
    values = config.model_dump(mode="json", by_alias=True)
    return {key: functools.reduce(dict.__getitem__, key.split("."), values) for key in keys_of(type(config))}


def flattened(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings, by dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_section = isinstance(value, dict) and value
        flat |= flattened(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def validate(schema: type[AnySection], values: dict[str, Any]) -> tuple[AnySection, list[Problem]]:
    """The config and its mistakes. A key that is wrong falls back to its default, so that the rest can be checked."""
    values, known = copy.deepcopy(values), keys_of(schema)
    wrong: list[Problem] = []
    while True:
        try:
            config = schema.model_validate(values)
            break
        except ValidationError as errors:
            for error in errors.errors():
                path = _key_path(error["loc"], known, values)
                *parents, last = path
                section = values
                for parent in parents:
                    section = section[parent]
                if last in section:  # a union's further complaints about one value find it gone
                    key, value = ".".join(map(str, path)), section.pop(last)
                    is_extra = error["type"] in ("extra_forbidden", "invalid_key")
                    wrong.append(unknown(key, value, known) if is_extra else _invalid(key, value, error["msg"], known))
    return config, [*wrong, *_problems(config)]


def _key_path(location: tuple[Any, ...], known: dict[str, FieldInfo], values: Any) -> list[Any]:
    """The part of pydantic's location that is a key; the rest points into its value."""
    path = []
    for part in location:
        path.append(part)
        values = values.get(part)
        if ".".join(map(str, path)) in known or not isinstance(values, dict):
            break
    return path


def unknown(key: str, value: Any, known: dict[str, FieldInfo]) -> Problem:
    """Its key is the one that was probably meant, if there is one."""
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    same_ending = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    meant = difflib.get_close_matches(key, same_ending or known, n=1, cutoff=0 if same_ending else 0.5)
    hint = f"Did you mean {meant[0]}?" if meant else "Remove it."
    return Problem(meant[0] if meant else key, "unknown", f"{key} is not a key. {hint}")


def _invalid(key: str, value: Any, reason: str, known: dict[str, FieldInfo]) -> Problem:
    if key == "executor.env":  # its values are never shown
        value = "..."
    if key not in known:
        reason = f"{key} is a group of keys, such as {next(name for name in known if name.startswith(f'{key}.'))}"
    return invalid(key, "null" if value is None else value, f"is not valid: {reason[0].lower()}{reason[1:]}.")


def _problems(section: Section) -> Iterator[Problem]:
    for _, value in section:
        if isinstance(value, Section):
            yield from _problems(value)
    yield from section.problems()
