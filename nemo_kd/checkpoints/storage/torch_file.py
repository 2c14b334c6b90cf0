"""Files of `torch.save`, read and written a tensor at a time. `docs/architecture.md` says why not by `torch.load`."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch

from nemo_kd.architecture.tensors import Shape
from nemo_kd.checkpoints.storage.pickles import DataUnpickler, refuse_unknown, unknown_in
from nemo_kd.checkpoints.storage.stored import Span, as_bytes, damaged
from nemo_kd.errors import UserError

# Parts of a checkpoint where an unknown class is no surprise. We read plain values from them, or nothing.
_SIDE_PARTS = (
    *("args", "hyper_parameters", "callbacks", "rerun_state_machine", "rng_state"),
    *("optimizer", "optimizer_states", "opt_param_scheduler", "lr_scheduler", "lr_schedulers"),
)
_OLD_MAGIC = 0x1950A86A20F9469CFC6C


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
    unpickler = DataUnpickler(stream, {})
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
    unpickler = DataUnpickler(io.BytesIO(archive.read(pickles[0])), storages)
    return unpickler.load(), unpickler.unknown


def _read_old_format(stream: IO[bytes], span: Span) -> tuple[Any, list[str]]:
    """Before torch 1.6: three small pickles, the object, its storages' keys, then each storage after its length."""
    stream.seek(0)
    passes = [DataUnpickler(stream, {}) for _ in range(5)]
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
    return DataUnpickler(stream, storages).load(), [name for unpickler in passes for name in unpickler.unknown]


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
