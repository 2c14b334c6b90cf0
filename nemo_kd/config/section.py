"""The base of every group of config keys."""

import operator
from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict

from nemo_kd.errors import Problem, invalid


class Section(BaseModel):
    """Keys with types, defaults and docstrings. `--help` and the reference of keys are made from them."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    def problems(self) -> Iterator[Problem]:
        """Mistakes that the types alone don't catch. Reads no file."""
        return iter(())

    def invalid(self, key: str, reason: str) -> Problem:
        """For a key of this section or of one below it, given in full."""
        path = key if hasattr(self, key.partition(".")[0]) else key.rpartition(".")[2]
        return invalid(key, operator.attrgetter(path)(self), reason)
