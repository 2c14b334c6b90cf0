"""Megatron's `.bin`/`.idx` pairs. The tokens stay where they are; the cache holds only where documents start."""

import itertools
import struct
from pathlib import Path

import numpy as np
import xxhash

from nemo_kd.data.corpus import Manifest, MappedArray, key_of_ids
from nemo_kd.data.decoding import OnBytes
from nemo_kd.data.sources import IndexedPair
from nemo_kd.errors import UserError

_BLOCK = 1 << 22


def index_pair(pair: IndexedPair, folder: Path, progress: OnBytes) -> None:
    """Check every id of the pair, and hash each document."""
    offsets, dtype = _document_offsets(pair)
    tokens_file = pair.paths[0]
    manifest = Manifest(dtype=dtype.name, shapes={"Megatron documents": len(offsets) - 1})
    offsets = np.unique(offsets)
    manifest.empty_rows = manifest.shapes["Megatron documents"] - (len(offsets) - 1)
    content = xxhash.xxh3_128(offsets.tobytes())
    with tokens_file.open("rb") as file:
        for start in range(0, int(offsets[-1]), _BLOCK):
            ids = np.fromfile(file, dtype, _BLOCK)
            content.update(ids.data)
            progress(ids.nbytes)
            lowest, highest = int(ids.argmin()), int(ids.argmax())
            low, high = (f"{tokens_file}, token {start + at:,}" for at in (lowest, highest))
            if ids[lowest] < 0:
                raise UserError(f"{low}: the id {ids[lowest]} is negative. Write the pair again with a wider dtype.")
            if ids[highest] > manifest.highest_id:
                manifest.highest_id, manifest.highest_id_place = int(ids[highest]), high
    manifest.fingerprint = content.hexdigest()
    offsets.tofile(folder / "offsets")
    tokens = MappedArray(tokens_file, dtype.name).values
    keys = (key_of_ids(tokens[start:end]) for start, end in itertools.pairwise(offsets))
    np.fromiter(keys, np.uint64, len(offsets) - 1).tofile(folder / "keys")
    manifest.save(folder)


def _document_offsets(pair: IndexedPair) -> tuple[np.ndarray, np.dtype]:
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    tokens_file, index_file = pair.paths
    try:
        # Megatron's destructor fails on a dataset that it couldn't open, so the likely faults are found first.
        _check_index_header(index_file)
        dataset = IndexedDataset(str(pair.prefix), mmap=False)
    except (AssertionError, ValueError, IndexError, struct.error) as error:
        raise UserError(
            f"{index_file} is cut off, or is not an index that Megatron-Core reads. Copy or write it again."
        ) from error
    dtype = np.dtype(dataset.index.dtype)
    starts = np.concatenate([[0], np.cumsum(dataset.sequence_lengths, dtype=np.int64)])
    if dtype.kind not in "iu" or not np.array_equal(starts[:-1] * dtype.itemsize, dataset.index.sequence_pointers):
        raise UserError(f"{index_file} doesn't describe consecutive token ids. Write it with IndexedDatasetBuilder.")
    expected, found = int(starts[-1]) * dtype.itemsize, tokens_file.stat().st_size
    if expected != found:
        raise UserError(f"{tokens_file} has {found:,} bytes, but its index describes {expected:,}. Copy both again.")
    return starts[dataset.document_indices], dtype


def _check_index_header(path: Path) -> None:
    header = struct.Struct("<9sQBQQ")
    with path.open("rb") as file:
        magic, _, _, sequences, documents = header.unpack(file.read(header.size))
    if magic != b"MMIDIDX\0\0" or path.stat().st_size < header.size + 12 * sequences + 8 * documents:
        raise ValueError(path)
