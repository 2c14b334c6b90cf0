"""What a row can hold once it is read, and what can be asked of its turns."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nemo_kd.data.batching.samples import IGNORE_INDEX
from nemo_kd.data.notices import Notice
from nemo_kd.errors import UserError

Message = dict[str, Any]
"""A turn with `role`, and `content` as text. An assistant's turn with `weight` 0 is context only."""

REASONING_FIELDS = (
    *("reasoning_content", "thinking", "reasoning", "thought", "thoughts"),
    *("think", "chain_of_thought", "cot", "complex_cot"),
)
"""Also the names of a column that holds the last answer's reasoning."""
IS_CALL = "is_call"
"""Marks an assistant's turn whose text is a tool call."""
IS_CUT = "is_cut"
"""Marks one that was cut off."""
IS_PREFILL = "is_prefill"
"""Marks one that holds only the first words of an answer, which the model is to go on from."""
REPLY = "\0reply"
"""The column that holds a `Reply`. No file has one of that name."""
KEPT = "kept_columns"
"""Lists the columns that `generate` has copied from its input. They say nothing about the new answer."""


class Reply(NamedTuple):
    """One of an API's answers."""

    turns: list[Any]
    is_cut: bool = False
    continues: bool = False
    """That API takes a last turn of the assistant's for a prefill."""
    is_sent: bool = False
    """The row's turns are just what was sent. Otherwise they may end with an answer that was made from this one."""


@dataclass(frozen=True)
class Document:
    blocks: Iterable[str]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    attachments: dict[str, Any] = field(default_factory=dict)
    """`tools` and `documents`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The row's `chat_template_kwargs`."""
    truncated: bool = False
    """The last turn is an answer that was cut off, and so gets no end token."""
    stop_token: str = ""
    """What ended the last answer, if the template would write another token there."""

    def without_blank_answer(self) -> "Conversation":
        """An answer's column that is empty gives a last turn with nothing in it."""
        if self.messages and self.messages[-1]["role"] == "assistant" and is_blank(self.messages[-1]):
            return replace(self, messages=self.messages[:-1])
        return self


@dataclass(frozen=True)
class Tokenized:
    examples: list[tuple[np.ndarray, np.ndarray]]
    """Ids and labels. A row that was packed elsewhere has several."""


@dataclass(frozen=True)
class Continuation:
    """Text that a model continued, with no template around it."""

    prompt: str
    answer: str
    truncated: bool
    stop_token: str


Content = Document | Conversation | Tokenized


@dataclass(frozen=True)
class Record:
    place: str
    shape: str
    content: Content
    notices: set[Notice] = field(default_factory=set)
    teacher_only: dict[str, str] = field(default_factory=dict)
    """`teacher_context`, and `teacher_prompt` in the place of the last question."""
    marks: tuple[str, ...] = ()
    """Special tokens of the model that generated the answer, which stand in it as text."""
    text: "Record | Continuation | None" = None
    """What its ids stand for, in case they are another tokenizer's."""
    vocabulary: str | None = None
    """The hash of the one that `generate` took the ids from. Empty where an earlier release didn't store it."""
    columns: dict[str, Any] = field(default_factory=dict)
    """All that the row has, after `data.rename`."""
    unread: tuple[str, ...] = ()
    """The names of those that gave nothing to the `content`."""

    @property
    def conversation(self) -> Conversation | None:
        content = self.text.content if isinstance(self.text, Record) else self.content
        return content if isinstance(content, Conversation) else None

    @property
    def is_prompt_alone(self) -> bool:
        """Whether it awaits its answer."""
        if isinstance(content := self.content, Tokenized):
            return bool(content.examples) and all((labels == IGNORE_INDEX).all() for _, labels in content.examples)
        messages = content.without_blank_answer().messages if isinstance(content, Conversation) else []
        if all(map(is_blank, messages)):
            return False
        return messages[-1]["role"] in ("user", "tool", "ipython") or IS_PREFILL in messages[-1]


class BadRow(ValueError):
    """What is wrong with a row. `naming_the_row` turns it into a `UserError`."""


@contextmanager
def naming_the_row(place: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"{place}: {error}") from None
    except RecursionError:
        raise UserError(f"{place}: the row is nested too deeply. Mend or remove it.") from None


def without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def reasoning_field(message: Message) -> str | None:
    return next(
        (name for name in REASONING_FIELDS if isinstance(text := message.get(name), str) and text.strip()), None
    )


def inline_reasoning(message: Message) -> tuple[str, str] | None:
    """The reasoning that opens an answer's text, and the rest. A template may have written the `<think>` itself."""
    before, closed, answer = message["content"].lstrip().partition("</think>")
    reasoning = before.removeprefix("<think>")
    is_a_mention = reasoning == before and before.endswith((" ", "`")) and answer.startswith((" ", "`"))
    if message["role"] != "assistant" or not closed or is_a_mention or "<think>" in reasoning:
        return None
    return reasoning.strip(), answer.lstrip()


def answer_of(message: Message) -> str:
    """A turn's text, and a line of JSON for each of its calls."""
    calls = (call.get("function", call) for call in message.get("tool_calls") or () if isinstance(call, dict))
    lines = (json.dumps({key: call.get(key) for key in ("name", "arguments")}, ensure_ascii=False) for call in calls)
    return "\n".join(filter(None, [message.get("content"), *lines]))


def is_blank(message: Message) -> bool:
    return not (message["content"].strip() or message.get("tool_calls") or reasoning_field(message))


def counts(message: Message) -> bool:
    """Whether the turn has loss tokens."""
    return message["role"] == "assistant" and message.get("weight") != 0 and not is_blank(message)


def as_context(messages: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def as_prefill(turn: Message) -> Message:
    is_one = turn["role"] == "assistant" and "tool_calls" not in turn and not is_blank(turn)
    return turn | {IS_PREFILL: True, "weight": 0} if is_one else turn
