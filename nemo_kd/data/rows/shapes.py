"""Telling a row's shape from its columns."""

import contextlib
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from nemo_kd.config.data import DataConfig, plain_name
from nemo_kd.data.notices import Notice
from nemo_kd.data.readings import TODAY, reading_of
from nemo_kd.data.rows.api_logs import Flattener
from nemo_kd.data.rows.cells import as_string, steps_of, texts_of
from nemo_kd.data.rows.columns import Columns, teacher_only
from nemo_kd.data.rows.content import (
    KEPT,
    REPLY,
    BadRow,
    Content,
    Continuation,
    Conversation,
    Document,
    Record,
    naming_the_row,
    without,
)
from nemo_kd.data.rows.conversations import read_chosen, read_messages, read_pair
from nemo_kd.data.rows.finish_reasons import take_cut
from nemo_kd.data.rows.tokenized import read_tokenized
from nemo_kd.data.sources.readers import MAX_ROW_CHARACTERS, TableRow, too_long
from nemo_kd.errors import UserError


@dataclass(frozen=True)
class RowShape:
    columns: tuple[str, ...]
    read: Callable[..., Content]
    """Takes the row's `Columns`, then the names of `columns`."""
    holds: Literal["text", "ids", "turns", "pair", "prompt"] = "turns"
    """A `pair` is a prompt and its answer, and a `prompt` has no answer."""

    @property
    def name(self) -> str:
        return "/".join(self.columns)


def _read_text(row: Columns, column: str) -> Document:
    text = as_string(row.take(column), column)
    return Document([text] if text and not text.isspace() else [])


# The columns that can hold a prompt alone, each with a name under which its answer would be read.
_PROMPTS = {
    "prompt": "completion",
    "instruction": "output",
    "question": "answer",
    "problem": "solution",
    "input": "output",
}
_OF_IDS = ("input_ids", "labels", "vocabulary_hash")
_AROUND_A_REQUEST = {"request", "body", "params", "contents"}
# A new shape is registered here. The first that fits wins: instruction sets often carry a `text` column too.
SHAPES = (
    RowShape(("input_ids",), read_tokenized, "ids"),
    *(RowShape((column,), read_messages) for column in ("messages", "conversations", "conversation")),
    RowShape(("prompt", "completion"), read_pair, "pair"),
    *(RowShape(("instruction", answer), read_pair, "pair") for answer in ("output", "response")),
    RowShape(("input", "output"), read_pair, "pair"),
    RowShape(("prompt", "response"), read_pair, "pair"),
    RowShape(("text",), _read_text, "text"),
    *(RowShape(("question", answer), read_pair, "pair") for answer in ("answer", "response")),
    *(RowShape((prompt, "chosen"), read_pair, "pair") for prompt in ("prompt", "instruction", "question", "input")),
    RowShape(("chosen",), read_chosen),
    RowShape(("problem", "solution"), read_pair, "pair"),
    *(RowShape((column,), read_pair, "prompt") for column in _PROMPTS),
)


def _is_of_a_log(columns: Sequence[str]) -> bool:
    names = set(map(plain_name, columns))
    return "custom_id" in names or len(names & {"key", "request", "response", "error"}) > 1


def _named_shapes(config: DataConfig) -> Iterator[tuple[str, RowShape]]:
    """Each with the key that names it."""
    if config.text_column is not None:
        yield "data.text_column", RowShape((plain_name(config.text_column),), _read_text, "text")
    if config.messages_column is not None:
        yield "data.messages_column", RowShape((plain_name(config.messages_column),), read_messages)
    if (prompt := config.prompt_column) is not None and config.completion_column is not None:
        columns = (plain_name(prompt), plain_name(config.completion_column))
        yield "data.prompt_column/completion_column", RowShape(columns, read_pair, "pair")
    if prompt is not None and not config.completion_column:
        yield "data.prompt_column", RowShape((plain_name(prompt),), read_pair, "prompt")


