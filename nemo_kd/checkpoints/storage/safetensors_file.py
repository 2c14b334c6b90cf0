"""Safetensors files, read and written a tensor at a time.

The library's `save_file` needs a whole file in memory: 3,968 MB for a model of 4.0 GB, against about 400 MB here.
"""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import _getdtype  # private; from a header's name of a type to torch's

from nemo_kd.architecture.tensors import Shape
from nemo_kd.checkpoints.storage.stored import Span, Stored, as_bytes, damaged
from nemo_kd.errors import UserError

# In the order in which the library lays tensors out.
_WRITTEN_TYPES = ("I64", "F64", "F32", "I32", "BF16", "F16", "I16", "F8_E4M3", "F8_E5M2", "I8", "U8", "BOOL")
_TYPE_NAMES = {_getdtype(name): name for name in _WRITTEN_TYPES}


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
    contents = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    stream_safetensors(path, contents, ((name, tensor.detach().cpu()) for name, tensor in tensors.items()))


def stream_safetensors(
    path: Path, contents: Mapping[str, tuple[torch.dtype, Shape]], tensors: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """Write the library's bytes a tensor at a time. `tensors` may come in any order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in sorted(contents, key=lambda name: (list(_TYPE_NAMES).index(contents[name][0]), name)):
        dtype, shape = contents[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    unwritten = dict(contents)
    with path.open("wb") as file:
        data_start = file.write(struct.pack("<Q", len(header)) + header)
        for name, tensor in tensors:
            promised = unwritten.pop(name)
            assert (tensor.dtype, tensor.shape) == promised, f"{name} is not what the header says"
            file.seek(data_start + entries[name]["data_offsets"][0])
            file.write(as_bytes(tensor).numpy().data)
            del tensor  # before the next is read
    assert not unwritten, f"{path} lacks {list(unwritten)}"
