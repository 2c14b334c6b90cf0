"""From sources to records, and from those to corpora that are built once and then found in the cache."""

import itertools
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nemo_kd.config.data import DataConfig
from nemo_kd.data.corpus.encoding import SEGMENT, Encoder, Segment
from nemo_kd.data.corpus.storage import VERSION, Corpus, CorpusWriter, index_pair, write_corpus
from nemo_kd.data.notices import names_of
from nemo_kd.data.readings import READING
from nemo_kd.data.rows import Document, Record, RowShapes, Tokenized
from nemo_kd.data.rows.columns import teacher_number
from nemo_kd.data.sources.api_batches import is_batch, joined_rows
from nemo_kd.data.sources.decoding import OnBytes, ignore_progress
from nemo_kd.data.sources.finding import HubDataset, IndexedPair, Source
from nemo_kd.data.sources.readers import PlacedRow, TableRow, read_rows
from nemo_kd.errors import Problem, UserError, missing, unused
from nemo_kd.files.cache import HASHES, cached_folder
from nemo_kd.files.hashing import digest, file_hashes
from nemo_kd.files.paths import user_path
from nemo_kd.files.privacy import EVERYONE, allowed_mode

log = logging.getLogger(__name__)

SAVE_SECONDS = 30.0
"""An interrupted job loses at most this much tokenizing."""
_BATCH_PER_CORE = 32 * SEGMENT

Corpora = dict[Source, Corpus]


class SourceReader:
    """The one way through the sources, for training's examples and for `generate`'s prompts."""

    def __init__(
        self,
        config: DataConfig,
        sources: Sequence[Source],
        cache_dir: Path,
        *,
        on_policy: bool = False,
        teachers: Sequence[str] = (),
    ) -> None:
        """With the names of several `teachers`, it reads the column `teacher_id`."""
        self._on_policy, self._teachers = on_policy, teachers
        self.config, self.cache, self._shapes = config, user_path(cache_dir).absolute() / "data", RowShapes(config)
        self.read = self._shapes.records
        self._firsts = {source: record for source in sources if (record := self._first_record(source))}
        self.chats = [chat for record in self._firsts.values() if (chat := record.conversation)]
        """The conversations that sources begin with."""

    def records(self, source: Source, progress: OnBytes) -> list[Iterator[Record]]:
        """Those of each file apart, so that tokenizing can go on without opening the files that it has finished."""
        return [(each for row in rows for each in self.read(*row)) for rows in self._rows(source, progress)]

    def _rows(self, source: Source, progress: OnBytes) -> list[Iterator[PlacedRow]]:
        def of_files(progress: OnBytes) -> list[Iterator[PlacedRow]]:
            return [read_rows(path, progress, self._shapes.is_header) for path in source.paths]

        if isinstance(source, HubDataset):
            return [source.rows(progress)]
        if is_batch(source):
            return [joined_rows(itertools.chain(*of_files(ignore_progress)), itertools.chain(*of_files(progress)))]
        return [] if isinstance(source, IndexedPair) else of_files(progress)

    def _first_record(self, source: Source) -> Record | None:
        if is_batch(source):  # its first result may stand anywhere in its files
            return next(iter(self.search(source, lambda rows: itertools.islice(rows, 1), "first")), None)
        return next(itertools.chain(*self.records(source, ignore_progress)), None)

    def search(
        self, source: Source, choose: Callable[[Iterator[PlacedRow]], Iterable[PlacedRow]], wanted: object
    ) -> list[Record]:
        """The records of a few rows. The files are searched only once for each thing that is `wanted`."""

        def write(folder: Path, progress: OnBytes) -> None:
            rows = choose(itertools.chain(*self._rows(source, progress)))
            found = [[place, values, isinstance(values, TableRow)] for place, values in rows]
            (folder / "rows.json").write_text(json.dumps(found, default=str))

        rows = json.loads((self.cached("found", source, write, [source.name, wanted]) / "rows.json").read_bytes())
        return [each for place, row, is_table in rows for each in self.read(place, TableRow(row) if is_table else row)]

    def corpus(self, source: Source, encoder: Encoder | None) -> Corpus:
        """A source with no prompts alone has one corpus for all runs. Any other has a second for on-policy ones."""
        if isinstance(source, IndexedPair):
            folder = self.cached("rows", source, lambda *arguments: index_pair(source, *arguments))
            return Corpus(folder, source.paths[0])
        corpus = self._tokenized(source, encoder, keep_prompts=False)
        needs_a_second = self._on_policy and corpus.manifest.prompts
        return self._tokenized(source, encoder, keep_prompts=True) if needs_a_second else corpus

    def _tokenized(self, source: Source, encoder: Encoder | None, *, keep_prompts: bool) -> Corpus:
        def write(folder: Path, progress: OnBytes) -> None:
            with write_corpus(folder) as writer:
                if any(vars(position := writer.position).values()):
                    log.info("Tokenizing %s goes on where it was interrupted.", source.name)
                progress(sum(path.stat().st_size for path in source.paths[: position.file]))
                records, first = position.rest_of(self.records(source, progress)), self._firsts.get(source)
                segments = _segments(records, first, encoder, writer, keep_prompts, self._teachers)
                encode_segments(segments, encoder, writer)

        variant = [keep_prompts, *self._teachers] if self._teachers else keep_prompts
        return Corpus(self.cached("rows", source, write, variant, encoder))

    def cached(
        self,
        kind: str,
        source: Source,
        write: Callable[[Path, OnBytes], None],
        variant: object = None,
        encoder: Encoder | None = None,
    ) -> Path:
        """The folder that `write` fills, once for each content of the source, way of reading it, and `variant`."""
        files = self._file_states(source)

        def build(folder: Path) -> None:
            size = sum(size for _, size, _ in files)
            name, seconds = f"Preparing {Path(source.name).name}", 0.5 if sys.stderr.isatty() else 30
            with tqdm(desc=name, total=size, unit="B", unit_scale=True, delay=seconds, mininterval=seconds) as bar:
                write(folder, bar.update)
            if self._file_states(source) != files:
                raise UserError(f"{source.name} changed while it was read. Run again once it is complete.")

        settings = [READING, self._shapes.key, variant, *([encoder.key] if encoder else [])]
        settings += [source.split] if isinstance(source, HubDataset) else []
        key = digest(VERSION, files, [] if isinstance(source, IndexedPair) else settings)
        try:
            mode = allowed_mode(source.paths, self.cache) & (encoder.mode if encoder else EVERYONE)
            return cached_folder(self.cache / f"{kind}-{key}", build, resumable=kind == "rows", mode=mode)
        except OSError as error:
            way_out = "Check the free space and rights, or set cache_dir."
            raise UserError(f"Can't prepare {source.name} in {self.cache}: {error}. {way_out}") from error

    def _file_states(self, source: Source) -> list[tuple[str, int, str]]:
        """Each file's path, size and hash. An entry of the cache depends on the paths, as its messages name them."""
        try:
            hashes = zip(source.paths, file_hashes(source.paths, self.cache.parent / HASHES), strict=True)
        except OSError as error:
            raise UserError(f"Can't read {error.filename or source.name}: {error.strerror}.") from error
        return [(str(path.resolve()), path.stat().st_size, each) for path, each in hashes]

    def unused_columns(self) -> Iterator[Problem]:
        firsts = list(self._firsts.values())
        found = f": {firsts[0].place} reads as {firsts[0].shape}" if firsts else ""
        for key, shape in self._shapes.named.items():
            if shape.name not in {record.shape for record in firsts}:
                text = f"{key}={shape.name} applies to none of the data{found}. Correct the key or remove it."
                yield Problem(key, "unused", text)

    def unused_renames(self, corpora: Iterable[Corpus]) -> Iterator[Problem]:
        used = {name for corpus in corpora for name in names_of("renamed", corpus.manifest.notices)}
        reason = "as no row has a column or a field of that name. Correct it or remove it."
        return (unused(f"data.rename.{name}", reason) for name in sorted(self._shapes.renames.keys() - used))