class RowShapes:
    """Reads rows. The shapes that the config names come before the others."""

    def __init__(self, config: DataConfig) -> None:
        self.named = dict(_named_shapes(config))
        self.renames = {plain_name(old): new and plain_name(new) for old, new in config.rename.items()}
        self._flattener, self._reading = Flattener(config, self.renames), reading_of(config)
        self.key = [{key: shape.columns for key, shape in self.named.items()}, self.renames, self._reading != TODAY]
        named = (config.text_column, config.messages_column, config.prompt_column, config.completion_column)
        self._asked_for = {
            plain_name(part) for name in (*named, *config.rename) if name for part in (name, *steps_of(name)[:1])
        }
        self._detect = lru_cache(maxsize=256)(self._find)

    def _find(self, columns: tuple[str, ...]) -> RowShape | None:
        present = set(map(plain_name, columns))
        return next((shape for shape in (*self.named.values(), *SHAPES) if present.issuperset(shape.columns)), None)

    def is_header(self, cells: Sequence[str], *, of_prompts: bool = False) -> bool:
        """One word such as `input` is weak evidence, so it is enough only if a header `of_prompts` is asked for."""
        shape = self._find(tuple(self.renames.get(plain_name(cell), cell) or "" for cell in cells))
        around = {*_AROUND_A_REQUEST, *self._flattener.outermost}
        if of_prompts and (around & set(map(plain_name, cells)) or _is_of_a_log(cells)):
            return True
        return shape is not None and (of_prompts or shape.holds != "prompt" or shape in self.named.values())

    def records(self, place: str, values: Any) -> list[Record]:
        """Several where an API gave several answers."""
        if isinstance(values, Iterator):
            return [Record(place, "plain text", Document(values))]
        if isinstance(values, str):
            values = {"text": values}
        if not isinstance(values, dict):
            raise UserError(
                f'{place}: the row is {reprlib.repr(values)}. It must be an object, as in {{"text": "..."}}.'
            )
        notices: set[Notice] = set()
        kept, is_from_table = self._kept(values), isinstance(values, TableRow)
        with naming_the_row(place):
            rows = self._flattener.rows(without(values, KEPT, *kept) if KEPT in values else values, notices)
            records = [self._record(place, row, notices, is_from_table=is_from_table) for row in rows]
        if not kept and rows[0] is values:
            return records
        own = set(map(id, values.values()))  # as against the settings that were lifted out of a request

        def unread(record: Record) -> tuple[str, ...]:
            return (*kept, *(name for name in record.unread if id(record.columns[name]) in own))

        return [replace(each, columns=kept | each.columns, unread=unread(each)) for each in records]

    def _kept(self, values: dict[str, Any]) -> dict[str, Any]:
        """The columns that `generate` carried along. They are read only if a key names them."""
        names = texts_of(values.get(KEPT), is_from_table=True) or ()
        return {name: values[name] for name in names if name in values and plain_name(name) not in self._asked_for}

    def _record(self, place: str, values: dict[str, Any], notices: set[Notice], *, is_from_table: bool) -> Record:
        row = Columns(values, self.renames, notices, self._reading, is_from_table=is_from_table)
        shape = self._shape_of(row)
        if any(isinstance(text := row.peek(name), str) and len(text) > MAX_ROW_CHARACTERS for name in shape.columns):
            raise too_long(place)
        has_flag, content = row.peek("truncated") is not None, shape.read(row, *shape.columns)
        more: dict[str, Any] = {"teacher_only": teacher_only(row, content)}
        if self._reading.generated_columns:
            more["marks"] = tuple(row.texts(row.take("special_tokens")) or ())
            if shape.holds == "ids":
                more["text"] = self._text_of_ids(place, row, values, notices)
                more["vocabulary"] = row.take("vocabulary_hash") or ("" if has_flag else None)
        has_prompt = shape.holds in ("pair", "prompt")
        row.notices.update(row.unread(content, self._answer_column(shape), has_prompt=has_prompt))
        columns = without(values, REPLY) if REPLY in values else values
        unread = tuple(name for name in row.left if name != REPLY)
        return Record(place, shape.name, content, row.notices, **more, columns=columns, unread=unread)

    def _text_of_ids(
        self, place: str, row: Columns, values: dict[str, Any], notices: set[Notice]
    ) -> Record | Continuation | None:
        rest = {name: value for name, value in values.items() if plain_name(name) not in _OF_IDS}
        if row.peek("completion_text") is not None:
            texts = (as_string(row.take(name), name) for name in ("prompt_text", "completion_text"))
            return Continuation(next(texts), next(texts), take_cut(rest), row.take_stop_token())
        if (shape := self._detect(tuple(rest))) and shape.holds != "text":
            with contextlib.suppress(BadRow):  # beside ids, it need not be sound
                record = self._record(place, rest, notices, is_from_table=row.is_from_table)
                return record if isinstance(record.content, Conversation) and record.content.messages else None
        return None

    def _answer_column(self, shape: RowShape) -> str:
        if shape.holds != "prompt":
            return "completion"
        return "" if shape in self.named.values() else _PROMPTS.get(shape.columns[0], "")

    def _shape_of(self, row: Columns) -> RowShape:
        shape = self._detect(row.names)
        if shape is None and _is_of_a_log(row.names):
            raise BadRow(
                "the row has the columns of an API's log, and no request that can be read. Mend or remove it, or name "
                "its prompt with data.prompt_column. For a batch, name both whole files in data.path."
            )
        if shape is None:
            raise BadRow(
                f"the columns {reprlib.repr(list(row.names))} are in no known shape. Add `text` or `messages`, or "
                "name yours with data.text_column, data.messages_column, or data.prompt_column and "
                "(if there are answers) data.completion_column. A name such as body.messages reaches into a column."
            )
        # A table gives every row the columns of all, so a shape that lacks a value gives way to another that fits.
        if any(row.peek(column) in (None, "") for column in shape.columns) and shape not in self.named.values():
            other = self._detect(row.filled())
            if other and all((other.holds == kind) == (shape.holds == kind) for kind in ("text", "prompt")):
                return other
        return shape
