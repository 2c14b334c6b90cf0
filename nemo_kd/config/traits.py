"""What a key is, declared on its field: `Annotated[str | None, Trait.OUTPUT, UsedBy.ALL]`.

What stands on a section's field holds for all of its keys. A key that declares nothing names no file, may not change
on resuming, is not published if it takes text, and has an effect on `train` alone.
"""

from enum import Enum, Flag, auto
from typing import Any, Literal, get_args

from pydantic.fields import FieldInfo

from nemo_kd.config.section import Section
from nemo_kd.config.validation import keys_of, values_of


class Trait(Flag):
    """A key has its own traits and its sections'."""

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
    ALL_BUT_GENERATE = ("record", "evaluate")
    ALL = ("record", "evaluate", "generate")


def has_trait(schema: type[Section], key: str, traits: Trait) -> bool:
    """Whether a key, or an entry of one such as `data.rename.passage`, has any of the traits."""
    return any(isinstance(each, Trait) and each & traits for each in _declared(schema, key))


def keys_with(schema: type[Section], traits: Trait) -> list[str]:
    return [key for key in keys_of(schema) if has_trait(schema, key, traits)]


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
    free = keys_with(type(config), Trait.MAY_CHANGE | Trait.BY_RESULT)
    return {key: value for key, value in values_of(config).items() if key not in free}


def public_values(config: Section) -> dict[str, Any]:
    """The values without any free text."""
    fields, public = keys_of(type(config)), keys_with(type(config), Trait.PUBLIC)
    values = values_of(config).items()
    return {key: value for key, value in values if key in public or not _takes_text(fields[key].annotation)}


def _takes_text(annotation: Any) -> bool:
    return annotation in (str, Any) or any(map(_takes_text, get_args(annotation)))


def _declared(schema: Any, key: str) -> list[Any]:
    """The annotations on the way to a key, from the outermost section in."""
    name, _, rest = key.partition(".")
    fields: dict[str, FieldInfo] = getattr(schema, "model_fields", {})
    field = next((field for own, field in fields.items() if (field.alias or own) == name), None)
    return [*field.metadata, *_declared(field.annotation, rest)] if field else []
