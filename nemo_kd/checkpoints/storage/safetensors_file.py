"""Safetensors files. The library needs a whole file's tensors in memory to write it; this takes one at a time."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from nemo_kd.architecture.tensors import Shape
from nemo_kd.checkpoints.storage.stored import Span, Stored, as_bytes, damaged
from nemo_kd.errors import UserError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def read_safetensors(span: Span) -> dict[str, Stored]:
    start = span.part(0, 8).read()
    if start == b"version ":
        raise UserError(f"{span} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    (length,) = struct.unpack("<Q", start)
    text = span.part(8, length).read()
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            tensors[name] = Stored.at(
                span.part(8 + length + begin, end - begin), _DTYPES[entry["dtype"]], entry["shape"]
            )
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(span, f"its header is unreadable: {error}") from error
    return tensors


def write_safetensors(
    path: Path, entries: Mapping[str, tuple[Shape, torch.dtype]], tensors: Iterable[torch.Tensor]
) -> None:
    """`tensors` come in the order of `entries`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, dtype) in entries.items():
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            file.write(as_bytes(tensor).numpy().data)
            del tensor  # before the next is read
        assert file.tell() == 8 + len(text) + end