def unused_chat_keys(config: DataConfig, template: object, *, chat: bool) -> Iterator[Problem]:
    for key in ("chat_template_kwargs", "reasoning", "split_turns"):
        if not chat and getattr(config, key) != getattr(DataConfig(), key):
            yield unused(f"data.{key}", "on data with no conversations. Remove it.")
    for name in config.chat_template_kwargs if chat else ():
        if not re.search(rf"\b{re.escape(name)}\b", str(template or "").replace("\\n", " ")):
            yield unused(f"data.chat_template_kwargs.{name}", "as the chat template doesn't read it. Remove it.")


def encode_segments(segments: Iterable[Segment], encoder: Encoder | None, writer: CorpusWriter) -> None:
    """On every core and in bounded memory: Python reads one batch and writes another while a third is tokenized."""

    def tokenize(batch: list[Segment]) -> Iterable[tuple[Segment, Any]]:
        return zip(batch, encoder.tokenize(batch) if encoder else [each.tokenized for each in batch], strict=True)

    def write_oldest() -> None:
        for segment, (ids, labels) in pending.pop(0).result():
            segment.write(writer, ids, labels)

    # With two calls in flight, the cores stay busy while one of them waits for the interpreter.
    with ThreadPoolExecutor(max_workers=2) as pool:
        pending, saved = [], time.monotonic()
        for batch in _batches(segments):
            pending.append(pool.submit(tokenize, batch))
            if len(pending) > 1:
                write_oldest()
            if time.monotonic() - saved >= SAVE_SECONDS:
                write_oldest()
                writer.save()
                saved = time.monotonic()
        if pending:
            write_oldest()


def _segments(
    records: Iterator[Record],
    first: Record | None,
    encoder: Encoder | None,
    writer: CorpusWriter,
    keep_prompts: bool,
    teachers: Sequence[str],
) -> Iterator[Segment]:
    """Moves the writer's position along. Like the source's `first` record, all must be documents, or none."""
    position = writer.position
    for record in records:
        place, alone, first = record.place, record.is_prompt_alone, first or record
        if isinstance(record.content, Document) != isinstance(first.content, Document):
            raise UserError(
                f"{place} is a row of {record.shape}, but {first.place} is one of {first.shape}. "
                "Keep plain text and examples in separate files, and name each of them in a list."
            )
        teacher = teacher_number(record, teachers) if teachers else None
        record, as_prompt = encoder.as_read(record) if encoder else record, alone and keep_prompts
        segments: Iterable[Segment]
        if isinstance(content := record.content, Tokenized):
            segments = [Segment(place, tokenized=each, alone=as_prompt) for each in content.examples]
        elif encoder is None:
            raise UserError(missing("data.tokenizer", f"Name one: {place} is text, and no model came with one."))
        elif isinstance(content, Document):
            segments = encoder.document_segments(place, content)
        else:
            segments = encoder.conversation_segments(place, content, record.notices, as_prompt=as_prompt)
        if not position.pieces:
            writer.count(record)
            writer.manifest.prompts += alone
        for segment in itertools.islice(segments, position.pieces, None):
            position.pieces += 1
            yield segment._replace(teacher=teacher)
        writer.manifest.empty_rows += not position.pieces


def _batches(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    batch, size = [], 0
    for segment in segments:
        batch.append(segment)
        size += 64 + (len(segment.tokenized[0]) if segment.tokenized else len(segment.text))
        if size >= _BATCH_PER_CORE * min(cores, 64):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
