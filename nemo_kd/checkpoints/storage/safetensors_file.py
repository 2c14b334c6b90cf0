"""Safetensors files."""

import errno
import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import _getdtype, save_file

from nemo_kd.checkpoints.storage.stored import Span, Stored, damaged
from nemo_kd.errors import UserError


def read_safetensors(span: Span) -> dict[str, Stored]:
    try:
        with safe_open(span.path, "numpy") as file:
            entries = [(name, file.get_slice(name)) for name in file.offset_keys()]
            headers = [(name, tuple(entry.get_shape()), _getdtype(entry.get_dtype())) for name, entry in entries]
    except (SafetensorError, KeyError) as error:
        if span.part(0, 8).read() == b"version ":
            raise UserError(f"{span} is a Git LFS pointer, not the weights. Run `git lfs pull` there.") from error
        raise damaged(span, error) from error
    tensors, end = {}, span.size
    for name, shape, dtype in reversed(headers):  # the library has checked that they fill the file without a gap
        size = math.prod(shape) * dtype.itemsize
        end -= size
        tensors[name] = Stored.at(span.part(end, size), dtype, shape)
    return tensors


def write_safetensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:  # such as for a full disk
        raise OSError(errno.EIO, str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library writes a private temporary file, and renames it
