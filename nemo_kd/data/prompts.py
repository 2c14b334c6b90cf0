"""From rows to the prompts that `generate` answers. They are read and tokenized once, before any rank starts."""

import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nemo_kd.config.data import UNDECIDED, DataConfig, weighted_paths
from nemo_kd.config.score import REFERENCE
from nemo_kd.data.batching.samples import IGNORE_INDEX, counted_runs
from nemo_kd.data.corpus.building import SourceReader, unused_chat_keys
from nemo_kd.data.corpus.encoding import Encoder, ids_or_text
from nemo_kd.data.corpus.storage import Corpus, write_corpus
from nemo_kd.data.notices import plural, report_losses, unread_metadata, without_column
from nemo_kd.data.rows import RowShapes
from nemo_kd.data.rows.content import IS_PREFILL, Conversation, Document, Record, Tokenized, answer_of, counts, is_blank
from nemo_kd.data.sources.api_batches import with_batches_joined
from nemo_kd.data.sources.decoding import OnBytes
from nemo_kd.data.sources.finding import DataFiles, IndexedPair, Source, find_sources, skipped_files
from nemo_kd.data.teacher.preparing import TeacherEncoder
from nemo_kd.data.tokenizer import choose_tokenizer
from nemo_kd.errors import UserError, listed, missing, refuse
from nemo_kd.files.hashing import checksums_of, digest

log = logging.getLogger(__name__)

_CONVERSATIONS, _PRIVATE, _COLUMNS, _NOTES = "conversations.jsonl", "private.jsonl", "columns.jsonl", "notes.json"
_STORED = ("messages", "attachments", "settings", "truncated")  # a journal holds their checksum
_CREDENTIAL = re.compile(r'(api.?key|authorization|cookie|headers|secret|password|(access|auth|api).?token)\\*":', re.I)
_ONE_A_ROW = (
    'Save one prompt a row: as JSON lines like {"prompt": "..."}, or in a CSV file with the header `prompt`. '
    "Use `text` in place of `prompt` for text that is to be continued."
)


class Asked(NamedTuple):
    """A prompt in a row."""

    tokens: list[int]
    turns: Conversation | None  # None for text and for rows that came tokenized
    answer: str | None = None  # the row's own


class Question(NamedTuple):
    prompt: list[int]  # as a student reads it, without what only the teacher sees
    conversation: Conversation | None  # None for text and for rows that came tokenized
    teacher_only: dict[str, str]


