"""The held-out prompts whose answers are scored. They are asked just as `generate` would ask them."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nemo_kd.config.score import REFERENCE, ScoreConfig
from nemo_kd.data.batching.holdout import UsableRows
from nemo_kd.data.corpus.building import SourceReader
from nemo_kd.data.corpus.encoding import Encoder, ids_or_text, key_of_turns
from nemo_kd.data.corpus.storage import key_of_ids
from nemo_kd.data.notices import plural
from nemo_kd.data.prompts import Asked, asked_in
from nemo_kd.data.rows.cells import cell_at, is_empty, parsed
from nemo_kd.data.rows.content import IS_PREFILL, Conversation, Message, Record, Tokenized, without
from nemo_kd.data.sources.finding import Source
from nemo_kd.data.sources.readers import PlacedRow
from nemo_kd.errors import UserError, did_you_mean, invalid, listed, missing

log = logging.getLogger(__name__)

ForTeacher = Callable[[Source, Record, Asked], tuple[str, list[int]]]
"""Gives the name of a prompt's teacher, and the tokens that it goes on from."""


@dataclass(frozen=True, kw_only=True)
class ScoredPrompt:
    place: str
    tokens: list[int]
    teacher_name: str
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
    for_teacher: ForTeacher,
) -> list[ScoredPrompt]:
    """In the order of the files. Which rows are chosen depends on their content alone."""
    if encoder is None:
        raise UserError(missing("data.tokenizer", "score.function needs one, and no model came with one."))
    prompts = [
        _scored(record, asked, config.reference_column, encoder, *for_teacher(source, record, asked))
        for source, rows in _chosen(held_out, config.max_examples).items()
        for record in _read_again(source, rows, reader, encoder)
        for asked in asked_in(record, encoder)
    ]
    if not prompts:
        reason = "needs held-out rows with prompts, which plain text lacks. Name such rows as data.val_path."
        raise UserError(invalid("score.function", config.function, reason))
    if too_long := [each for each in prompts if len(each.tokens) > reader.config.seq_length]:
        text = (
            f"{plural(len(too_long), 'prompt')} can't be scored within data.seq_length={reader.config.seq_length} "
            f"(first: {too_long[0].place}). Raise that to {max(len(each.tokens) for each in too_long)}."
        )
        if not (prompts := [each for each in prompts if len(each.tokens) <= reader.config.seq_length]):
            raise UserError(text)
        log.warning("%s", text)
    if (column := config.reference_column) and all(each.reference is None for each in prompts):
        names = list(dict.fromkeys(name for each in prompts for name in each.columns))
        reason = f"is empty or missing in the held-out rows, which have {listed(names)}.{did_you_mean(column, names)}"
        raise UserError(invalid("score.reference_column", column, reason))
    return prompts


def without_trained(prompts: list[ScoredPrompt], trained: list[UsableRows]) -> tuple[list[ScoredPrompt], bool]:
    """Rows are held out by prompt and answer together, so a prompt may also be trained on, with another answer.

    If all of them are, they all stay, and the second result says that the score is one of the training data.
    """
    unseen = [each for each in prompts if not any(_opens_an_answer(each, rows) for rows in trained)]
    if count := len(prompts) - len(unseen):
        fate = "They are not scored." if unseen else "The score shows only the fit to those. Validate on other prompts."
        log.warning("%s of the %s prompts held out for the score are trained on too. %s", count, len(prompts), fate)
    return unseen or prompts, not unseen


def _opens_an_answer(prompt: ScoredPrompt, trained: UsableRows) -> bool:
    corpus, size = trained.corpus, len(prompt.tokens)
    starts, ends = (corpus.offsets.values[trained.usable + side] for side in (0, 1))
    alone, longer = starts[ends - starts == size], starts[ends - starts > size]
    starts = np.append(alone, longer[corpus.labels.values[longer + size] >= 0])
    starts = starts[corpus.labels.values[starts + size - 1] < 0]
    for at in reversed(range(size)):
        if not len(starts := starts[corpus.tokens.values[starts + at] == prompt.tokens[at]]):
            return False
    return True


def _chosen(held_out: Mapping[Source, UsableRows], most: int) -> dict[Source, UsableRows]:
    """Those with the lowest keys. Copies of a row come last."""
    keys = np.concatenate([np.empty(0, np.uint64), *(rows.keys for rows in held_out.values())])
    order = np.argsort(keys, kind="stable")
    copy_number = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    is_chosen = np.isin(np.arange(len(keys)), order[np.argsort(copy_number, kind="stable")[:most]])
    masks = np.split(is_chosen, np.cumsum([len(rows.usable) for rows in held_out.values()], dtype=int))
    pairs = zip(held_out.items(), masks, strict=False)
    return {source: rows._replace(usable=rows.usable[mask]) for (source, rows), mask in pairs if mask.any()}


def _read_again(source: Source, rows: UsableRows, reader: SourceReader, encoder: Encoder) -> Iterator[Record]:
    """A corpus has no text and no columns. One place may hold many rows, which their keys tell apart."""
    places, keys = set(map(rows.corpus.place, rows.usable)), sorted(rows.keys.tolist())

    def taken(records: Iterable[Record], wanted: Counter[int]) -> Iterator[Record]:
        for record in records:
            for own, part in _by_key(record, encoder):
                if key := next(([key] for key in own if wanted[key] > 0), None):
                    wanted.subtract(key)
                    yield part

    def choose(found: Iterator[PlacedRow]) -> Iterator[PlacedRow]:
        wanted = Counter(keys)
        return (row for row in found if row[0] in places and list(taken(reader.read(*row), wanted)))

    return taken(reader.search(source, choose, [sorted(places), keys]), Counter(keys))


def _by_key(record: Record, encoder: Encoder) -> Iterator[tuple[list[int], Record]]:
    """Each example of a row, with the keys that a corpus may have for it."""
    content = ids_or_text(record, encoder).content
    if isinstance(content, Conversation):
        yield [key_of_turns(content), key_of_turns(content.without_blank_answer())], record
    elif isinstance(content, Tokenized):
        for example in content.examples:
            part = replace(record, content=Tokenized([example])) if content.examples[1:] else record
            yield [key_of_ids(example[0])], part


def _scored(
    record: Record, asked: Asked, column: str | None, encoder: Encoder, teacher: str, theirs: list[int]
) -> ScoredPrompt:
    reference = asked.answer if asked.answer and not column else cell_at(record.columns, column or REFERENCE)
    return ScoredPrompt(
        place=record.place,
        tokens=asked.tokens,
        teacher_name=teacher,
        teachers=theirs,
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
