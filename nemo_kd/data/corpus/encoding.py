"""Tokenizing records into a corpus, on every core and in bounded memory."""

import itertools
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from nemo_kd.config.data import DataConfig
from nemo_kd.data.batching.samples import UNCOUNTED
from nemo_kd.data.chat import ChatFormat, Example, PlainFormat, Span
from nemo_kd.data.corpus.ids_or_text import ids_or_text
from nemo_kd.data.corpus.notices import Notice, add_to_tally, names_of
from nemo_kd.data.corpus.storage import PREFIX, PROMPT_ALONE, Corpus, CorpusWriter, Position, key_of_ids
from nemo_kd.data.rows import BadRow, Conversation, Document, Record, Tokenized, is_prompt_alone, without_blank_answer
from nemo_kd.data.sources.decoding import is_unicode
from nemo_kd.errors import UserError, missing
from nemo_kd.files.hashing import digest
from nemo_kd.files.privacy import EVERYONE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SAVE_SECONDS = 30.0
"""An interrupted job loses at most this much tokenizing."""
RecordReader = Callable[[], Iterable[Record]]

_PIECE = 8192
"""A long document is tokenized in pieces of one to two times this many characters."""
_BATCH_PER_CORE = 32 * _PIECE
# Tokenizers don't merge across these places, so the pieces give the ids of the whole. The second is for Chinese,
# Japanese and other text without spaces.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=[^\W\d_])")
_BEFORE_PUNCTUATION = re.compile(r"(?<=[^\W_])(?=[,.;\n\u3001\u3002\uff0c])")


@dataclass(frozen=True)
class _Piece:
    place: str
    text: str = ""
    first: bool = True
    last: bool = True
    answers: list[Span] | None = None
    stops: tuple[tuple[int, str], ...] = ()
    tokenized: tuple[np.ndarray, np.ndarray] | None = None
    alone: bool = False
    """It is a prompt that awaits its answer."""
    key: int = 0
    """Of its row, which is known once the row has been read to its last piece."""

    def marked(self, labels: np.ndarray) -> np.ndarray:
        if self.alone and PREFIX not in labels[:1]:
            labels[:1] = PROMPT_ALONE
        return labels


def _unspaced(text: str) -> bytes:
    return text.encode(errors="surrogatepass").translate(None, b" \t\r\n")


def _answers_of(content: object) -> str:
    turns = content.messages if isinstance(content, Conversation) else []
    return "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")


def _key_of_turns(conversation: Conversation) -> int:
    """Rows that differ only in their white space, their reasoning or their flags are copies of each other."""
    parts = (
        f"{turn['role']}\0{turn['content']}\0" + (json.dumps(calls, sort_keys=True, default=str) if calls else "")
        for turn in conversation.messages
        for calls in [turn.get("tool_calls")]
    )
    return xxhash.xxh3_64_intdigest(_unspaced("".join(parts)))


