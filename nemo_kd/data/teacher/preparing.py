"""From the `teacher.*` keys and the student's corpora to the teacher's side of the data."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nemo_kd.config.data import DataConfig
from nemo_kd.config.models import TeacherConfig
from nemo_kd.data.batching.examples import in_blocks
from nemo_kd.data.batching.order import Chain
from nemo_kd.data.corpus.building import load_corpus
from nemo_kd.data.corpus.encoding import Encoder, stop_token_ids
from nemo_kd.data.corpus.notices import findings
from nemo_kd.data.corpus.storage import Corpus
from nemo_kd.data.prepared import Cut
from nemo_kd.data.rows import Conversation, RowShapes
from nemo_kd.data.sources.finding import Source
from nemo_kd.data.teacher.encoding import TeacherEncoder
from nemo_kd.data.teacher.side import NO_ROW, TEACHERS, TeacherSide
from nemo_kd.data.teacher.translation import Translation, Vocabulary
from nemo_kd.errors import UserError, missing, refuse

log = logging.getLogger(__name__)
_MEASURED_SEQUENCES = 32
_FEW_ALIGNED = 0.5


@dataclass(frozen=True, kw_only=True)
class TeacherTokens:
    """What the data has to know of a teacher."""

    config: TeacherConfig
    vocab_size: int
    positions: int | None  # if it has learned them
    stop_tokens: tuple[int, ...]  # those in its own files
    student_stop_tokens: tuple[int, ...]


def teacher_encoder(
    reader: TeacherTokens | None,
    tokenizer: Any,
    student: Encoder | None,
    corpora: Mapping[Source, Corpus],
    config: DataConfig,
) -> TeacherEncoder | None:
    """None if the teacher reads what the student does."""
    has_contexts = any(corpus.manifest.teacher_contexts for corpus in corpora.values())
    if reader is None:
        if has_contexts:
            log.warning("The column teacher_context is not read, as there is no teacher to see it.")
        return None
    if not (has_contexts or reader.config.reads_own_tokens):
        return None
    if tokenizer is None:
        raise UserError(missing("data.tokenizer", "Name one for the teacher's prompts, as no model came with one."))
    return TeacherEncoder(tokenizer, config, reader.config.system_prompt, student)


def teacher_corpus(
    source: Source,
    students: Corpus,
    shapes: RowShapes,
    encoder: TeacherEncoder,
    config: DataConfig,
    cache: Path,
    keep_prompts: bool,
) -> Corpus:
    """It has a row for each of the student's, with as many answers."""
    try:
        corpus = load_corpus(source, shapes, encoder, cache, keep_prompts)
    except UserError as error:
        raise UserError(f"As the teacher reads it, with its own chat template and prompts: {error}") from error
    if (row := _first_difference(students, corpus)) is not None:
        raise UserError(
            f"{students.place(row)}: as the teacher reads the row, it has another number of answers than for the "
            "student. Mend or remove it, or give the student the teacher's template with data.chat_template."
        )
    own = {key: entry for key, entry in corpus.manifest.notices.items() if students.manifest.notices.get(key) != entry}
    found = list(findings(own, len(corpus.offsets.values) - 1, config.accepted_losses))
    refuse(f"{source.name}, as the teacher reads it: {finding.message}" for finding in found if finding.stops)
    for finding in found:
        log.warning("%s, as the teacher reads it: %s", source.name, finding.message)
    return corpus


def _first_difference(students: Corpus, teachers: Corpus) -> int | None:
    rows = [len(corpus.offsets.values) - 1 for corpus in (students, teachers)]
    if rows[0] != rows[1]:
        ours, theirs = (corpus.numbers.values[: min(rows)] for corpus in (students, teachers))
        return int(min(np.flatnonzero(ours != theirs), default=min(rows) - 1))
    differs = (_answers(students) != _answers(teachers)) & ~teachers.prefix_rows()
    return int(differs.argmax()) if differs.any() else None


def _answers(corpus: Corpus) -> np.ndarray:
    """How many runs of counted tokens each row has."""
    counts = []
    for labels, starts, ends in in_blocks(corpus):
        begins = (labels >= 0) & np.append(True, labels[:-1] < 0)
        begins[starts[starts < ends]] = labels[starts[starts < ends]] >= 0
        before = np.append(0, begins.cumsum())
        counts.append(before[ends] - before[starts])
    return np.concatenate(counts)


def translation_between(
    encoders: Sequence[Encoder],
    folders: Sequence[Path],
    vocab_size: int,
    chats: list[Conversation],
    corpora: Sequence[Mapping[Source, Corpus]],
    reader: TeacherTokens,
) -> Translation:
    """Each sequence has the student's, and then the teacher's."""
    vocabularies = []
    models = zip((vocab_size, reader.vocab_size), (reader.student_stop_tokens, reader.stop_tokens), strict=True)
    for encoder, folder, read, (size, own) in zip(encoders, folders, corpora, models, strict=True):
        stops = dict.fromkeys(
            index for index in (*stop_token_ids(encoder, chats, True, read.values()), *own) if index < size
        )
        inner = frozenset(encoder.format.inner_tokens(chats[0] if chats else Conversation([])))
        vocabularies.append(Vocabulary(folder, size, tuple(encoder.start), tuple(encoder.end), tuple(stops), inner))
    return Translation(*vocabularies)


def teacher_side(
    cuts: Iterable[Cut],
    encoders: tuple[Encoder, TeacherEncoder],
    translation: Translation | None,
    config: DataConfig,
    reader: TeacherTokens,
) -> TeacherSide:
    prefix = np.array(encoders[1].prefix(), np.int64)
    in_example, in_sequence = np.max([cut.added_for_teacher(len(prefix)) for cut in cuts], axis=0).tolist()
    text = config.seq_length * (2 if translation else 1)
    return TeacherSide(
        length=reader.config.seq_length or text + in_sequence,
        longest_example=reader.config.seq_length or text + in_example,
        longest_prompt=in_example,
        positions=reader.positions,
        start=tuple(encoders[0].start),
        prefix=prefix,
        translation=translation,
    )


def describe_side(side: TeacherSide, sequences: Chain, corpora: Mapping[Source, Corpus]) -> list[str]:
    """Lines for the summary. The share that aligns is measured on a few sequences from all through the data."""
    lines = []
    if contexts := sum(corpus.manifest.teacher_contexts for corpus in corpora.values()):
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
