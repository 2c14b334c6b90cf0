"""Typed access to the settings in someone's file, with errors that name the file and the key."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.limits import over_limit
from nemo_kd.architecture.rotary import scaling_of
from nemo_kd.errors import UserError, refuse

T = TypeVar("T")

# Some or all of the fields of an Architecture. A field that the source doesn't give is absent.
Fields = dict[str, Any]

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Settings:
    """A key that is null counts as absent. It remembers which keys were asked for, so `get` marks one as known."""

    def __init__(self, values: object, where: object) -> None:
        if not isinstance(values, Mapping):
            raise UserError(f"{where} should hold keys and values, and holds {values!r:.60}.")
        self.values: Mapping[str, Any] = values
        self.where = where
        self._read: set[str] = set()
        self._sections: dict[str, Settings] = {}

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values[key] if key in self.values else None  # noqa: SIM401  OmegaConf's `get` names no key
        return default if value is None else value

    def section(self, key: str) -> "Settings":
        return self._sections.setdefault(key, Settings(self.get(key, {}), f"{self.where} ({key})"))

    def spelling(self, *keys: str) -> str:
        """The first of these names for one setting that is given, or else the last."""
        return [*filter(self.__contains__, keys), keys[-1]][0]

    def read_all(self) -> Mapping[str, Any]:
        self._read.update(self.values)
        return self.values

    def unread(self) -> list[str]:
        """The keys that are given, and that nothing has asked for. One inside a section is `section.key`."""
        own = [key for key, value in self.values.items() if key not in self._read and value is not None]
        return own + [f"{name}.{key}" for name, section in self._sections.items() for key in section.unread()]

    def sequence(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key, []), list):
            raise self.error(key, "It must be a list.")
        return value

    def number(self, key: str, default: float | None = None) -> Any:
        if (value := self.get(key)) is None:
            return default
        try:
            if not isinstance(value, bool) and math.isfinite(number := float(value)):  # YAML reads 1e-5 as text
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.error(key, "It must be a number.")

    def numbers(self, key: str) -> tuple[float, ...]:
        return tuple(Settings({key: each}, self.where).number(key, 0) for each in self.sequence(key))

    def integer(self, key: str, default: int | None = None) -> Any:
        if (number := self.number(key)) is None:
            return default
        if not number.is_integer():
            raise self.error(key, "It must be a whole number.")
        if advice := over_limit(key, int(number)):
            raise self.error(key, advice)
        return int(number)

    def flag(self, key: str, default: bool | None = None) -> Any:
        return self.choice(key, _FLAGS) if key in self else default

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        word = str(self.get(key, default)).strip().lower()
        if word not in choices:
            raise self.error(key, f"The supported values are {', '.join(choices)}.")
        return choices[word]

    def require(self, *keys: str) -> None:
        if missing := [key for key in keys if key not in self]:
            raise UserError(f"{self.where} lacks {', '.join(missing)}. Add {'them' if missing[1:] else 'it'}.")

    def allow_only(self, neutral: Mapping[str, object]) -> None:
        """Refuse each of these keys that is set to anything but its neutral value."""
        refuse(
            f"{self.where} has {key}={self.get(key)!r:.80}. That changes what the model computes, and isn't supported."
            for key, value in neutral.items()
            if key in self and self.get(key) != value and str(self.get(key)).lower() != str(value).lower()
        )

    def error(self, key: str, advice: str) -> UserError:
        return UserError(f"{self.where} has {key}={self.get(key)!r:.80}. {advice}")


def given(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def build(fields: Fields, where: object) -> Architecture:
    """Make a checked Architecture. Unless the fields say otherwise, heads are ungrouped and fill the width."""
    heads = fields["num_attention_heads"]
    usual: Fields = {"num_query_groups": heads, "kv_channels": fields["hidden_size"] // max(heads, 1)}
    if isinstance(scaling := fields.get("rope_scaling"), dict):  # as `asdict` leaves it
        fields = fields | {"rope_scaling": scaling_of(scaling)}
    arch = Architecture(**(usual | fields))
    refuse(f"{where}: {problem}" for problem in arch.problems())
    return arch


def lost_settings(arch: Architecture, read_back: Fields, where: object) -> list[str]:
    """The fields that didn't survive being written in someone's spelling and read again."""
    held = build(read_back, where)
    return [name for name, value in vars(held).items() if value != getattr(arch, name)]
