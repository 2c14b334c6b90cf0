"""A row's columns: which were read, which only the teacher sees, and what is said of the rest."""

import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.notices import Notice, is_metadata, texts_in
from nemo_kd.data.readings import Reading
from nemo_kd.data.rows.cells import Renames, as_flag, as_string, cell_at, is_empty, parsed, texts_of
from nemo_kd.data.rows.content import BadRow, Content, Conversation, Document, Message, Record
from nemo_kd.data.rows.finish_reasons import take_cut, take_flag
from nemo_kd.data.rows.turns import is_turn, read_turn, read_turns
from nemo_kd.errors import UserError, listed

CONTEXT, PROMPT, TEACHER_ID = "teacher_context", "teacher_prompt", "teacher_id"
UNNAMED = -1
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_STRUCTURE = ("role", "from", "type")
_MEDIA = re.compile(r"(image|img|audio|video)s?(_(path|url|file|bytes)s?)?|pixel_values")
_REASONING = re.compile(r"reasoning|think|thought|(?<![a-z])cot(?![a-z])")
_EXPLANATION = re.compile(r"rationale|explanation|solution")
_ANSWER = re.compile(r"answer|response|output|completion|chosen|^text$")
_OF_THE_TEACHER = re.compile(r"generat|reply|prediction|name|version|text$")
_CONTROL = re.compile(r"(?<![a-z])(loss|mask|weights?|labels)(?![a-z])")
_NOT_CHOSEN = re.compile(r"rejected(_\w+)?")
_IN_ADDITION = re.compile(
    r"(teacher_)?privileged(_(context|info|information|hints?|prompt|text|input|knowledge))?"
    r"|teacher_?(only(_context|_text)?|contexts?|system(_prompt|_message)?|hints?)"
)
_OWN_PROMPT = re.compile(r"teacher_?(prompt|messages|conversations?|input|question|query|instructions?)")


@lru_cache(maxsize=256)
def _spellings(columns: tuple[str, ...]) -> dict[str, str]:
    """Of `Text` and `text` in one row, the exact spelling wins."""
    return {plain_name(column): column for column in columns} | {column: column for column in columns}


class Columns:
    """Of one row. Those that are never taken are reported."""

    def __init__(
        self, values: dict[str, Any], renames: Renames, notices: set[Notice], reading: Reading, *, is_from_table: bool
    ) -> None:
        """The `values` have their new names already."""
        self._renames, self.notices = renames, set(notices)
        self.reading, self.is_from_table = reading, is_from_table
        self._unread = dict(values)
        self.names = tuple(self._unread)
        self._spellings = _spellings(self.names)

    @property
    def left(self) -> tuple[str, ...]:
        return tuple(self._unread)

    def filled(self) -> tuple[str, ...]:
        return tuple(column for column, value in self._unread.items() if value is not None and value != "")

    def peek(self, name: str) -> Any:
        return self._unread.get(self._spellings.get(name, name))

    def take(self, name: str) -> Any:
        """The value, once. None if there is no such column."""
        return self._unread.pop(self._spellings.get(name, name), None)

    def texts(self, value: Any) -> list[str] | None:
        return texts_of(value, is_from_table=self.is_from_table)

    def turns(self, given: list[Any]) -> list[Message]:
        if self.reading.api_logs:
            return read_turns(given, self._renames, self.notices)
        return [read_turn(parsed(turn), self._renames, self.notices) for turn in given]

    def take_truncated(self) -> bool:
        """Whether the row says that its answer was cut off."""
        if self.reading.endings:
            return take_cut(self._unread)
        return take_flag(self._unread, self._spellings.get("truncated", ""))

    def take_stop_token(self) -> str:
        token = as_string(self.take("stop_token"), "stop_token") if isinstance(self.peek("stop_token"), str) else ""
        if token:
            self.notices.add(Notice("stop", token))
        return token

    def unread(self, content: Content, answer: str, *, has_prompt: bool) -> Iterator[Notice]:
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
                yield self._beside_a_conversation(column, content.messages, answer, has_prompt=has_prompt)
            else:
                yield Notice("column", column, "text" if isinstance(value, str) else "")

    def _beside_a_conversation(self, column: str, messages: list[Message], answer: str, *, has_prompt: bool) -> Notice:
        """A name is advised only if the column would be read under it."""
        name, value, last = plain_name(column), self._unread[column], messages[-1] if messages else {}
        if name in SYSTEM_COLUMNS:
            return Notice("second_system", column)
        use, is_text = "", self.texts(value) is not None
        is_an_output = any(kind.search(name) for kind in (_ANSWER, _REASONING, _EXPLANATION, _OF_THE_TEACHER))
        may_be_private = "privileged" in name or ("teacher_" in name and not is_an_output)
        if is_text and may_be_private and self.reading.teacher_columns:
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
        read = [text.strip() for turn in content.messages for text in texts_in(turn, _STRUCTURE)]
        paragraphs = [part for turn in content.messages for part in turn["content"].strip().split("\n\n")]
    elif isinstance(content, Document):
        read, paragraphs = list(content.blocks), []
    else:
        return True  # beside ids, text is what they were made from
    if paragraphs and isinstance(value, str) and all(paragraph in value for paragraph in paragraphs):
        return name == "text" or 2 * sum(map(len, paragraphs)) > len(value)
    texts = [text.strip() for text in texts_in(value, _STRUCTURE)]
    return bool(texts) and all(any(text in whole for whole in read) for text in texts)