class Encoder:
    """A tokenizer, with the way that it frames a document and a conversation."""

    mode = EVERYONE
    """The most permissions that what it adds to a row allows."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", config: DataConfig, marks: Collection[str] = ()) -> None:
        """`marks` are special tokens of a teacher with another tokenizer."""
        from tokenizers import Tokenizer

        self.tokenizer, self._config = tokenizer, config
        self._marks = sorted(marks)
        definition = tokenizer.backend_tokenizer.to_str()
        self._backend = Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        framed = self._backend.encode("a")
        self.start = framed.ids[: framed.special_tokens_mask.index(0)] if 0 in framed.special_tokens_mask else []
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.end = [] if end is None else [end]
        self._backend.post_processor = None  # it would trim the offsets of white space
        chat = [tokenizer.chat_template, config.chat_template_kwargs, config.reasoning, config.split_turns, self._marks]
        self.key = digest(definition, self.start, self.end, tokenizer.special_tokens_map, chat)
        # SentencePiece puts a space of its own before every piece.
        self._adds_space = self.ids("a a") != self.ids("a") + self.ids(" a")

    def ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text).ids)

    @property
    def fingerprint(self) -> str:
        """Of how it splits text, whatever files it came from."""
        definition = json.loads(self._backend.to_str())
        rules = [definition[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return digest(rules, self.start, self.end)

    @cached_property
    def vocabulary(self) -> str:
        """The same for all tokenizers that give each id the same token."""
        return digest(sorted(self._backend.get_vocab().items()))

    @cached_property
    def marks(self) -> list[str]:
        """The added tokens that give an answer its structure. Any run reads `<think>`."""
        template, added = str(self.tokenizer.chat_template), self.tokenizer.added_tokens_decoder.values()
        found = {
            token.content for token in added if token.special or (token.content.strip() and token.content in template)
        }
        return sorted(found - {"<think>", "</think>", self.tokenizer.unk_token})

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def as_read(self, record: Record) -> Record:
        """The teacher's encoder adds what only the teacher sees."""
        record = ids_or_text(record, self)
        said = _answers_of(record.content) if self._marks else ""
        marks = (*record.marks, *(mark for mark in self._marks if mark in said))
        if lacking := next((mark for mark in marks if self._backend.token_to_id(mark) is None), None):
            record.notices.add(Notice("marks", lacking))
        return record

    @cached_property
    def format(self) -> ChatFormat | PlainFormat:
        if self.tokenizer.chat_template:
            return ChatFormat(self.tokenizer, self._config)
        start, end = ("".join(map(self._backend.id_to_token, ids)) for ids in (self.start, self.end))
        return PlainFormat(self.tokenizer, self._config, start, end)

    def document_pieces(self, place: str, document: Document) -> Iterator[_Piece]:
        text, first, content = "", True, xxhash.xxh3_64()
        for block in document.blocks:
            content.update(_unspaced(block))
            text, at = text + block, 0
            while len(text) - at > 2 * _PIECE:
                window = (text, at + _PIECE, at + 2 * _PIECE)
                gap = _BETWEEN_WORDS.search(*window) or _BEFORE_PUNCTUATION.search(*window)
                cut = gap.start() if gap else at + 2 * _PIECE
                yield _Piece(place, text[at:cut], first, last=False)
                at, first = gap.end() if gap and self._adds_space else cut, False
            text = text[at:]
        if text:
            yield _Piece(place, text, first, key=content.intdigest())

    def prompt(self, place: str, conversation: Conversation, notices: set[Notice]) -> list[int]:
        """The ids up to where the next answer begins. Empty for a conversation with no turns."""
        pieces = self.conversation_pieces(place, conversation, notices, as_prompt=True)
        return list(self.encode(pieces[-1:])[0].ids) if pieces else []

    def conversation_pieces(
        self, place: str, conversation: Conversation, notices: set[Notice], as_prompt: bool
    ) -> list[_Piece]:
        """With `as_prompt`, the last piece ends where the next answer begins."""
        if as_prompt:
            conversation = without_blank_answer(conversation)
        try:
            examples = self.format.examples(conversation, notices, as_prompt) if conversation.messages else []
        except BadRow as error:
            raise UserError(f"{place}: {error}") from None
        except RecursionError:
            raise UserError(f"{place}: the row is nested too deeply. Mend or remove it.") from None
        if not all(is_unicode(example.text) for example in examples):
            raise UserError(f"{place}: the row holds half of a surrogate pair, such as \\ud83d. Mend or remove it.")
        key = _key_of_turns(conversation)
        return [
            _Piece(
                place,
                each.text,
                answers=each.answers,
                stops=each.stops,
                alone=as_prompt and each is examples[-1],
                key=key,
            )
            for each in examples
        ]

    def encode(self, batch: list[_Piece]) -> list[Any]:
        needs_offsets = any(piece.answers for piece in batch)
        encode = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        try:
            return list(encode([piece.text for piece in batch]))
        except Exception as error:  # `tokenizers` raises the bare class
            raise UserError(f"The tokenizer fails on text at or after {batch[0].place}: {error}") from error

    def framed(self, piece: _Piece, ids: list[int]) -> list[int]:
        """A document's piece with its start and end token, which text that was formatted elsewhere may spell out."""
        if piece.first and ids[: len(self.start)] != self.start:
            ids = self.start + ids
        return ids + self.end if piece.last and ids[-1:] != self.end else ids

    def write(self, piece: _Piece, encoding: Any, writer: CorpusWriter) -> None:
        if piece.answers is None:
            ids = self.framed(piece, encoding.ids)
            writer.add(piece.place, np.fromiter(ids, np.int32, len(ids)), key=piece.key, ends_row=piece.last)
        else:
            tokens, labels = self._labelled(piece, encoding)
            writer.add(piece.place, tokens, piece.marked(labels), key=piece.key)

    def example(self, place: str, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """Its ids and its labels."""
        piece = _Piece(place, example.text, answers=example.answers, stops=example.stops)
        return self._labelled(piece, self.encode([piece])[0])

    def _labelled(self, piece: _Piece, encoding: Any) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.fromiter(ids := encoding.ids, np.int32, len(ids))
        labels = np.full_like(tokens, UNCOUNTED)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        for start, end in piece.answers or ():
            inside = (ends > start) & (starts < end) & (start < end)
            labels[inside] = tokens[inside]
        for place, token in piece.stops:
            labels[np.flatnonzero(starts >= place)[:1]] = self._backend.token_to_id(token)
        return tokens, labels


def encode_records(
    files: Sequence[RecordReader], encoder: Encoder | None, writer: CorpusWriter, keep_prompts: bool
) -> None:
    """Python reads one batch and writes another while the tokenizer's own threads work on the one between."""

    def write(batch: list[_Piece], encodings: list[Any]) -> None:
        for piece, encoding in zip(batch, encodings, strict=True):
            if piece.tokenized:
                ids, labels = piece.tokenized
                writer.add(piece.place, ids, piece.marked(labels), key=key_of_ids(ids))
            else:
                assert encoder
                encoder.write(piece, encoding, writer)

    encode = encoder.encode if encoder else list
    # With two calls in flight, the cores stay busy while one of them waits for the interpreter.
    with ThreadPoolExecutor(max_workers=2) as pool:
        previous: list[_Piece] = []
        pending, saved = pool.submit(encode, previous), time.monotonic()
        for batch in _batches(_pieces(files, encoder, writer, keep_prompts)):
            following = pool.submit(encode, batch)
            write(previous, pending.result())
            previous, pending = batch, following
            if time.monotonic() - saved >= SAVE_SECONDS:
                write(previous, pending.result())
                writer.save()
                previous, pending, saved = [], pool.submit(encode, []), time.monotonic()
        write(previous, pending.result())


def _records_from(position: Position, files: Sequence[RecordReader]) -> Iterator[Record]:
    """Moves `position` along."""
    for read in files[position.file :]:
        for record in itertools.islice(read(), position.record, None):
            yield record
            position.record, position.pieces = position.record + 1, 0
        position.file, position.record = position.file + 1, 0


def _pieces(
    files: Sequence[RecordReader], encoder: Encoder | None, writer: CorpusWriter, keep_prompts: bool
) -> Iterator[_Piece]:
    position = writer.position
    first = next((record for read in files for record in read()), None) if position != Position() else None
    for record in _records_from(position, files):
        place, content = record.place, record.content
        first = first or record
        if isinstance(content, Document) != isinstance(first.content, Document):
            raise UserError(
                f"{place} is a row of {record.shape}, but {first.place} is one of {first.shape}. "
                "Keep plain text and examples in separate files, and name each of them in a list."
            )
        alone = is_prompt_alone(content)
        record = encoder.as_read(record) if encoder else record
        content = record.content
        pieces: Iterable[_Piece]
        if isinstance(content, Tokenized):
            pieces = [_Piece(place, tokenized=example, alone=alone and keep_prompts) for example in content.examples]
        elif encoder is None:
            raise UserError(missing("data.tokenizer", f"Name one: {place} is text, and no model came with one."))
        elif isinstance(content, Document):
            pieces = encoder.document_pieces(place, content)
        else:
            pieces = encoder.conversation_pieces(place, content, record.notices, as_prompt=alone and keep_prompts)
        if not position.pieces:
            writer.manifest.shapes[record.shape] += 1
            writer.manifest.prompts += alone
            writer.manifest.teacher_contexts += bool(record.teacher_only)
            add_to_tally(writer.manifest.notices, record.notices, place)
        for piece in itertools.islice(pieces, position.pieces, None):
            position.pieces += 1
            yield piece
        writer.manifest.empty_rows += not position.pieces


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += 64 + (len(piece.tokenized[0]) if piece.tokenized else len(piece.text))
        if size >= _BATCH_PER_CORE * min(cores, 64):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def stop_token_ids(
    encoder: Encoder | None, chats: list[Conversation], has_turns: bool, corpora: Iterable[Corpus]
) -> tuple[int, ...]:
    """`has_turns` if the template's end of turn matters even with no `chats`, as for rows that come tokenized.

    The `corpora` know those of rows with another template, and those that rows name.
    """
    if encoder is None:
        return ()
    named = sorted({name for corpus in corpora for name in names_of("stop", corpus.manifest.notices)})
    try:
        first = chats[0] if chats else Conversation([])
        tokens = encoder.format.stop_tokens(first, named) if chats or has_turns or named else []
    except BadRow as error:
        raise UserError(f"On a single prompt and answer, {error}") from None
    return tuple(dict.fromkeys([*encoder.tokenizer.convert_tokens_to_ids(tokens), *encoder.end]))
