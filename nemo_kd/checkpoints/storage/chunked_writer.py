"""Writing a `torch_dist` checkpoint."""

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nemo_kd.architecture.tensors import Shape
from nemo_kd.checkpoints.storage.stored import as_bytes
from nemo_kd.checkpoints.storage.text import write_json

FILE_BYTES = 2**31
_SMALLEST_CHUNK_BYTES = 2**15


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