class Prompts:
    """The ids alone, for a rank."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def __len__(self) -> int:
        return self._corpus.rows

    def __getitem__(self, number: int) -> list[int]:
        return list(self._corpus.tokens.values[self._corpus.span(number)].tolist())


class Questions:
    def __init__(self, folder: Path, encoder: Encoder | None, chats: list[Conversation]) -> None:
        self._folder, self.encoder, self.corpus = folder, encoder, Corpus(folder)
        self.stop_tokens = encoder.stop_tokens(chats, [self.corpus], has_turns=True) if encoder else ()
        """Those of the template and the tokenizer."""
        self.prompts = Prompts(self.corpus)
        self.notes = Counter[str](json.loads((folder / _NOTES).read_bytes()))

    @property
    def fingerprint(self) -> str:
        return digest(self.corpus.manifest.fingerprint, checksums_of(self._folder, _CONVERSATIONS))

    def __iter__(self) -> Iterator[Question]:
        with (self._folder / _CONVERSATIONS).open("rb") as file, (self._folder / _PRIVATE).open("rb") as private:
            for number, (fields, own) in enumerate(zip(map(json.loads, file), map(json.loads, private), strict=True)):
                prompt, teacher_only = own or (self.prompts[number], {})
                yield Question(prompt, fields and Conversation(**fields), teacher_only)

    @property
    def private(self) -> str:
        """The fingerprint of what only the teacher sees, which is otherwise a part of the tokens."""
        return digest(checksums_of(self._folder, _PRIVATE))

    @property
    def columns_fingerprint(self) -> str:
        return digest(checksums_of(self._folder, _COLUMNS))

    def kept_columns(self) -> Iterator[tuple[bool, dict[str, Any]]]:
        """For each row of the output: whether it has a prompt, and what it takes along from the input."""
        with (self._folder / _COLUMNS).open("rb") as file:
            yield from map(json.loads, file)

    def problems(self, seq_length: int, vocab_size: int) -> Iterator[str]:
        yield from self.corpus.id_problems(vocab_size, "model's")
        lengths = self.corpus.lengths()
        if len(full := np.flatnonzero(lengths >= seq_length)):
            others = f", as {'does' if len(full) == 2 else 'do'} {len(full) - 1:,} more" if len(full) > 1 else ""
            yield (
                f"{self.corpus.place(full[0])}: the prompt has {lengths[full[0]]:,} tokens, and leaves no room for an "
                f"answer in {seq_length:,} positions{others}. Shorten it, or raise data.seq_length."
            )


def question_sources(config: DataConfig) -> list[Source]:
    entries = weighted_paths("data.path", config.path or "")
    if any(weight is not None for weight, _ in entries):
        raise UserError("data.path has weights, which have no effect, as each prompt is answered once. Remove them.")
    sources = list(dict.fromkeys(source for _, name in entries for source in find_sources("data.path", name)))
    refuse(
        f"{source.name} holds Megatron's documents, which are no prompts. {_ONE_A_ROW}"
        for source in sources
        if isinstance(source, IndexedPair)
    )
    return with_batches_joined(sources)


def read_questions(
    config: DataConfig,
    sources: Sequence[Source],
    tokenizer: Path | None,
    cache_dir: Path,
    system_prompt: str | None = None,
    *,
    as_turns: bool = False,
) -> Questions:
    """From the cache, if these files have been read before. Logs what of the rows did not reach a prompt.

    `as_turns` is for a chat API, and gives them no tokens.
    """
    reader, names = SourceReader(config, sources, cache_dir), [source.name for source in sources]
    refuse(reader.unused_columns())
    encoder = None if as_turns else _encoder(config, tokenizer, reader.cache, system_prompt, chat=bool(reader.chats))

    def write(folder: Path, progress: OnBytes) -> None:
        files = (records for source in sources for records in reader.records(source, progress))
        _write(itertools.chain.from_iterable(files), encoder, folder, as_turns)

    whole = DataFiles("data.path", tuple(path for source in sources for path in source.paths))
    questions = Questions(
        reader.cached("turns" if as_turns else "questions", whole, write, names, encoder), encoder, reader.chats
    )
    refuse(reader.unused_renames([questions.corpus]))
    if not questions.prompts:
        raise UserError(f"{listed(names)} holds no prompt. {_ONE_A_ROW}")
    for note in filter(None, map(skipped_files, sources)):
        log.warning("%s.", note)
    _tell_losses(questions, config)
    return questions


def one_question(
    config: DataConfig,
    text: str,
    tokenizer: Path | None,
    cache_dir: Path,
    folder: Path,
    system_prompt: str | None = None,
    *,
    as_turns: bool = False,
) -> Questions:
    """`text` is a user's turn if there is a chat template, and is continued if there is none. `folder` is empty."""
    encoder = None if as_turns else _encoder(config, tokenizer, cache_dir / "data", system_prompt, chat=True)
    is_chat = as_turns or (encoder and encoder.tokenizer.chat_template)
    row = {"messages": [{"role": "user", "content": text}]} if is_chat else {"text": text}
    _write(RowShapes(config).records("--prompt", row), encoder, folder, as_turns)
    questions = Questions(folder, encoder, [])
    if not questions.prompts:
        raise UserError("--prompt is empty. Give the text to answer.")
    _tell_losses(questions, config)
    return questions


def _encoder(
    config: DataConfig, folder: Path | None, cache: Path, system_prompt: str | None, *, chat: bool
) -> TeacherEncoder | None:
    tokenizer, _ = choose_tokenizer(config, {"teacher": None, "student": folder}, cache, chat=chat)
    if tokenizer is None and system_prompt:
        raise UserError(missing("data.tokenizer", "Name one for teacher.system_prompt, as the model came with none."))
    refuse(unused_chat_keys(config, tokenizer and tokenizer.chat_template, chat=chat))
    return None if tokenizer is None else TeacherEncoder(tokenizer, config, system_prompt, None)


def _write(records: Iterable[Record], encoder: TeacherEncoder | None, folder: Path, as_turns: bool) -> None:
    notes = Counter[str]()
    with (
        write_corpus(folder) as writer,
        (folder / _CONVERSATIONS).open("w", encoding="ascii") as conversations,
        (folder / _PRIVATE).open("w", encoding="ascii") as private,
        (folder / _COLUMNS).open("w", encoding="ascii") as columns,
    ):
        for given in records:
            record = _as_asked(given, encoder)
            added = list(_turns(record, notes) if as_turns else _prompts(record, encoder, notes))
            for answer in [each.answer for each in added] or [None]:
                columns.write(json.dumps([bool(added), _to_keep(given, answer)], default=str) + "\n")
            for prompt, asked, _ in added:
                if encoder is None and record.teacher_only and not as_turns:
                    raise UserError(missing("data.tokenizer", f"Name one for the teacher_context of {record.place}."))
                seen = encoder.told_prompt(record, prompt, asked) if encoder else prompt
                writer.add(record.place, np.array(seen, np.int32))
                stored = asked and {name: getattr(asked, name) for name in _STORED}
                conversations.write(json.dumps(stored, default=str) + "\n")
                private.write(
                    json.dumps(None if seen == prompt and not as_turns else [prompt, record.teacher_only]) + "\n"
                )
            writer.count(record)
            writer.manifest.empty_rows += not added
    (folder / _NOTES).write_text(json.dumps(notes), encoding="ascii")


