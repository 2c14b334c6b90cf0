"""The student in the export's type."""

from dataclasses import replace
from functools import partial

import torch

from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.storage.stored import LazyTensors
from nemo_kd.errors import UserError


def in_dtype(student: Model, name: str | None) -> Model:
    """`name` is torch's. With none, it stays as it is."""
    cast, tensors = replace(student, dtype=getattr(torch, name)) if name else student, LazyTensors()
    for key in student.shapes:
        tensors[key] = partial(lambda key: narrowed(key, student.tensors[key], cast.dtype_of(key)), key)
    return replace(cast, tensors=tensors)


def narrowed(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, which would turn a value that is too large into inf."""
    cast = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if cast is not tensor and (cast.isinf() & tensor.isfinite()).any():
        raise UserError(
            f"The export's type can't hold {name}, which reaches {tensor.abs().max():.3g}: {dtype} ends at "
            f"{torch.finfo(dtype).max:g}. Run the command again with export.dtype=bf16 or fp32. No training is lost."
        )
    return cast
