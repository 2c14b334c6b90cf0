"""The base of every group of config keys."""

from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict

from nemo_kd.errors import Problem


class Section(BaseModel):
    """Keys with types, defaults and docstrings. `--help` and the reference of keys are made from them."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    def problems(self) -> Iterator[Problem]:
        """Mistakes that the types alone don't catch. Reads no file."""
        return iter(())
