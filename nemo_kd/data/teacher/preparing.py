"""From the `teacher.*` keys and the student's corpora to the teacher's own corpora, and its side of each sample."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nemo_kd.config.data import DataConfig
from nemo_kd.config.teachers import TeacherConfig
from nemo_kd.data.batching.examples import in_blocks
from nemo_kd.data.batching.samples import IGNORE_INDEX, Chain, Example, Prompt
from nemo_kd.data.corpus.building import Corpora, SourceReader
from nemo_kd.data.corpus.encoding import Encoder, ids_or_text
from nemo_kd.data.corpus.storage import PREFIX, Corpus
from nemo_kd.data.notices import report_losses
from nemo_kd.data.prepared import Cut
from nemo_kd.data.rows import BadRow, Conversation, Record, Tokenized
from nemo_kd.data.rows.columns import CONTEXT, PROMPT
from nemo_kd.data.sources.finding import Source
from nemo_kd.data.teacher.side import NO_ROW, TEACHERS, TeacherSide
from nemo_kd.data.teacher.translation import Translation, Vocabulary
from nemo_kd.data.tokenizer import load_tokenizer
from nemo_kd.errors import UserError, missing
from nemo_kd.files.hashing import digest
from nemo_kd.files.privacy import EVERYONE, OWNER

log = logging.getLogger(__name__)

_GAP = "\n\n"
_PROBE = "probe_system"
_MEASURED_SEQUENCES = 32
_FEW_ALIGNED = 0.5


def told(
    conversation: Conversation,
    only: Mapping[str, str],
    rules: str | None,
    has_system_turn: Callable[[], bool] = lambda: True,
) -> Conversation:
    """The text that only the teacher sees opens the system turn, or the first turn if there is no place for one."""
    messages = conversation.messages
    last = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=None)
    if PROMPT in only and last is not None:
        messages = [*messages[:last], messages[last] | {"content": only[PROMPT]}, *messages[last + 1 :]]
        conversation = replace(conversation, messages=messages)
    if not messages or not (text := _private(rules or "", only.get(CONTEXT, ""))):
        return conversation
    if has_system_turn() and messages[0]["role"] not in ("system", "developer"):
        return replace(conversation, messages=[{"role": "system", "content": text}, *messages])
    first = messages[0] | {"content": _GAP.join(filter(None, [text, messages[0]["content"]]))}
    return replace(conversation, messages=[first, *messages[1:]])


def _private(rules: str, context: str) -> str:
    return _GAP.join(filter(None, [rules.strip(), context.strip()]))


class TeacherEncoder(Encoder):
    """Rows as the teacher reads them: through its own tokenizer and template, after the text that only it sees."""

    def __init__(self, tokenizer: Any, config: DataConfig, system_prompt: str | None, student: Encoder | None) -> None:
        """The `student`'s decides whether a row is read as its ids or as its text."""
        super().__init__(tokenizer, config)
        self._system_prompt, self._student = system_prompt or "", student
        self.key = digest(self.key, "teacher", self._system_prompt, student and student.key)
        self.mode = OWNER if system_prompt else EVERYONE

    def as_read(self, record: Record) -> Record:
        """Of a row that came tokenized, it stores only what goes in front."""
        record = ids_or_text(record, self._student) if self._student else record
        if isinstance(content := record.content, Conversation):
            return replace(record, content=self.told(content, record.teacher_only))
        assert isinstance(content, Tokenized)
        ids = np.array(self.prefix(record.teacher_only.get(CONTEXT, "")), np.int32)
        labels = np.full_like(ids, IGNORE_INDEX)
        labels[:1] = PREFIX
        return replace(record, content=Tokenized([(ids, labels)] * len(content.examples)))

    def told(self, conversation: Conversation, only: Mapping[str, str]) -> Conversation:
        return told(conversation, only, self._system_prompt, lambda: self._shows_a_system_turn)

    def prefix(self, context: str = "") -> list[int]:
        """What takes the place of the start token before plain text, or nothing if the teacher is told nothing."""
        return [*self.start, *self.ids(text + _GAP)] if (text := _private(self._system_prompt, context)) else []

    def told_prompt(self, record: Record, prompt: list[int], asked: Conversation | None) -> list[int]:
        """The teacher's ids for a `prompt` from this record, whose turns are those `asked` if it has any."""
        if asked is None:
            prefix = self.prefix(record.teacher_only.get(CONTEXT, ""))
            return prefix + self.without_start(prompt) if prefix else prompt
        seen = self.told(asked, record.teacher_only)
        return prompt if seen is asked else self.prompt(record.place, seen, record.notices)

    @cached_property
    def _shows_a_system_turn(self) -> bool:
        turns = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "?"}]
        try:
            return _PROBE in self.format.examples(Conversation(turns), set(), as_prompt=True)[-1].text
        except BadRow:
            return False


