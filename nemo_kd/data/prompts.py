"""From rows to the prompts that `generate` answers. They are read and tokenized once, before any rank starts."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from nemo_kd.config.data import UNDECIDED, DataConfig, weighted_paths
from nemo_kd.data.batching.samples import UNCOUNTED
from nemo_kd.data.choice import choose_tokenizer
from nemo_kd.data.corpus.building import READING, file_states, read_records
from nemo_kd.data.corpus.encoding import Encoder, stop_token_ids
from nemo_kd.data.corpus.ids_or_text import ids_or_text
from nemo_kd.data.corpus.notices import add_to_tally, findings, names_of, plural
from nemo_kd.data.corpus.storage import VERSION, Corpus, write_corpus
from nemo_kd.data.rows import (
    Conversation,
    Document,
    Record,
    RowShapes,
    Tokenized,
    is_prompt_alone,
    without_blank_answer,
)
from nemo_kd.data.rows.teacher_only import CONTEXT
from nemo_kd.data.rows.turns import counts, is_blank
from nemo_kd.data.sources.api_batches import with_batches_joined
from nemo_kd.data.sources.finding import DataFiles, IndexedPair, Source, find_sources
from nemo_kd.data.teacher.encoding import TeacherEncoder
from nemo_kd.data.unused import unused_chat_keys, unused_columns, unused_renames
from nemo_kd.errors import UserError, listed, missing, refuse
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import checksums_of, digest
from nemo_kd.files.privacy import EVERYONE, allowed_mode

log = logging.getLogger(__name__)

_CONVERSATIONS, _PRIVATE, _NOTES = "conversations.jsonl", "private.jsonl", "notes.json"
_STORED = ("messages", "attachments", "settings", "truncated")  # a journal holds their checksum
_ONE_A_ROW = (
    'Save one prompt a row: as JSON lines like {"prompt": "..."}, or in a CSV file with the header `prompt`. '
    "Use `text` in place of `prompt` for text that is to be continued."
)


class Question(NamedTuple):
    prompt: list[int]  # as a student reads it, without what only the teacher sees
    conversation: Conversation | None  # None for text and for rows that came tokenized
    teacher_only: dict[str, str]


class Prompts:
    """The ids alone, for a rank. It pickles as a few paths."""

    def __init__(self, corpus: Corpus) -> None:
        self._tokens, self._offsets = corpus.tokens, corpus.offsets

    def __len__(self) -> int:
        return len(self._offsets.values) - 1

    def __getitem__(self, number: int) -> list[int]:
        start, end = self._offsets.values[number : number + 2]
        return list(self._tokens.values[start:end].tolist())


class Questions:
    def __init__(self, folder: Path, encoder: Encoder | None, stop_tokens: tuple[int, ...]) -> None:
        """`stop_tokens` are those of the template and the tokenizer."""
        self._folder, self.encoder, self.stop_tokens = folder, encoder, stop_tokens
        self.corpus = Corpus(folder)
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

    def problems(self, seq_length: int, vocab_size: int) -> Iterator[str]:
        manifest, lengths = self.corpus.manifest, np.diff(self.corpus.offsets.values)
        if manifest.highest_id >= vocab_size:
            yield (
                f"{manifest.highest_id_place}: the id {manifest.highest_id} is beyond the model's vocabulary of "
                f"{vocab_size}. Tokenize the data with the model's tokenizer."
            )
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
) -> Questions:
    """From the cache, if these files have been read before. Logs what of the rows did not reach a prompt."""
    cache, shapes = cache_dir / "data", RowShapes(config)
    files = [file_states(source, cache) for source in sources]
    firsts = [record for source in sources if (record := next(read_records(source, shapes), None))]
    refuse(unused_columns(shapes, firsts))
    chats = [chat for record in firsts if (chat := record.conversation)]
    encoder = _encoder(config, tokenizer, bool(chats), cache, system_prompt)
    refuse(unused_chat_keys(config, encoder and encoder.tokenizer.chat_template, bool(chats)))

    def build(folder: Path) -> None:
        records = itertools.chain.from_iterable(read_records(source, shapes) for source in sources)
        _write(tqdm(records, desc="Reading", unit=" rows", delay=5, mininterval=5), encoder, folder)
        if [file_states(source, cache) for source in sources] != files:
            raise UserError("data.path changed while it was read. Run again once it is complete.")

    names = [source.name for source in sources]
    key = digest(VERSION, READING, names, files, shapes.key, encoder and encoder.key)
    try:
        mode = allowed_mode([path for source in sources for path in source.paths], cache)
        folder = cached_folder(cache / f"questions-{key}", build, mode=mode & (encoder.mode if encoder else EVERYONE))
    except OSError as error:
        raise UserError(
            f"Can't prepare the prompts in {cache}: {error}. Check the free space and rights, or set cache_dir."
        ) from error
    questions = Questions(folder, encoder, stop_token_ids(encoder, chats, True, [Corpus(folder)]))
    refuse(unused_renames(shapes, [questions.corpus]))
    if not len(questions.prompts):
        raise UserError(f"{listed(names)} holds no prompt. {_ONE_A_ROW}")
    for source in sources:
        if isinstance(source, DataFiles) and (skipped := source.skipped):
            log.warning("%s in no known format skipped, such as %s.", plural(len(skipped), "file"), skipped[0])
    _tell_losses(questions, config)
    return questions


def one_question(
    config: DataConfig,
    text: str,
    tokenizer: Path | None,
    cache_dir: Path,
    folder: Path,
    system_prompt: str | None = None,
) -> Questions:
    """`text` is a user's turn if there is a chat template, and is continued if there is none. `folder` is empty."""
    encoder = _encoder(config, tokenizer, True, cache_dir / "data", system_prompt)
    template = encoder and encoder.tokenizer.chat_template
    refuse(unused_chat_keys(config, template, chat=True))
    row = {"messages": [{"role": "user", "content": text}]} if template else {"text": text}
    _write(RowShapes(config).records("--prompt", row), encoder, folder)
    questions = Questions(folder, encoder, stop_token_ids(encoder, [], True, []))
    if not len(questions.prompts):
        raise UserError("--prompt is empty. Give the text to answer.")
    _tell_losses(questions, config)
    return questions