def _as_asked(given: Record, encoder: Encoder | None) -> Record:
    """A row that `generate` wrote is answered anew from its turns."""
    record = given.text if isinstance(given.text, Record) and given.vocabulary else given
    return ids_or_text(record, encoder) if encoder else record


def _to_keep(record: Record, replaced: str | None) -> dict[str, Any]:
    """As valid JSON, and with no credential that a logger has stored beside the request."""
    text = record.text if isinstance(record.text, Record) and record.vocabulary else record
    read = text.columns.keys() - set(text.unread)
    cells = {name: json.dumps({name: record.columns[name]}, default=str) for name in record.unread if name not in read}
    kept: dict[str, Any] = {}
    for cell in itertools.filterfalse(_CREDENTIAL.search, cells.values()):
        kept |= json.loads(cell, parse_constant=lambda _: None)
    return beside(kept, {REFERENCE: replaced}) if replaced else kept


def beside(kept: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Both sets of columns. A kept one gives way to a new one of its name."""

    def free(name: str) -> str:
        return free(f"input_{name}") if name in new or name in kept else name

    return {free(name) if name in new else name: value for name, value in kept.items()} | new


def asked_in(record: Record, encoder: Encoder) -> list[Asked]:
    return list(_prompts(_as_asked(record, encoder), encoder, Counter()))


def _prompts(record: Record, encoder: Encoder | None, notes: Counter[str]) -> Iterator[Asked]:
    place, content = record.place, record.content
    if record.shape == "plain text":
        raise UserError(f"{place} is plain text, which is read as one document. {_ONE_A_ROW}")
    if isinstance(content, Tokenized):
        for ids, labels in content.examples:
            runs = counted_runs(labels != IGNORE_INDEX)
            answer = runs[-1].start if runs else 0  # with no prompt before it, it is no answer
            notes["replaced"] += bool(answer)
            text = encoder.plain_text(ids[runs[-1]].tolist()) if answer and encoder else None
            yield Asked(ids[: answer or None].tolist(), None, text)
    elif encoder is None:
        raise UserError(missing("data.tokenizer", f"Name one: {place} is text, and the model came with none."))
    elif isinstance(content, Document):
        # No segment is the last, which would get an end token.
        if segments := [segment._replace(last=False) for segment in encoder.document_segments(place, content)]:
            yield Asked(encoder.joined(segments), None)
    else:
        for asked in _question(record, content, notes):
            if asked.turns and (prompt := encoder.prompt(place, asked.turns, record.notices)):
                yield asked._replace(tokens=prompt)


def _turns(record: Record, notes: Counter[str]) -> Iterator[Asked]:
    if not (content := record.conversation):
        raise UserError(f"{record.place} is {record.shape}, and a chat API takes only prompts and conversations.")
    for asked in _question(record.text if isinstance(record.text, Record) else record, content, notes):
        if "documents" in content.attachments or (asked.turns and IS_PREFILL in asked.turns.messages[-1]):
            raise UserError(f"{record.place} has documents or a prefilled answer, which an API may ignore in silence.")
        yield asked


def _question(record: Record, content: Conversation, notes: Counter[str]) -> Iterator[Asked]:
    """The turns before the answer that is to be written, if there are any, with no tokens yet."""
    messages = content.without_blank_answer().messages
    end = len(messages) if record.is_prompt_alone else _last_answer(messages)
    if all(map(is_blank, messages[:end])):
        return
    notes.update(replaced=int(end < len(messages)), trailing=int(end < len(messages) - 1))
    asked = replace(content, messages=messages[:end], truncated=False, stop_token="")
    yield Asked([], asked, answer_of(messages[end]) if messages[end:] else None)


def _last_answer(messages: list[dict[str, Any]]) -> int:
    """The last turn that is trained on, or else the assistant's last. With neither, the answer is still to come."""
    answers = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    return max([index for index in answers if counts(messages[index])] or answers, default=len(messages))


def _tell_losses(questions: Questions, config: DataConfig) -> None:
    manifest = questions.corpus.manifest
    accepted = [*config.accepted_losses, UNDECIDED]  # the answer that a label rates is replaced
    report_losses(without_column(manifest.notices, REFERENCE), manifest.filled_rows, accepted)
    if manifest.empty_rows:
        log.warning("%s with no prompt, and so with no answer.", plural(manifest.empty_rows, "row"))
    if trailing := questions.notes["trailing"]:
        log.warning("%s lost the turns after the answer that is replaced.", plural(trailing, "row"))
    if names := unread_metadata(manifest.notices):
        log.info("Not read: %s.", names)
