"""The base of every group of config keys."""

import operator
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator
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
