"""Keys in general: their sections, what each declares about itself, and validating them all in one pass."""

import copy
import difflib
import functools
import operator
from collections.abc import Iterator
from enum import Enum, Flag, auto
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from nemo_kd.errors import Problem, invalid

# Far above any real run, and low enough that planning one takes no time.
LARGEST_SIZE = 2**24
RankCount = Annotated[int, Field(gt=0, le=1024)]
Size = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def also_spelled(spellings: dict[str, str]) -> BeforeValidator:
    """Accepts other tools' names for a key's choices."""
    return BeforeValidator(lambda value: spellings.get(str(value), value))


class Section(BaseModel):
    """Keys with types, defaults and docstrings. `--help` and the reference of keys are made from them."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @field_validator("*")
    @classmethod
    def _fits_64_bits(cls, value: Any) -> Any:
        if isinstance(value, int) and abs(value) >= 2**63:
            raise PydanticCustomError("too_large", "input should be less than 2^63")
        return value

    def problems(self) -> Iterator[Problem]:
        """Mistakes that the types alone don't catch. Reads no file."""
        return iter(())

    def invalid(self, key: str, reason: str) -> Problem:
        """For a key of this section or of one below it, given in full."""
        path = key if hasattr(self, key.partition(".")[0]) else key.rpartition(".")[2]
        return invalid(key, operator.attrgetter(path)(self), reason)

    def unused(self, key: str, reason: str) -> Problem:
        """As `invalid`, for a value that is sound and that the other keys leave no effect."""
        return self.invalid(key, reason)._replace(kind="unused")


AnySection = TypeVar("AnySection", bound=Section)


def _is_section(annotation: Any) -> bool:
    return type(annotation) is type(Section) and issubclass(annotation, Section)


def _entry_type(field: FieldInfo) -> Any:
    """For a mapping of named sections, such as `teachers`."""
    return next(filter(_is_section, get_args(field.annotation)), None)


def keys_of(schema: Any, values: Any = None, prefix: str = "") -> dict[str, FieldInfo]:
    """Every key, by its dotted name. Those of the named sections in `values` take the place of their mapping."""
    keys: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        if _is_section(field.annotation):
            keys |= keys_of(field.annotation, prefix=f"{prefix}{name}.")
        elif values and (kind := _entry_type(field)) and (entries := values.get(name)) and isinstance(entries, dict):
            for entry in entries:
                keys |= keys_of(kind, prefix=f"{prefix}{name}.{entry}.")
        else:
            keys[prefix + (field.alias or name)] = field
    return keys


def values_of(config: Section) -> dict[str, Any]:
    """Every key's value, as JSON has it."""
    values = config.model_dump(mode="json", by_alias=True)
    return {key: functools.reduce(dict.__getitem__, key.split("."), values) for key in keys_of(type(config), values)}


def flattened(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings, by dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_section = isinstance(value, dict) and value
        flat |= flattened(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def validate(schema: type[AnySection], values: dict[str, Any]) -> tuple[AnySection, list[Problem]]:
    """The config and its mistakes. A key that is wrong falls back to its default, so that the rest can be checked."""
    values, known = copy.deepcopy(values), keys_of(schema, values)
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
    if key == "executor.env" or key.endswith(".url"):  # these may hold secrets
        value = "..."
    if key not in known:
        reason = f"{key} is a group of keys, such as {next(name for name in known if name.startswith(f'{key}.'))}"
    return invalid(key, "null" if value is None else value, f"is not valid: {reason[0].lower()}{reason[1:]}.")


def _problems(section: Section) -> Iterator[Problem]:
    for _, value in section:
        if isinstance(value, Section):
            yield from _problems(value)
    yield from section.problems()


class Trait(Flag):
    """What a key is, declared on its field: `Annotated[str | None, Trait.OUTPUT, UsedBy.ALL]`.

    What stands on a section's field holds for all of its keys. A key that declares nothing names no file, may not
    change on resuming, is not published if it takes text, and has an effect on `train` alone.
    """

    INPUT = auto()  # names files that are read
    HUB_INPUT = auto()  # the same, or a model on the Hub, whose revision `launch` pins
    OUTPUT = auto()  # names a folder that is written
    OR_ROLE = auto()  # takes `teacher`, `student` or `none` in place of a path
    MODEL = auto()  # names a model, so the demo doesn't apply
    MAY_CHANGE = auto()  # on resuming, as it has no part in the weights, or only by rounding
    BY_RESULT = auto()  # resuming compares what it leads to: a fingerprint of the data, or the student's shape
    PUBLIC = auto()  # its text may be published with a model, as all numbers and choices are
    SAMPLING = auto()  # `evaluate` uses it only with `--on-policy`
    FOR_ROWS = auto()  # `generate` uses it only with `--data`
    INHERITED = auto()  # `evaluate` takes it from the run that made the model


class UsedBy(Enum):
    """The jobs, beside `train`, on which a key has an effect. A key's own replaces its section's."""

    TRAIN = ()
    TRAIN_AND_RECORD = ("record",)
    TRAIN_AND_EVALUATE = ("evaluate",)
    ALL_BUT_GENERATE = ("record", "evaluate")
    ALL = ("record", "evaluate", "generate")


def has_trait(schema: type[Section], key: str, traits: Trait) -> bool:
    """Whether a key, or an entry of one such as `data.rename.passage`, has any of the traits."""
    return any(isinstance(each, Trait) and each & traits for each in _declared(schema, key))


def keys_with(schema: type[Section], traits: Trait, values: Any = None) -> list[str]:
    return [key for key in keys_of(schema, values) if has_trait(schema, key, traits)]


def has_effect(schema: type[Section], key: str, job: Literal["record", "evaluate", "generate"]) -> bool:
    """For a key as it was typed. A misspelt one goes by its section, so that validation can name the right one."""
    if keys := [name for name in keys_of(schema) if name.startswith(f"{key}.")]:
        # Only `record` takes groups and whole sections, as it has the command line of `train`.
        return job == "record" and any(has_effect(schema, name, job) for name in keys)
    if key.partition(".")[0] not in schema.model_fields:  # such as `recipe`
        return job == "record"
    uses = [each for each in _declared(schema, key) if isinstance(each, UsedBy)]
    return bool(uses) and job in uses[-1].value


def fixed_settings(config: Section) -> dict[str, Any]:
    """The values that a resumed run must keep."""
    free = keys_with(type(config), Trait.MAY_CHANGE | Trait.BY_RESULT, dict(config))
    return {key: value for key, value in values_of(config).items() if key not in free}


def public_values(config: Section) -> dict[str, Any]:
    """The values without any free text."""
    fields, public = keys_of(type(config), dict(config)), keys_with(type(config), Trait.PUBLIC)
    values = values_of(config).items()
    return {key: value for key, value in values if key in public or not _takes_text(fields[key].annotation)}


def _takes_text(annotation: Any) -> bool:
    return annotation in (str, Any) or any(map(_takes_text, get_args(annotation)))


def _declared(schema: Any, key: str) -> list[Any]:
    """The annotations on the way to a key, from the outermost section in."""
    name, _, rest = key.partition(".")
    fields: dict[str, FieldInfo] = getattr(schema, "model_fields", {})
    field = next((field for own, field in fields.items() if (field.alias or own) == name), None)
    if field and (kind := _entry_type(field)):
        return [*field.metadata, *_declared(kind, rest.partition(".")[2])]
    return [*field.metadata, *_declared(field.annotation, rest)] if field else []