@dataclass(frozen=True, kw_only=True)
class TeacherTokens:
    """What the data has to know of a teacher."""

    config: TeacherConfig
    tokenizer_dir: Path | None
    vocab_size: int
    positions: int | None  # if it has learned them
    stop_tokens: tuple[int, ...]  # those in its own files
    student_stop_tokens: tuple[int, ...]


def template_problems(teachers: Mapping[str, TeacherTokens]) -> Iterator[str]:
    """These teachers all read the student's tokens, so one with a chat template of its own would be misled."""
    folders = {name: each.tokenizer_dir for name, each in teachers.items() if each.tokenizer_dir}
    by_template = {str(load_tokenizer(folder).chat_template): name for name, folder in folders.items()}
    if len(by_template) > 1:
        first, second, *_ = by_template.values()
        yield (
            f"The teachers {first} and {second} have different chat templates. Choose one for all with "
            f"data.chat_template, or let each read its own, as with teachers.{second}.cross_tokenizer=true."
        )


class TeacherData:
    """The student's corpora of examples once more, as one teacher reads them."""

    def __init__(
        self, teacher: TeacherTokens, tokenizer: Any, student: Encoder | None, reader: SourceReader, students: Corpora
    ) -> None:
        if tokenizer is None:
            raise UserError(missing("data.tokenizer", "Name one for the teacher's prompts, as no model came with one."))
        self._teacher, self._student, self._reader, self._students = teacher, student, reader, students
        self.encoder = TeacherEncoder(tokenizer, reader.config, teacher.config.system_prompt, student)
        self.contexts = sum(corpus.manifest.teacher_contexts for corpus in students.values())
        self.corpora = {source: self._corpus(source) for source in students if students[source].manifest.has_labels}

    def _corpus(self, source: Source) -> Corpus:
        """It has a row for each of the student's, with as many answers."""
        try:
            corpus, students = self._reader.corpus(source, self.encoder), self._students[source]
        except UserError as error:
            raise UserError(f"As the teacher reads it, with its own chat template and prompts: {error}") from error
        if (row := _first_difference(students, corpus)) is not None:
            raise UserError(
                f"{students.place(row)}: as the teacher reads the row, it has another number of answers than for the "
                "student. Mend or remove it, or give the student the teacher's template with data.chat_template."
            )
        known = students.manifest.notices
        own = {key: entry for key, entry in corpus.manifest.notices.items() if known.get(key) != entry}
        accepted = self._reader.config.accepted_losses
        report_losses(own, corpus.rows, accepted, f"{source.name}, as the teacher reads it: ")
        return corpus

    def prompt(self, side: TeacherSide, record: Record, tokens: list[int], turns: Conversation | None) -> list[int]:
        """What the teacher goes on from, where the student goes on from these `tokens`."""
        if turns:
            return self.encoder.prompt(record.place, self.encoder.told(turns, record.teacher_only), set())
        prefix = np.array(self.encoder.prefix(record.teacher_only.get(CONTEXT, "")), np.int64)
        frame = Example(prefix, np.zeros(len(prefix), bool), is_prefix=True)
        return list(side.prompt(Prompt(np.array(tokens), alone=True, frame=frame)).tolist())

    def _translation(self, student_folder: Path, vocab_size: int) -> Translation:
        assert self._student and self._teacher.tokenizer_dir
        teacher, chats = self._teacher, self._reader.chats

        def vocabulary(encoder: Encoder, folder: Path, corpora: Corpora, size: int, own: tuple[int, ...]) -> Vocabulary:
            found = (*encoder.stop_tokens(chats, corpora.values(), has_turns=True), *own)
            stops = tuple(dict.fromkeys(index for index in found if index < size))
            inner = frozenset(encoder.format.inner_tokens(chats[0] if chats else Conversation([])))
            return Vocabulary(folder, size, tuple(encoder.start), tuple(encoder.end), stops, inner)

        return Translation(
            vocabulary(self._student, student_folder, self._students, vocab_size, teacher.student_stop_tokens),
            vocabulary(
                self.encoder, self._teacher.tokenizer_dir, self.corpora, teacher.vocab_size, teacher.stop_tokens
            ),
        )

    def side(self, cuts: Iterable[Cut], student_folder: Path, vocab_size: int) -> TeacherSide:
        assert self._student
        translation = self._translation(student_folder, vocab_size) if self._teacher.config.cross_tokenizer else None
        prefix, given = np.array(self.encoder.prefix(), np.int64), self._teacher.config.seq_length
        in_example, in_sequence = np.max([cut.added_for_teacher(len(prefix)) for cut in cuts], axis=0).tolist()
        text = self._reader.config.seq_length * (2 if translation else 1)
        return TeacherSide(
            length=given or text + in_sequence,
            longest_example=given or text + in_example,
            longest_prompt=in_example,
            positions=self._teacher.positions,
            start=tuple(self._student.start),
            prefix=prefix,
            translation=translation,
            tokenizer=self.encoder.fingerprint if translation else None,
        )


