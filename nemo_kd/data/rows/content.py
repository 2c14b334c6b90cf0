"""What a row can hold, once it is read."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nemo_kd.data.notices import Notice

Message = dict[str, Any]
"""A turn with `role`, and `content` as text. An assistant's turn with `weight` 0 is context only."""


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


@dataclass(frozen=True)
class Tokenized:
    examples: list[tuple[np.ndarray, np.ndarray]]
    """Ids and labels. A row that was packed elsewhere has several."""


Content = Document | Conversation | Tokenized


@dataclass(frozen=True)
class Record:
    place: str
    shape: str
    content: Content
    notices: set[Notice] = field(default_factory=set)
    teacher_context: str = ""


class BadRow(ValueError):
    """What is wrong with a row. Whoever knows the row's place turns it into a `UserError`."""
