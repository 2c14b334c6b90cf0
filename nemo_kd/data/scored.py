"""The held-out prompts whose answers are scored. They are asked just as `generate` would ask them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_kd.config.score import REFERENCE, ScoreConfig
from nemo_kd.data.batching.holdout import UsableRows
from nemo_kd.data.corpus.building import SourceReader
from nemo_kd.data.corpus.encoding import Encoder
from nemo_kd.data.prompts import Asked, asked_in
from nemo_kd.data.rows.cells import cell_at, is_empty, parsed
from nemo_kd.data.rows.content import IS_PREFILL, Conversation, Message, Record, without
from nemo_kd.data.sources.finding import Source
from nemo_kd.errors import UserError, did_you_mean, invalid, listed, missing

ForTeacher = Callable[[Record, list[int], Conversation | None], list[int]]


@dataclass(frozen=True, kw_only=True)
class ScoredPrompt:
    place: str
    tokens: list[int]
    teachers: list[int]  # the tokens that the teacher goes on from
    turns: Conversation | None  # None for a row that came tokenized
    prompt: str | list[Message]  # in the form that the row has it
    reference: Any
    columns: dict[str, Any]


def scored_prompts(
    config: ScoreConfig,
    held_out: Mapping[Source, UsableRows],
    reader: SourceReader,
    encoder: Encoder | None,
    for_teacher: ForTeacher | None,
) -> tuple[ScoredPrompt, ...]:
    """In the order of the files. Which rows are chosen depends on their content alone."""
    if encoder is None:
        raise UserError(missing("data.tokenizer", "score.function needs one, and no model came with one."))
    prompts = [
        _scored(record, asked, config.reference_column, encoder, for_teacher)
        for record in _chosen(held_out, config.max_examples, reader)
        for asked in asked_in(record, encoder)
        if len(asked.tokens) <= reader.config.seq_length  # a longer one was reported as dropped
    ][: config.max_examples]
    if not prompts:
        reason = "needs held-out rows with prompts, which plain text lacks. Name such rows as data.val_path."
        raise UserError(invalid("score.function", config.function, reason))
    if (column := config.reference_column) and all(each.reference is None for each in prompts):
        names = list(dict.fromkeys(name for each in prompts for name in each.columns))
        reason = f"is empty or missing in the held-out rows, which have {listed(names)}.{did_you_mean(column, names)}"
        raise UserError(invalid("score.reference_column", column, reason))
    return tuple(prompts)


def _chosen(held_out: Mapping[Source, UsableRows], most: int, reader: SourceReader) -> Iterator[Record]:
    """The rows with the lowest keys. Under `data.split_turns`, a row is several examples with one place."""
    keys = np.unique(np.concatenate([np.empty(0, np.uint64), *(rows.keys for rows in held_out.values())]))
    for source, rows in held_out.items():
        if places := {rows.corpus.place(row) for row in rows.usable[np.isin(rows.keys, keys[:most])]}:
            yield from reader.records_at(source, places)


def _scored(
    record: Record, asked: Asked, column: str | None, encoder: Encoder, for_teacher: ForTeacher | None
) -> ScoredPrompt:
    reference = asked.answer if asked.answer and not column else cell_at(record.columns, column or REFERENCE)
    return ScoredPrompt(
        place=record.place,
        tokens=asked.tokens,
        teachers=for_teacher(record, asked.tokens, asked.turns) if for_teacher else asked.tokens,
        turns=asked.turns,
        prompt=_as_given(record, asked.turns) if asked.turns else encoder.plain_text(asked.tokens),
        reference=None if is_empty(reference) else reference,
        columns=record.columns,
    )


def _as_given(record: Record, turns: Conversation) -> str | list[Message]:
    """As in TRL, a column of text gives a text, and anything more gives turns."""
    is_text = isinstance(parsed(cell_at(record.columns, record.shape.partition("/")[0])), str)
    if is_text and len(turns.messages) == 1 and not turns.attachments:
        return str(turns.messages[0]["content"])
    return [without(turn, "weight", IS_PREFILL) for turn in turns.messages]