def teacher_number(record: Record, teachers: Sequence[str]) -> int:
    """The place among the `teachers` of the one that a row names, or `UNNAMED`."""
    if is_empty(value := cell_at(record.columns, TEACHER_ID)):
        return UNNAMED
    names, name = list(map(plain_name, teachers)), plain_name(re.sub(r"(?<=\d)\.0$", "", str(value).strip()))
    if name not in names:
        raise UserError(
            f"{record.place}: {TEACHER_ID} is {reprlib.repr(value)}, and the teachers are {listed(list(teachers))}. "
            "Mend the row, or add that teacher."
        )
    return names.index(name)


def teacher_only(row: Columns, content: Content) -> dict[str, str]:
    """`CONTEXT` goes before the turns, and `PROMPT` takes the place of the last question."""
    found: dict[str, list[str]] = {CONTEXT: [], PROMPT: []}
    if not is_empty(value := row.take(CONTEXT)):
        passages = row.texts(value)
        found[CONTEXT].append(as_string(value if passages is None else "\n\n".join(passages), CONTEXT))
    for column in row.filled() if row.reading.teacher_columns else ():
        name, value = plain_name(column), row.peek(column)
        if _IN_ADDITION.fullmatch(name) and not is_empty(value) and (name != "privileged" or as_flag(value) is None):
            found[CONTEXT].append(as_string(_as_text(row.take(column), row), column))
        elif _OWN_PROMPT.fullmatch(name) and isinstance(content, Conversation):
            _add_own_prompt(row, column, content, found)
    texts = {name: text for name, parts in found.items() if (text := "\n\n".join(parts).strip())}
    if texts and isinstance(content, Document):
        raise BadRow(
            "teacher_context needs a prompt and an answer, as plain text runs on from one row into the next. Name the "
            "text `completion`, beside a `prompt`, or leave the column out with data.rename.teacher_context=null."
        )
    return texts


def _as_text(value: Any, row: Columns) -> str:
    if isinstance(turns := parsed(value), list) and all(map(is_turn, turns)):
        return "\n\n".join(turn["content"] for turn in row.turns(turns))
    passages = row.texts(value)
    return json.dumps(value, ensure_ascii=False, default=str) if passages is None else "\n\n".join(passages)


def _add_own_prompt(row: Columns, column: str, conversation: Conversation, found: dict[str, list[str]]) -> None:
    """Tools differ on whether such a column is the teacher's whole prompt. One that holds the question is."""
    name, value = plain_name(column), row.peek(column)
    if isinstance(turns := parsed(value), list) and turns and all(map(is_turn, turns)):
        turns = row.turns(turns)
    elif isinstance(value, str):
        turns = [{"role": "user", "content": as_string(value, column)}]
    else:
        return
    row.take(column)
    shared = [(turn["role"], turn["content"].strip()) for turn in conversation.messages]
    question = next((text for role, text in reversed(shared) if role == "user"), "")
    rules = next((text for role, text in shared[:1] if role == "system"), "")
    for turn in (turn for turn in turns if (turn["role"], turn["content"].strip()) not in shared):
        if turn["role"] == "system" and rules in turn["content"]:
            found[CONTEXT].append(turn["content"].replace(rules, "", 1).strip())
        elif turn["role"] == "user" and question in turn["content"] and not found[PROMPT]:
            found[PROMPT].append(turn["content"])
        else:
            way = f"data.rename.{name}=teacher_context" if turn["content"] == value else "A column teacher_context"
            raise BadRow(
                f"{column} doesn't hold the row's own prompt, so it isn't clear how the teacher is to see it. {way} "
                f"puts text before that prompt, for the teacher alone, and data.rename.{name}=null leaves this out."
            )
