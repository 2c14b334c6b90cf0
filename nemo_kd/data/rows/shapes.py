"""Telling a row's shape from its columns."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from nemo_kd.config.data import DataConfig, plain_name
from nemo_kd.data.readers import MAX_ROW_CHARACTERS, TableRow, too_long
from nemo_kd.data.rows.cells import as_string, is_empty, texts_of
from nemo_kd.data.rows.columns import Row
from nemo_kd.data.rows.content import BadRow, Content, Document, Record
from nemo_kd.data.rows.conversations import read_chosen, read_messages, read_pair, read_prompt
from nemo_kd.data.rows.tokenized import read_tokenized
from nemo_kd.errors import UserError


@dataclass(frozen=True)
class RowShape:
    columns: tuple[str, ...]
    read: Callable[..., Content]
    """Takes the row, then the names of `columns`."""


def _read_text(row: Row, column: str) -> Document:
    text = as_string(row.take(column), column)
    return Document([text] if text and not text.isspace() else [])


def _teacher_context(row: Row, content: Content) -> str:
    if is_empty(value := row.take("teacher_context")):
        return ""
    if isinstance(content, Document):
        raise BadRow(
            "teacher_context needs a prompt and an answer, as plain text runs on from one row into the next. Name the "
            "text `completion`, beside a `prompt`, or leave the column out with data.rename.teacher_context=null."
        )
    passages = texts_of(value, row.is_from_table)
    return as_string(value if passages is None else "\n\n".join(passages), "teacher_context").strip()


# The columns that can hold a prompt alone, each with a name under which its answer would be read.
_PROMPTS = {
    "prompt": "completion",
    "instruction": "output",
    "question": "answer",
    "problem": "solution",
    "input": "output",
}
# The first that fits wins: instruction sets often carry a `text` column too.
_SHAPES = (
    RowShape(("input_ids",), read_tokenized),
    *(RowShape((column,), read_messages) for column in ("messages", "conversations", "conversation")),
    RowShape(("prompt", "completion"), read_pair),
    *(RowShape(("instruction", answer), read_pair) for answer in ("output", "response")),
    RowShape(("input", "output"), read_pair),
    RowShape(("prompt", "response"), read_pair),
    RowShape(("text",), _read_text),
    *(RowShape(("question", answer), read_pair) for answer in ("answer", "response")),
    *(RowShape((prompt, "chosen"), read_pair) for prompt in ("prompt", "instruction", "question", "input")),
    RowShape(("chosen",), read_chosen),
    RowShape(("problem", "solution"), read_pair),
    *(RowShape((column,), read_prompt) for column in _PROMPTS),
)


class RowShapes:
    """Reads rows. The shapes that the config names come before the others."""

    def __init__(self, config: DataConfig) -> None:
        keys: list[tuple[str, tuple[str | None, ...], Callable[..., Content]]] = [
            ("data.text_column", (config.text_column,), _read_text),
            ("data.messages_column", (config.messages_column,), read_messages),
            ("data.prompt_column/completion_column", (config.prompt_column, config.completion_column), read_pair),
            ("data.prompt_column", (None if config.completion_column else config.prompt_column,), read_prompt),
        ]
        self.named = {
            key: RowShape(tuple(plain_name(str(column)) for column in columns), read)
            for key, columns, read in keys
            if None not in columns
        }
        self.renames = {plain_name(old): new and plain_name(new) for old, new in config.rename.items()}
        self._detect = lru_cache(maxsize=256)(self._find)

    def _find(self, columns: tuple[str, ...]) -> RowShape | None:
        present = set(map(plain_name, columns))
        return next((shape for shape in (*self.named.values(), *_SHAPES) if present.issuperset(shape.columns)), None)

    def is_header(self, cells: Sequence[str], of_prompts: bool = False) -> bool:
        """One word such as `input` is weak evidence, so it is enough only if a header `of_prompts` is asked for."""
        shape = self._find(tuple(self.renames.get(plain_name(cell), cell) or "" for cell in cells))
        return shape is not None and (of_prompts or shape.read is not read_prompt or shape in self.named.values())

    def record(self, place: str, values: Any) -> Record:
        if isinstance(values, Iterator):
            return Record(place, "plain text", Document(values))
        if isinstance(values, str):
            values = {"text": values}
        if not isinstance(values, dict):
            raise UserError(
                f'{place}: the row is {reprlib.repr(values)}. It must be an object, as in {{"text": "..."}}.'
            )
        try:
            row = Row(values, self.renames, isinstance(values, TableRow))
            shape = self._shape_of(row)
            if any(
                isinstance(text := row.peek(name), str) and len(text) > MAX_ROW_CHARACTERS for name in shape.columns
            ):
                raise too_long(place)
            content = shape.read(row, *shape.columns)
            context = _teacher_context(row, content)
            row.notices.update(row.unread(content, shape.read in (read_pair, read_prompt), self._answer_column(shape)))
        except BadRow as error:
            raise UserError(f"{place}: {error}") from None
        return Record(place, "/".join(shape.columns), content, row.notices, context)

    def _answer_column(self, shape: RowShape) -> str:
        if shape.read is not read_prompt:
            return "completion"
        return "" if shape in self.named.values() else _PROMPTS[shape.columns[0]]

    def _shape_of(self, row: Row) -> RowShape:
        if (shape := self._detect(row.columns)) is None:
            raise BadRow(
                f"the columns {reprlib.repr(list(row.columns))} are in no known shape. Add `text` or `messages`, or "
                "name yours with data.text_column, data.messages_column, or data.prompt_column and "
                "(if there are answers) data.completion_column."
            )
        # A table gives every row the columns of all, so a shape that lacks a value gives way to another that fits.
        if any(row.peek(column) in (None, "") for column in shape.columns) and shape not in self.named.values():
            other = self._detect(row.filled_columns())
            if other and all((other.read is kind) == (shape.read is kind) for kind in (_read_text, read_prompt)):
                return other
        return shape
