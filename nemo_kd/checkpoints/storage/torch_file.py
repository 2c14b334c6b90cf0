"""Files of `torch.save`, a tensor at a time. No class or function that a pickle names is imported or called.

`torch.load(weights_only=True, mmap=True)` doesn't serve. It can't read a distributed checkpoint's `.metadata`, map a
part of a file (a chunk, or a member of a `.nemo`), or stand in for a subclass of `dict`. It ignores the CRC, so a
flipped bit loads, and its mapped pages stay resident. The price is that this module relies on the layout of torch's
files, on `_rebuild_tensor_v2`, and on the private maps of storage types in `torch.storage`.
"""

import io
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, ClassVar

import torch

from nemo_kd.architecture.tensors import Shape
from nemo_kd.checkpoints.storage.stored import Span, Stored, as_bytes, damaged
from nemo_kd.errors import UserError

_VALUES: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch.storage.UntypedStorage": torch.uint8,
    **{f"torch.{name}": dtype for name, dtype in torch.storage._storage_type_to_dtype_map().items()},
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}
# Harmless even to an ordinary unpickler, which is what Megatron and torch use on a checkpoint that passes.
_ALLOWED = re.compile(
    r"argparse\.Namespace|(builtins|__builtin__)\.(set|frozenset|slice|complex)"
    r"|numpy\.(ndarray|_?core\.multiarray\._reconstruct)"
    r"|pathlib\.(Pure)?(Posix)?Path|torch\.device|torch\.serialization\._get_layout"
    r"|torch\.distributed\.checkpoint\.metadata\.(Metadata|MetadataIndex|StorageMeta|TensorProperties"
    r"|(Bytes|Chunk|Tensor)StorageMetadata|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.planner\.(SavePlan|TensorWriteData|BytesIOWriteData|WriteItem|WriteItemType)"
    r"|torch\.distributed\.checkpoint\.filesystem\.(_StorageInfo|_StoragePrefix)"
    r"|megatron\.core\.dist_checkpointing\.strategies\.torch\.(MCoreMetadata|MCoreSavePlan)"
    r"|megatron\.core\.(enums\.ModelType|transformer\.enums\.AttnBackend)"
)
# Parts of a checkpoint where an unknown class is no surprise. We read plain values from them, or nothing.
_SIDE_PARTS = (
    *("args", "hyper_parameters", "callbacks", "rerun_state_machine", "rng_state"),
    *("optimizer", "optimizer_states", "opt_param_scheduler", "lr_scheduler", "lr_schedulers"),
)
_OLD_MAGIC = 0x1950A86A20F9469CFC6C


class Placeholder:
    """Stands where a pickle would have built an object, and keeps the data that it was given."""

    name: ClassVar[str]
    allowed: ClassVar[bool]
    state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __call__(self, *args: object, **kwargs: object) -> "Placeholder":
        return self

    def _ignore(self, *args: object) -> None:
        pass

    __setitem__ = append = extend = add = _ignore  # for subclasses of dict, list and set


class _NumpyType(Placeholder):
    def __init__(self, code: object, *args: object) -> None:
        self.code = code


class _DataUnpickler(pickle.Unpickler):
    """`storages` maps each key of a `torch.save` file to its bytes. `unknown` gathers what is off the allow-list."""

    def __init__(self, stream: IO[bytes], storages: Mapping[str, Span]) -> None:
        super().__init__(stream, encoding="utf-8")
        self.storages = storages
        self.storage_types: dict[str, torch.dtype] = {}
        self.unknown: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in _VALUES:
            return _VALUES[path]
        if path in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            return lambda *args: self._tensor(*args)  # a new object each time: a pickle can set its attributes
        if path == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if path == "_codecs.encode":  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin1")
        if path == "numpy.dtype":
            return type("Placeholder", (_NumpyType,), {"name": path, "allowed": True})
        if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", path):  # some of Megatron's offsets are numpy's integers
            return lambda kind, raw: int.from_bytes(raw, "little", signed=True) if kind.code == "i8" else kind
        allowed = _ALLOWED.fullmatch(path) is not None
        if not allowed:
            self.unknown.append(path)
        return type("Placeholder", (Placeholder,), {"name": path, "allowed": allowed})

    def persistent_load(self, reference: Any) -> tuple[torch.dtype, str]:
        kind, dtype, key = reference[:3]
        if kind != "storage" or not isinstance(dtype, torch.dtype):
            raise pickle.UnpicklingError(f"unknown storage {reference!r:.80}")
        self.storage_types[key] = dtype
        return dtype, key

    def _tensor(self, storage: Any, offset: int, shape: Any, stride: Any, *rest: object) -> Stored | None:
        dtype, key = storage
        dtype = next((value for value in rest if isinstance(value, torch.dtype)), dtype)
        if not self.storages:  # a first pass, to learn where the storages are
            return None
        span, skipped = self.storages[key], offset * dtype.itemsize
        return Stored.at(span.part(skipped, span.size - skipped), dtype, shape, stride)


