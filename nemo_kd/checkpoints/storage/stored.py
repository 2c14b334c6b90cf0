"""A checkpoint's files: stretches of them, the JSON in them, and tensors whose bytes have not been read."""

import io
import json
import math
import zlib
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_kd.architecture.settings import Settings
from nemo_kd.architecture.tensors import Shape
from nemo_kd.errors import UserError
from nemo_kd.files.text import as_text, check_depth, too_deep

_LARGEST_JSON = 2**25
_HUGE_PAGES_FROM = 2**22  # bytes, as in NumPy
_ALIGNMENT = 64  # as in torch: a matrix product's rounding can depend on it


class DamagedError(UserError):
    """A file of a checkpoint is missing, or doesn't hold what was written."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault}. Copy or download it again.")
        self.fault = fault


def damaged(file: object, detail: object) -> DamagedError:
    return DamagedError(f"{file} is cut off or damaged ({detail})")


@dataclass(frozen=True)
class Span:
    """A file, or a stretch of one: a member of an archive, an entry in a shard."""

    path: Path
    start: int
    size: int
    label: str
    crc: int | None = None  # of these bytes, where the file has one

    def __str__(self) -> str:
        return self.label

    @classmethod
    def of(cls, path: Path) -> "Span":
        try:
            return cls(path, 0, path.stat().st_size, str(path))
        except OSError as error:
            raise UserError(f"Can't read {path}: {error.strerror}. Copy or download the checkpoint again.") from error

    def part(self, offset: int, size: int) -> "Span":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise damaged(self, f"it has {self.size:,} bytes and needs {offset + size:,}")
        return self if size == self.size else Span(self.path, self.start + offset, size, self.label)

    def open(self) -> io.BufferedReader:
        try:
            return io.BufferedReader(_Window(self.path.open("rb", buffering=0), self.start, self.size))
        except OSError as error:
            raise UserError(f"Can't read {self}: {error.strerror}.") from error

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()


class _Window(io.RawIOBase):
    def __init__(self, file: io.FileIO, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)]) or 0
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class CheckpointFiles(dict[str, Span]):
    """The files of a checkpoint by relative name, whether they lie in a folder or in an archive."""

    def __init__(self, where: object, spans: Mapping[str, Span]) -> None:
        super().__init__(spans)
        self.where = where

    def __missing__(self, name: str) -> Span:
        raise DamagedError(f"{self.where}/{name} is missing")

    @classmethod
    def of(cls, folder: Path) -> "CheckpointFiles":
        found = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return cls(folder, {path.relative_to(folder).as_posix(): Span.of(path) for path in found})

    def under(self, folder: str) -> "CheckpointFiles":
        inside = {name[len(folder) + 1 :]: span for name, span in self.items() if name.startswith(f"{folder}/")}
        return CheckpointFiles(f"{self.where}/{folder}", inside)


@dataclass(frozen=True, eq=False)
class Stored:
    shape: Shape
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]  # a `partial` of a module's function, so that a Model can be pickled
    spans: tuple[Span, ...] = ()  # where its bytes lie
    row_major: bool = False  # whether they are one span, which holds its values in order

    @classmethod
    def made_of(cls, parts: Sequence["Stored"], shape: Shape, load: Callable[[], torch.Tensor]) -> "Stored":
        return cls(shape, parts[0].dtype, load, tuple(span for part in parts for span in part.spans))

    @classmethod
    def concatenated(cls, parts: Sequence["Stored"]) -> "Stored":
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return cls.made_of(parts, shape, partial(_concatenate, parts))

    @classmethod
    def at(cls, span: Span, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int] | None = None) -> "Stored":
        """The tensor that begins where `span` does."""
        count = math.prod(shape)
        if stride is not None and count:
            count = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        span = span.part(0, count * dtype.itemsize)
        steps = enumerate(stride or ())
        row_major = all(shape[axis] == 1 or step == math.prod(shape[axis + 1 :]) for axis, step in steps)
        return cls(tuple(shape), dtype, partial(_read, span, dtype, shape, stride), (span,), row_major)

    def block(self, index: int, shape: Shape) -> "Stored":
        """One of the consecutive blocks of this shape that it consists of. Only that block's bytes are read."""
        assert self.row_major
        size = math.prod(shape) * self.dtype.itemsize
        return Stored.at(self.spans[0].part(index * size, size), self.dtype, shape)


def _concatenate(parts: Sequence[Stored]) -> torch.Tensor:
    return torch.cat([part.load() for part in parts])


def _read(span: Span, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int] | None) -> torch.Tensor:
    data = allocate((span.size,), torch.uint8)
    with span.open() as stream:
        if stream.readinto(data.numpy().data) != span.size:
            raise damaged(span, "it ended early")
    if span.crc and zlib.crc32(data.numpy().data) != span.crc:
        raise damaged(span, "a tensor fails its checksum")
    values = data.view(dtype)
    return values.view(tuple(shape)) if stride is None else values.as_strided(shape, stride).contiguous()


def allocate(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty` on the CPU. NumPy asks for huge pages, which spares a page fault for every 4 KiB that is filled."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGES_FROM:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size]).view(dtype).view(shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        tensor = allocate(tensor.shape, tensor.dtype).copy_(tensor)
    return tensor.view(-1).view(torch.uint8)


class LazyTensors(UserDict):
    """Holds a function for each name, and calls it at each look-up."""

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.data[name]()


def read_json(file: Path | Span) -> Settings:
    span = Span.of(file) if isinstance(file, Path) else file
    if span.size > _LARGEST_JSON:
        raise UserError(f"{span} is over {_LARGEST_JSON >> 20} MB, too large for a model's settings. Check the file.")
    try:
        with as_text(span.open(), "replace") as text:
            values = json.load(text)
    except ValueError as error:
        raise UserError(f"{span} is not valid JSON: {error}. Correct it, or copy it again.") from error
    except RecursionError as error:
        raise too_deep(span) from error
    check_depth(values, span)
    return Settings(values, span)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
