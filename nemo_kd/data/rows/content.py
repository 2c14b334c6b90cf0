"""What a row can hold, once it is read."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nemo_kd.data.corpus.notices import Notice

Message = dict[str, Any]
"""A turn with `role`, and `content` as text. An assistant's turn with `weight` 0 is context only."""


REPLY = "\0reply"
"""The column that holds a `Reply`. No file has one of that name."""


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
    """Special tokens of the model that wrote the answer, which stand in it as text."""
    text: "Record | Continuation | None" = None
    """What its ids stand for, in case they are another tokenizer's."""
    vocabulary: str | None = None
    """The hash of the one that `generate` took the ids from. Empty where an earlier release didn't store it."""

    @property
    def conversation(self) -> Conversation | None:
        content = self.text.content if isinstance(self.text, Record) else self.content
        return content if isinstance(content, Conversation) else None


class BadRow(ValueError):
    """What is wrong with a row. Whoever knows the row's place turns it into a `UserError`."""