def unknown_in(value: object, seen: set[int] | None = None) -> Iterator[str]:
    """The names off the allow-list that unpickled data refers to."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Placeholder) or (isinstance(value, type) and issubclass(value, Placeholder)):
        if not value.allowed:
            yield value.name
        yield from unknown_in(value.state, seen)
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from unknown_in(item, seen)


def refuse_unknown(file: object, names: list[str]) -> None:
    if names:
        raise UserError(
            f"{file} refers to {', '.join(list(dict.fromkeys(names))[:5])}, which is not on the allow-list: loading it "
            "could run code. If you trust the file, save it again with only tensors and plain values."
        )


def read_torch_file(span: Span, *, strict: bool = False, side_parts: Sequence[str] = _SIDE_PARTS) -> Any:
    """The saved object, with a `Stored` for each tensor. `strict` applies the allow-list to `side_parts` too."""
    try:
        with span.open() as stream:
            is_zip = stream.read(4) == b"PK\x03\x04"
            content, unknown = (_read_zip if is_zip else _read_old_format)(stream, span)
    except UserError:
        raise
    except Exception as error:  # a broken pickle can raise anything
        raise damaged(span, error) from error
    if not strict and isinstance(content, dict):
        used = {key: value for key, value in content.items() if key not in side_parts}
        unknown = [name for name in unknown_in(used) if name != "_io.BytesIO"]  # Transformer Engine's `_extra_state`
    refuse_unknown(span, unknown)
    return content


def read_pickle(stream: IO[bytes], where: object) -> Any:
    unpickler = _DataUnpickler(stream, {})
    try:
        content = unpickler.load()
    except Exception as error:
        raise damaged(where, error) from error
    refuse_unknown(where, unpickler.unknown)
    return content


def _read_zip(stream: IO[bytes], span: Span) -> tuple[Any, list[str]]:
    archive = zipfile.ZipFile(stream)
    pickles = [entry for entry in archive.infolist() if entry.filename.lower().endswith(".pkl")]
    if len(pickles) != 1:
        raise ValueError(f"it holds {len(pickles)} pickles, not one")
    storages = {}
    for entry in archive.infolist():
        folder, _, key = entry.filename.rpartition("/")
        if folder.endswith("/data"):
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its tensors are compressed, which torch.save never does")
            stream.seek(entry.header_offset + 26)  # the lengths of the name and the padding that precede the data
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
            storages[key] = replace(span.part(start, entry.file_size), crc=entry.CRC)  # 0 if torch was told to skip it
    unpickler = _DataUnpickler(io.BytesIO(archive.read(pickles[0])), storages)
    return unpickler.load(), unpickler.unknown


def _read_old_format(stream: IO[bytes], span: Span) -> tuple[Any, list[str]]:
    """Before torch 1.6: three small pickles, the object, its storages' keys, then each storage after its length."""
    stream.seek(0)
    passes = [_DataUnpickler(stream, {}) for _ in range(5)]
    if passes[0].load() != _OLD_MAGIC:
        refuse_unknown(span, passes[0].unknown)
        raise ValueError("it was not written by torch.save")
    for header in passes[1:3]:
        header.load()
    start = stream.tell()
    passes[3].load()
    storages = {}
    for key in passes[4].load():
        size = struct.unpack("<q", stream.read(8))[0] * passes[3].storage_types[key].itemsize
        storages[key] = span.part(stream.tell(), size)
        stream.seek(size, io.SEEK_CUR)
    stream.seek(start)
    return _DataUnpickler(stream, storages).load(), [name for unpickler in passes for name in unpickler.unknown]


@dataclass(frozen=True, eq=False)
class _Storage:
    key: str
    dtype: torch.dtype
    count: int


@dataclass(frozen=True, eq=False)
class WrittenTensor:
    """Pickles as the tensor whose bytes are already in the file."""

    storage: _Storage
    shape: Shape

    def __reduce__(self) -> tuple[Any, ...]:
        stride = torch.empty(self.shape, device="meta").stride()
        return torch._utils._rebuild_tensor_v2, (self.storage, 0, self.shape, stride, False, OrderedDict())


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if not isinstance(value, _Storage):
            return None
        kind = getattr(torch, torch.storage._dtype_to_storage_type_map()[value.dtype])
        return "storage", kind, value.key, "cpu", value.count


class TorchFileWriter:
    """Writes what `torch.save` would, a tensor at a time, so that all ranks' files fill in one pass."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._archive = zipfile.ZipFile(path, "w")
        self._count = 0

    def __enter__(self) -> "TorchFileWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def add(self, parts: Sequence[torch.Tensor]) -> WrittenTensor:
        """Write the tensor that `torch.cat(parts)` would be."""
        storage = _Storage(str(self._count), parts[0].dtype, sum(part.numel() for part in parts))
        self._count += 1
        self._write(f"data/{storage.key}", (as_bytes(part).numpy().data for part in parts))
        return WrittenTensor(storage, (sum(map(len, parts)), *parts[0].shape[1:]))

    def finish(self, content: object) -> None:
        """`content` holds what `add` returned in place of each tensor."""
        data = io.BytesIO()
        _Pickler(data, protocol=2).dump(content)
        for name, record in (("data.pkl", data.getvalue()), ("byteorder", b"little"), ("version", b"3\n")):
            self._write(name, [record])

    def _write(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        entry = zipfile.ZipInfo(f"archive/{name}")
        # torch aligns records to 64 bytes, for mmap. Before the data: a header, the name, padding, the zip64 field.
        padding = -(self._archive.start_dir + 30 + len(entry.filename) + 4 + 20) % 64
        entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
        with self._archive.open(entry, "w", force_zip64=True) as record:
            record.writelines(blocks)
