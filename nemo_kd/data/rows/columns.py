"""A row that remembers which of its columns were read, so that the others can be named."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.corpus.notices import Notice, is_metadata
from nemo_kd.data.rows.cells import as_string, is_empty, parsed, texts_in, texts_of
from nemo_kd.data.rows.content import BadRow, Content, Conversation, Document, Message
from nemo_kd.data.rows.finishing import take_cut, take_flag

Renames = Mapping[str, str | None]

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_MEDIA = re.compile(r"(image|img|audio|video)s?(_(path|url|file|bytes)s?)?|pixel_values")
_REASONING = re.compile(r"reasoning|think|thought|(?<![a-z])cot(?![a-z])")
_EXPLANATION = re.compile(r"rationale|explanation|solution")
_ANSWER = re.compile(r"answer|response|output|completion|chosen|^text$")
_OF_THE_TEACHER = re.compile(r"generat|reply|prediction|name|version|text$")
_CONTROL = re.compile(r"(?<![a-z])(loss|mask|weights?|labels)(?![a-z])")
_NOT_CHOSEN = re.compile(r"rejected(_\w+)?")


def renamed(fields: dict[str, Any], renames: Renames, notices: set[Notice]) -> dict[str, Any]:
    """A row's columns or a turn's fields after `data.rename`. Texts that get the same name are joined."""
    if not renames:
        return fields
    result: dict[str, Any] = {}
    for name, value in fields.items():
        if (plain := plain_name(name)) in renames:
            notices.add(Notice("renamed", plain))
        if (target := renames.get(plain, name)) is None:
            notices.add(Notice("metadata", name))
        elif is_empty(result.get(target)):
            result[target] = value
        elif isinstance(value, str) and isinstance(result[target], str):
            result[target] += f"\n\n{value}" if value.strip() else ""
        elif not is_empty(value):
            raise BadRow(f"data.rename gives two values the name {target}, and only texts can be joined.")
    return result


@lru_cache(maxsize=256)
def _spellings(columns: tuple[str, ...]) -> dict[str, str]:
    """Of `Text` and `text` in one row, the exact spelling wins."""
    return {plain_name(column): column for column in columns} | {column: column for column in columns}


class Row:
    def __init__(
        self, values: dict[str, Any], renames: Renames, notices: set[Notice], is_from_table: bool, reads_as_0_1: bool
    ) -> None:
        """The `values` have their new names already."""
        self.renames, self.notices = renames, set(notices)
        self.is_from_table, self.reads_as_0_1 = is_from_table, reads_as_0_1
        self._unread = dict(values)
        self.columns = tuple(self._unread)
        self._spellings = _spellings(self.columns)

    def filled_columns(self) -> tuple[str, ...]:
        return tuple(column for column, value in self._unread.items() if value is not None and value != "")

    def peek(self, name: str) -> Any:
        return self._unread.get(self._spellings.get(name, name))

    def take(self, name: str) -> Any:
        """The value, once. None if there is no such column."""
        return self._unread.pop(self._spellings.get(name, name), None)

    def take_truncated(self) -> bool:
        """Whether the row says that its answer was cut off."""
        if self.reads_as_0_1:
            return take_flag(self._unread, self._spellings.get("truncated", ""))
        return take_cut(self._unread)

    def take_stop_token(self) -> str:
        if not isinstance(self.peek("stop_token"), str) or not (
            token := as_string(self.take("stop_token"), "stop_token")
        ):
            return ""
        self.notices.add(Notice("stop", token))
        return token

    def unread(self, content: Content, has_prompt: bool, answer: str) -> Iterator[Notice]:
        """`answer` is the name under which a missing answer would be read, if there is one."""
        for column, value in self._unread.items():
            if is_empty(value):
                continue
            name = plain_name(column)
            if _MEDIA.fullmatch(name):
                yield Notice("media", column)
            elif _CONTROL.search(name) and _are_numbers(parsed(value)):
                yield Notice("control", column)
            elif is_metadata(name, value) or _NOT_CHOSEN.fullmatch(name) or _repeats(name, parsed(value), content):
                yield Notice("metadata", column)
            elif isinstance(content, Conversation):
                yield self._beside_a_conversation(column, content.messages, has_prompt, answer)
            else:
                yield Notice("column", column, "text" if isinstance(value, str) else "")

    def _beside_a_conversation(self, column: str, messages: list[Message], has_prompt: bool, answer: str) -> Notice:
        """A name is advised only if the column would be read under it."""
        name, value, last = plain_name(column), self._unread[column], messages[-1] if messages else {}
        if name in SYSTEM_COLUMNS:
            return Notice("second_system", column)
        use, is_text = "", texts_of(value, self.is_from_table) is not None
        is_an_output = any(kind.search(name) for kind in (_ANSWER, _REASONING, _EXPLANATION, _OF_THE_TEACHER))
        if is_text and not self.reads_as_0_1 and ("privileged" in name or ("teacher_" in name and not is_an_output)):
            raise BadRow(
                f"{column} may be text for the teacher alone. data.rename.{name}=teacher_context shows it to the "
                f"teacher, and data.rename.{name}=null leaves it out."
            )
        if _REASONING.search(name) or _EXPLANATION.search(name):
            has_reasoning = "</think>" in last.get("content", "") or any(map(_REASONING.search, last))
            if is_text and not has_reasoning and last.get("role") == "assistant":
                return Notice("reasoning_column" if _REASONING.search(name) else "column", column, "reasoning")
        elif _ANSWER.search(name):
            use = answer if last.get("role") == "user" else ""
        elif has_prompt:
            use = "context"
        elif isinstance(value, str) and messages and messages[0]["role"] != "system":
            use = "system"
        return Notice("column", column, use if is_text and use != name else "")


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float) for item in value)


def _repeats(name: str, value: Any, content: Content) -> bool:
    """Whether a column is a part of what was read, or all of it in another form."""
    if isinstance(content, Conversation):
        read = [text.strip() for turn in content.messages for text in texts_in(turn)]
        paragraphs = [part for turn in content.messages for part in turn["content"].strip().split("\n\n")]
    elif isinstance(content, Document):
        read, paragraphs = list(content.blocks), []
    else:
        return True  # beside ids, text is what they were made from
    if paragraphs and isinstance(value, str) and all(paragraph in value for paragraph in paragraphs):
        return name == "text" or 2 * sum(map(len, paragraphs)) > len(value)
    texts = [text.strip() for text in texts_in(value)]
    return bool(texts) and all(any(text in whole for whole in read) for text in texts)