def _first_difference(students: Corpus, teachers: Corpus) -> int | None:
    if students.rows != teachers.rows:
        rows = min(students.rows, teachers.rows)
        ours, theirs = (corpus.numbers.values[:rows] for corpus in (students, teachers))
        return int(min(np.flatnonzero(ours != theirs), default=rows - 1))
    differs = (_answers(students) != _answers(teachers)) & ~teachers.prefix_rows()
    return int(differs.argmax()) if differs.any() else None


def _answers(corpus: Corpus) -> np.ndarray:
    """How many runs of loss tokens each row has."""
    counts = []
    for labels, starts, ends in in_blocks(corpus):
        begins = (labels >= 0) & np.append(True, labels[:-1] < 0)
        begins[starts[starts < ends]] = labels[starts[starts < ends]] >= 0
        before = np.append(0, begins.cumsum())
        counts.append(before[ends] - before[starts])
    return np.concatenate(counts)


def describe_side(side: TeacherSide, sequences: Chain, contexts: int) -> list[str]:
    """Lines for the summary. The share that aligns is measured on a few sequences from all through the data."""
    lines = []
    if contexts:
        lines.append(f"Only the teacher sees the teacher_context of {contexts:,} row(s).")
    if side.longest_prompt:
        lines.append(f"The teacher's prompts are up to {side.longest_prompt:,} tokens longer than the student's.")
    if not side.translation:
        return lines
    aligned = counted = full = 0
    for number in np.unique(np.linspace(0, len(sequences) - 1, _MEASURED_SEQUENCES, dtype=int)).tolist():
        own = side.columns(sample := sequences[number], sequences.frames(number), side.length)
        aligned, counted = aligned + (own[TEACHERS + "row"] != NO_ROW).sum(), counted + sample["loss_mask"].sum()
        full += own[TEACHERS + "loss_mask"][-1]
    ours, _ = side.translation.classes
    lines.append(f"Across tokenizers, the student's {len(ours):,} tokens fall into {ours.max() + 1:,} classes.")
    if counted:
        lines.append(f"{aligned / counted:.1%} of the student's positions align with one of the teacher's.")
    if full:
        log.warning("Some of the teacher's sequences are cut off at %s tokens. Raise teacher.seq_length.", side.length)
    elif aligned < _FEW_ALIGNED * counted:
        log.warning("%s At the others, the teacher has no say.", lines[-1])
    return lines
