"""From a source to its corpus, which is built once and then found in the cache."""

import itertools
import logging
import struct
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from tqdm import tqdm

from nemo_kd.data.corpus.encoding import Encoder, RecordReader, encode_records
from nemo_kd.data.corpus.storage import VERSION, Corpus, Manifest, MappedArray, Position, key_of_ids, write_corpus
from nemo_kd.data.rows import Record, RowShapes
from nemo_kd.data.sources.api_batches import is_batch, joined_rows
from nemo_kd.data.sources.arrow import arrow_rows
from nemo_kd.data.sources.decoding import OnBytes
from nemo_kd.data.sources.finding import HubDataset, IndexedPair, Source
from nemo_kd.data.sources.readers import Row, read_rows
from nemo_kd.errors import UserError
from nemo_kd.files.cache import HASHES, cached_folder
from nemo_kd.files.hashing import digest, file_hashes
from nemo_kd.files.privacy import EVERYONE, allowed_mode

log = logging.getLogger(__name__)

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


READING = 6
"""Part of the cache's key: raise it when the same rows would give other tokens or other notices."""


def read_records(source: Source, shapes: RowShapes) -> Iterator[Record]:
    return (record for read in _readers(source, shapes, lambda _: None) for record in read())


def _readers(source: Source, shapes: RowShapes, progress: OnBytes) -> list[RecordReader]:
    """One for each file, so that tokenizing can go on without opening those that it has finished."""

    def read_dataset(source: HubDataset) -> Iterator[Record]:
        size, dataset = sum(path.stat().st_size for path in source.paths), source.dataset
        for place, row in arrow_rows(source.name, dataset.with_format("arrow").iter(256)):
            progress(size // len(dataset))
            yield from shapes.records(place, row)

    def read_file(path: Path) -> Iterator[Record]:
        return (record for row in read_rows(path, progress, shapes.is_header) for record in shapes.records(*row))

    def all_rows(is_last: bool) -> Iterator[Row]:
        told = progress if is_last else lambda _: None
        return (row for path in source.paths for row in read_rows(path, told, shapes.is_header))

    if isinstance(source, HubDataset):
        return [partial(read_dataset, source)]
    if is_batch(source):
        return [lambda: (record for row in joined_rows(all_rows) for record in shapes.records(*row))]
    return [] if isinstance(source, IndexedPair) else [partial(read_file, path) for path in source.paths]


def load_corpus(source: Source, shapes: RowShapes, encoder: Encoder | None, cache: Path, keep_prompts: bool) -> Corpus:
    """A source with no prompts alone has one corpus for every kind of run. Any other has a second that keeps them."""
    corpus = _load(source, shapes, encoder, cache, keep_prompts=False)
    return _load(source, shapes, encoder, cache, keep_prompts) if keep_prompts and corpus.manifest.prompts else corpus


def _load(source: Source, shapes: RowShapes, encoder: Encoder | None, cache: Path, keep_prompts: bool) -> Corpus:
    files = file_states(source, cache)

    def build(folder: Path) -> None:
        size = sum(size for _, size, _ in files)
        name, seconds = f"Preparing {Path(source.name).name}", 0.5 if sys.stderr.isatty() else 30
        with tqdm(desc=name, total=size, unit="B", unit_scale=True, delay=seconds, mininterval=seconds) as bar:
            if isinstance(source, IndexedPair):
                index_pair(source, folder, bar.update)
            else:
                with write_corpus(folder) as writer:
                    if writer.position != Position():
                        log.info("Tokenizing %s goes on where it was interrupted.", source.name)
                    bar.update(sum(size for _, size, _ in files[: writer.position.file]))
                    encode_records(_readers(source, shapes, bar.update), encoder, writer, keep_prompts)
        if file_states(source, cache) != files:
            raise UserError(f"{source.name} changed while it was read. Run again once it is complete.")

    settings: list[object] = []
    if not isinstance(source, IndexedPair):
        settings += [READING, shapes.key, keep_prompts]
        if encoder:
            settings.append(encoder.key)
    if isinstance(source, HubDataset):
        settings.append(source.split)
    try:
        mode = allowed_mode(source.paths, cache) & (encoder.mode if encoder else EVERYONE)
        folder = cached_folder(cache / f"rows-{digest(VERSION, files, settings)}", build, resumable=True, mode=mode)
    except OSError as error:
        raise UserError(
            f"Can't prepare {source.name} in {cache}: {error}. Check the free space and rights, or set cache_dir."
        ) from error
    return Corpus(folder, source.paths[0] if isinstance(source, IndexedPair) else None)


def file_states(source: Source, cache: Path) -> list[tuple[str, int, str]]:
    """Each file's path, size and hash. An entry of the cache depends on the paths too, as its messages name them."""
    try:
        hashes = file_hashes(source.paths, cache.parent / HASHES)
    except OSError as error:
        raise UserError(f"Can't read {error.filename or source.name}: {error.strerror}.") from error
    return [(str(path.resolve()), path.stat().st_size, each) for path, each in zip(source.paths, hashes, strict=True)]