def _encoder(
    config: DataConfig, folder: Path | None, chat: bool, cache: Path, system_prompt: str | None
) -> TeacherEncoder | None:
    tokenizer, _ = choose_tokenizer(config, {"teacher": None, "student": folder}, chat, cache)
    if tokenizer is None and system_prompt:
        raise UserError(missing("data.tokenizer", "Name one for teacher.system_prompt, as the model came with none."))
    return None if tokenizer is None else TeacherEncoder(tokenizer, config, system_prompt, None)


def _write(records: Iterable[Record], encoder: TeacherEncoder | None, folder: Path) -> None:
    notes = Counter[str]()
    with (
        write_corpus(folder) as writer,
        (folder / _CONVERSATIONS).open("w", encoding="ascii") as conversations,
        (folder / _PRIVATE).open("w", encoding="ascii") as private,
    ):
        for given in records:
            # A row that `generate` wrote is answered anew from its turns.
            record = given.text if isinstance(given.text, Record) and given.vocabulary else given
            record = ids_or_text(record, encoder) if encoder else record
            added = list(_prompts(record, encoder, notes))
            for prompt, asked in added:
                seen = _as_the_teacher_sees(record, prompt, asked, encoder)
                writer.add(record.place, np.array(seen, np.int32))
                conversations.write(
                    json.dumps(asked and {name: getattr(asked, name) for name in _STORED}, default=str) + "\n"
                )
                private.write(json.dumps(None if seen == prompt else [prompt, record.teacher_only]) + "\n")
            writer.manifest.shapes[record.shape] += 1
            writer.manifest.empty_rows += not added
            add_to_tally(writer.manifest.notices, record.notices, record.place)
    (folder / _NOTES).write_text(json.dumps(notes), encoding="ascii")


def _as_the_teacher_sees(
    record: Record, prompt: list[int], asked: Conversation | None, encoder: TeacherEncoder | None
) -> list[int]:
    if encoder is None and record.teacher_only:
        raise UserError(missing("data.tokenizer", f"Name one for the teacher_context of {record.place}."))
    if encoder is None or asked is None:
        return encoder.prefixed(prompt, record.teacher_only.get(CONTEXT, "")) if encoder else prompt
    told = encoder.told(asked, record.teacher_only)
    return prompt if told is asked else encoder.prompt(record.place, told, record.notices)


def _prompts(
    record: Record, encoder: Encoder | None, notes: Counter[str]
) -> Iterator[tuple[list[int], Conversation | None]]:
    """The ids of each prompt in the row, and its turns if it has any."""
    place, content = record.place, record.content
    if record.shape == "plain text":
        raise UserError(f"{place} is plain text, which is read as one document. {_ONE_A_ROW}")
    if isinstance(content, Tokenized):
        for ids, labels in content.examples:
            starts = np.flatnonzero(np.diff(labels != UNCOUNTED, prepend=False) & (labels != UNCOUNTED))
            answer = starts[-1] if len(starts) else 0  # with no prompt before it, it is no answer
            notes["replaced"] += bool(answer)
            yield ids[: answer or None].tolist(), None
    elif encoder is None:
        raise UserError(missing("data.tokenizer", f"Name one: {place} is text, and the model came with none."))
    elif isinstance(content, Document):
        # No piece is the last, which would get an end token.
        if pieces := [replace(piece, last=False) for piece in encoder.document_pieces(place, content)]:
            encoded = zip(pieces, encoder.encode(pieces), strict=True)
            yield [token for piece, encoding in encoded for token in encoder.framed(piece, encoding.ids)], None
    else:
        messages = without_blank_answer(content).messages
        end = len(messages) if is_prompt_alone(content) else _last_answer(messages)
        asked = replace(content, messages=messages[:end], truncated=False, stop_token="")
        if not all(map(is_blank, asked.messages)) and (prompt := encoder.prompt(place, asked, record.notices)):
            notes.update(replaced=int(end < len(messages)), trailing=int(end < len(messages) - 1))
            yield prompt, asked


def _last_answer(messages: list[dict[str, Any]]) -> int:
    """The last turn that counts, or else the assistant's last. With neither, the answer is still to come."""
    answers = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    return max([index for index in answers if counts(messages[index])] or answers, default=len(messages))


def _tell_losses(questions: Questions, config: DataConfig) -> None:
    manifest = questions.corpus.manifest
    accepted = [*config.accepted_losses, UNDECIDED]  # the answer that a label rates is replaced
    found = list(findings(manifest.notices, sum(manifest.shapes.values()) - manifest.empty_rows, accepted))
    refuse(finding.message for finding in found if finding.stops)
    for finding in found:
        log.warning("%s", finding.message)
    if manifest.empty_rows:
        log.warning("%s dropped for having no prompt.", plural(manifest.empty_rows, "row"))
    if trailing := questions.notes["trailing"]:
        log.warning("%s lost the turns after the answer that is replaced.", plural(trailing, "row"))
    if names := names_of("metadata", manifest.notices):
        log.info("Not read: %s.", listed([name or "a column with no name" for name in names], most=40))
