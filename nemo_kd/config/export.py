"""The `export.*` keys."""

from typing import Any, Literal

from pydantic import field_validator

from nemo_kd.config.section import Section

TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class ExportConfig(Section):
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """The type of the exported weights. Changing it on a finished run exports again. Default: the source's."""
    step: Literal["last", "best"] = "last"
    """`best` saves, keeps and exports the validated step with the lowest `val_kl`, or without that, `val_lm`."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _torch_spellings(cls, value: Any) -> Any:
        return next((ours for ours, theirs in TORCH_NAMES.items() if value == theirs), value)
