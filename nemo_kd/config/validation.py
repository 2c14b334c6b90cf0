"""From plain values to a typed config, with every mistake found in one pass."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from nemo_kd.config.section import Section
from nemo_kd.errors import did_you_mean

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


def validate(schema: type[AnySection], values: dict[str, Any]) -> tuple[AnySection, list[str]]:
    """The config and its mistakes. A key that is wrong falls back to its default, so that the rest can be checked."""
    values, known = copy.deepcopy(values), keys_of(schema)
    wrong: dict[str, str] = {}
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
                    unknown = error["type"] in ("extra_forbidden", "invalid_key")
                    wrong[key] = _unknown(key, value, known) if unknown else _invalid(key, value, error["msg"], known)
    echoes = tuple(f"{key} is not set" for key in wrong)
    return config, [*wrong.values(), *(problem for problem in _problems(config) if not problem.startswith(echoes))]


def _key_path(location: tuple[Any, ...], known: dict[str, FieldInfo], values: Any) -> list[Any]:
    """The part of pydantic's location that is a key; the rest points into its value."""
    path = []
    for part in location:
        path.append(part)
        values = values.get(part)
        if ".".join(map(str, path)) in known or not isinstance(values, dict):
            break
    return path


def _unknown(key: str, value: Any, known: dict[str, FieldInfo]) -> str:
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    same_ending = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = did_you_mean(key, same_ending or known)
    if not hint and same_ending:
        hint = f" Did you mean {same_ending[0]}?"
    return f"{key} is not a key.{hint or ' `--help` lists them.'}"


def _invalid(key: str, value: Any, reason: str, known: dict[str, FieldInfo]) -> str:
    if key not in known:
        example = next(name for name in known if name.startswith(f"{key}."))
        return f"{key}={value} is not valid: {key} is a group of keys, such as {example}."
    return f"{key}={'null' if value is None else value} is not valid: {reason.replace('Input should', 'it should')}."


def _problems(section: Section) -> Iterator[str]:
    for _, value in section:
        if isinstance(value, Section):
            yield from _problems(value)
    yield from section.problems()
