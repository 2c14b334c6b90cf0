"""Megatron's distributed checkpoints, `torch_dist` and the older `zarr`: global tensors stored in chunks.

`.metadata` is read and written by the layout of torch's own classes, the private `_StorageInfo` among them.
"""

import io
import itertools
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nemo_kd.architecture.tensors import Shape
from nemo_kd.checkpoints.storage.stored import (
    CheckpointFiles,
    Span,
    Stored,
    allocate,
    as_bytes,
    damaged,
    read_json,
    write_json,
)
from nemo_kd.checkpoints.storage.torch_file import read_pickle, read_torch_file
from nemo_kd.errors import UserError

_ZARR_DTYPES = {"<f4": torch.float32, "<f2": torch.float16, "<f8": torch.float64, "bfloat16": torch.bfloat16}
FILE_BYTES = 2**31
_SMALLEST_CHUNK_BYTES = 2**15


@dataclass(frozen=True)
class StoredChunk:
    offsets: Shape
    shape: Shape
    span: Span
    raw: bool = False  # bare values, not a `torch.save` file


@dataclass(frozen=True)
class Chunked:
    shape: Shape
    dtype: torch.dtype
    chunks: Sequence[StoredChunk]

    def is_whole(self) -> bool:
        return sum(math.prod(chunk.shape) for chunk in self.chunks) == math.prod(self.shape)

    def unstack(self, axes: int) -> dict[Shape, Stored]:
        """The tensor at each index of the leading axes, on which Megatron stacks layers and experts."""
        groups: dict[Shape, list[StoredChunk]] = {}
        for chunk in self.chunks:
            ranges = (range(chunk.offsets[axis], chunk.offsets[axis] + chunk.shape[axis]) for axis in range(axes))
            for index in itertools.product(*ranges):
                groups.setdefault(index, []).append(chunk)
        return {index: self._stored(index, chunks) for index, chunks in groups.items()}

    def _stored(self, index: Shape, chunks: list[StoredChunk]) -> Stored:
        shape, spans = self.shape[len(index) :], tuple(chunk.span for chunk in chunks)
        return Stored(shape, self.dtype, partial(_gather, index, shape, self.dtype, chunks), spans)


def _read_chunk(chunk: StoredChunk, dtype: torch.dtype) -> torch.Tensor:
    stored = Stored.at(chunk.span, dtype, chunk.shape) if chunk.raw else read_torch_file(chunk.span, strict=True)
    if not isinstance(stored, Stored) or math.prod(stored.shape) != math.prod(chunk.shape):
        raise damaged(chunk.span, "a chunk is not what its index says")
    return stored.load().view(chunk.shape)


def _gather(index: Shape, shape: Shape, dtype: torch.dtype, chunks: list[StoredChunk]) -> torch.Tensor:
    def read(chunk: StoredChunk) -> torch.Tensor:
        within = tuple(position - offset for position, offset in zip(index, chunk.offsets, strict=False))
        return _read_chunk(chunk, dtype)[within]

    if len(chunks) == 1:
        return read(chunks[0])
    whole = allocate(shape, dtype)
    for chunk in chunks:
        region = [slice(offset, offset + size) for offset, size in zip(chunk.offsets, chunk.shape, strict=True)]
        whole[tuple(region[len(index) :])] = read(chunk)
    return whole


def read_chunked(files: CheckpointFiles) -> tuple[dict[str, Chunked], dict[str, Span]]:
    """The tensors, and the pickled objects, by key."""
    if "metadata.json" in files and read_json(files["metadata.json"]).get("sharded_backend") == "zarr":
        return _read_zarr(files), {}
    with files[".metadata"].open() as stream:
        metadata = read_pickle(stream, files[".metadata"])
    try:
        return _read_torch_dist(metadata.state, files)
    except (AttributeError, KeyError, TypeError, IndexError) as error:
        raise damaged(files[".metadata"], repr(error)) from error


def _read_torch_dist(metadata: dict[str, Any], files: CheckpointFiles) -> tuple[dict[str, Chunked], dict[str, Span]]:
    spans = {}
    for index, info in metadata["storage_data"].items():
        span = files[info.state["relative_path"]].part(info.state["offset"], info.state["length"])
        spans[index.state["fqn"], index.state.get("offset")] = span
    tensors, objects = {}, {}
    for key, entry in metadata["state_dict_metadata"].items():
        if entry.name.endswith("BytesStorageMetadata"):
            objects[key] = spans[key, None]
            continue
        places = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry.state["chunks"]]
        properties = entry.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        chunks = [StoredChunk(offsets, sizes, spans[key, offsets]) for offsets, sizes in places]
        tensors[key] = Chunked(entry.state["size"], dtype, chunks)
    return tensors, objects


def _read_zarr(files: CheckpointFiles) -> dict[str, Chunked]:
    tensors = {}
    for key in [name.removesuffix("/.zarray") for name in files if name.endswith("/.zarray")]:
        array = read_json(files[f"{key}/.zarray"])
        array.require("shape", "chunks")
        array.allow_only({"compressor": None, "filters": None, "order": "C"})
        shape, step, dtype = tuple(array.get("shape")), tuple(array.get("chunks")), array.choice("dtype", _ZARR_DTYPES)
        chunks = []
        for cell in itertools.product(*(range(total // size) for total, size in zip(shape, step, strict=True))):
            span = files[f"{key}/{'.'.join(map(str, cell)) or 0}"].part(0, math.prod(step) * dtype.itemsize)
            chunks.append(
                StoredChunk(tuple(at * size for at, size in zip(cell, step, strict=True)), step, span, raw=True)
            )
        tensors[key] = Chunked(shape, dtype, chunks)
    return tensors


def check_pickles(weights_folder: Path, *, with_modelopt_state: bool = False) -> None:
    """Refuse a distributed checkpoint unless every pickle that Megatron's loader would run passes the allow-list."""
    files = CheckpointFiles.of(Path(weights_folder))
    if read_json(files["metadata.json"]).get("sharded_backend") != "torch_dist":
        raise UserError(f"{weights_folder} is not a torch_dist checkpoint. Run `nemo-kd convert --to nemo` on it.")
    read_torch_file(files["common.pt"], strict=True)
    if with_modelopt_state and (state := Path(weights_folder, "modelopt_state", "common.pt")).exists():
        read_torch_file(Span.of(state), strict=True)  # NeMo unpickles it when it resumes
    tensors, objects = read_chunked(files)
    for chunk in (chunk for tensor in tensors.values() for chunk in tensor.chunks):
        read_torch_file(chunk.span, strict=True)
    for key, span in objects.items():
        content = read_torch_file(span, strict=True)
        for state in content if "_extra_state" in key and isinstance(content, list) else []:
            # Transformer Engine and ModelOpt keep a pickle of their own in a tensor of bytes.
            if isinstance(state, Stored) and state.dtype == torch.uint8 and 0 not in state.shape:
                read_pickle(io.BytesIO(state.load().numpy().tobytes()), f"{span} ({key})")


def check_tensors(weights_folder: Path) -> None:
    """Read every chunk, and refuse the checkpoint if one fails its CRC. Megatron's loader doesn't look at those."""
    tensors, _ = read_chunked(CheckpointFiles.of(weights_folder))
    for tensor in tensors.values():
        for chunk in tensor.chunks:
            _read_chunk(chunk, tensor.dtype)


@dataclass(frozen=True)
class PlacedTensor:
    """A tensor, and its place in the global tensor that is stored under each of `keys`."""

    keys: Sequence[str]
    index: Shape
    stack: Shape
    tensor: torch.Tensor
    axis: int | None = None  # along which ranks split it
    shares: int = 1

    def chunks(self) -> Iterator[tuple[torch.Size, torch.Tensor]]:
        """Each with its offsets. A rank reads whole chunks, so they are cut where the ranks' shares end."""
        axis, shares = self.axis or 0, math.gcd(self.shares, self.tensor.size(self.axis or 0))
        if self.axis is None or self.tensor.nbytes < shares * _SMALLEST_CHUNK_BYTES:
            shares = 1
        for number, part in enumerate(self.tensor.chunk(shares, axis)):
            offsets = [number * part.size(axis) * (dim == axis) for dim in range(part.ndim)]
            # torch.save stores all that lies under a view. Through NumPy, it gets a storage of its own with no copy.
            alone = torch.from_numpy(as_bytes(part).numpy()).view(part.dtype)
            yield torch.Size([*self.index, *offsets]), alone.view(*[1] * len(self.index), *part.shape)


def write_torch_dist(
    folder: Path, pieces: Iterable[PlacedTensor], empty_objects: Iterable[str], common: object
) -> None:
    """Without a process group and with one tensor in memory, which torch can't."""
    from torch.distributed.checkpoint import filesystem
    from torch.distributed.checkpoint import metadata as md

    files = [folder / "__0_0.distcp"]

    def append(content: object) -> Any:
        if files[-1].exists() and files[-1].stat().st_size >= FILE_BYTES:
            files.append(folder / f"__{len(files)}_0.distcp")
        with files[-1].open("ab") as file:
            start = file.tell()
            torch.save(content, file)
            return filesystem._StorageInfo(files[-1].name, start, file.tell() - start)

    entries: dict[str, Any] = {}
    places = {}
    folder.mkdir(parents=True)
    for piece in pieces:
        size = torch.Size([*piece.stack, *piece.tensor.shape])
        for offsets, chunk in piece.chunks():
            place = append(chunk)
            for key in piece.keys:
                entry = entries.setdefault(key, md.TensorStorageMetadata(md.TensorProperties(chunk.dtype), size, []))
                entry.chunks.append(md.ChunkStorageMetadata(offsets, chunk.shape))
                places[md.MetadataIndex(key, offsets)] = place
        del piece, chunk  # before the next is read
    nothing = append([None])
    for key in empty_objects:
        entries[key], places[md.MetadataIndex(key)] = md.BytesStorageMetadata(), nothing
    (folder / ".metadata").write_bytes(pickle.dumps(md.Metadata(entries, storage_data=places)))
    torch.save(common, folder / "common.pt")
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    write_json(folder / "metadata.json", backends | {f"{name}_version": 1 for name in backends})
