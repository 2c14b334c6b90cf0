"""Finding each piece of a conversation in its rendering, and the notice for a piece that is lost there.

Searching for the text wouldn't do: an answer such as "4" is also in the question. So the conversation is rendered
once more with a pair of marks around each piece, and the marks show what the template did with it.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nemo_kd.data.chat.template import HIDDEN_THINK_END, Template, TemplateFails, TextSpan
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.content import REASONING_FIELDS, Message, reasoning_field

_MARK = re.compile(r"zQ(\d+)([JK])Qz")  # letters, which no escaping changes
_WORD = re.compile(r"\w+")
_THINK_TAG = re.compile(f"(</?think>|{HIDDEN_THINK_END})")
_MODE_FLAG = re.compile(r"((?<!\S)/(?:no_?think|think|system_override)(?!\S))")  # for the template, which may remove it
_STRUCTURE = ("role", "weight", "type", "required")
_IDS = ("id", "tool_call_id")  # templates compare these and check their length, so they can't be marked
_CONTENT = {"system": "system", "developer": "system", "user": "prompt", "assistant": "answer"}
_IN_WORDS = {
    "system": "the system prompt",
    "prompt": "a user's turn",
    "answer": "an answer",
    "reasoning": "the reasoning",
    "tool_calls": "a tool call (`tool_calls`)",
    "content": "a tool's result",
    "tools": "the definitions in `tools`",
    "documents": "the `documents`",
}


@dataclass
class Traced:
    """A piece of a conversation, and what the template did with it."""

    turn: int | None
    """None in an attachment."""
    name: str
    """Of the turn's field or the attachment. Reasoning inside an answer is called `<think>`."""
    text: str
    spans: list[TextSpan] = field(default_factory=list)
    """Where it stands, as far as that is known."""
    kept: float = 0
    """The share of it that was rendered."""


def trace(template: Template | None, messages: list[Message], attachments: dict[str, Any], text: str) -> list[Traced]:
    """`text` is what the template makes of them."""
    marker = _Marker()
    turns = [marker.turn(index, turn) for index, turn in enumerate(messages)]
    extras = {name: marker.value(None, name, value) for name, value in attachments.items()}
    try:
        unmarked, seen = _read_marks(template.given(extras).text(turns) if template else "", marker.marked)
    except TemplateFails:
        unmarked, seen = "", set()
    for number, piece in enumerate(marker.marked):
        if unmarked != text:  # the template looks at the text itself, so the marks have changed what it does
            at = text.find(piece.text) if text.count(piece.text) == 1 else -1
            piece.spans = [(at, at + len(piece.text))] if at >= 0 else []
            piece.kept = _share(piece.text, text) if number in seen or not unmarked or len(piece.text) > 20 else 0
        elif number in seen:
            shown = [text[start:end] for start, end in piece.spans] or [text]
            piece.kept = min(max(_share(piece.text, each) for each in shown), 1 if piece.spans else 0.5)
    for piece in marker.bare:
        before = [other.spans[0][1] for other in marker.marked if other.spans and other.turn == (piece.turn or 0) - 1]
        piece.kept = piece.text.lower() in text[min(before, default=0) :].lower()
    return marker.marked + marker.bare


class _Marker:
    def __init__(self) -> None:
        self.marked: list[Traced] = []
        self.bare: list[Traced] = []
        """Ids and numbers, which can only be searched for."""

    def turn(self, index: int, turn: Message) -> Message:
        marked = {
            name: value if name in _STRUCTURE or name == "content" else self.value(index, name, value)
            for name, value in turn.items()
        }
        parts = (_THINK_TAG if turn["role"] == "assistant" else _MODE_FLAG).split(turn["content"])
        for at in range(0, len(parts), 2):
            is_reasoning = parts[at + 1 : at + 2] in (["</think>"], [HIDDEN_THINK_END])
            parts[at] = self._text(index, "<think>" if is_reasoning else "content", parts[at])
        return marked | {"content": "".join(parts)}

    def value(self, turn: int | None, name: str, value: Any, is_argument: bool = False) -> Any:
        if isinstance(value, list):
            return [self.value(turn, name, item, is_argument) for item in value]
        if isinstance(value, dict):
            return {
                key: item
                if key in (*_STRUCTURE, *_IDS) and not is_argument and not isinstance(item, dict)
                else self.value(turn, name, item, is_argument or key == "arguments")
                for key, item in value.items()
            }
        if isinstance(value, str) and name not in _IDS:
            return self._text(turn, name, value)
        if value is not None and turn is not None and (is_argument or name != "tool_calls"):
            self.bare.append(Traced(turn, name, str(value)))
        return value

    def _text(self, turn: int | None, name: str, text: str) -> str:
        """White space stays outside the marks, for the template to trim."""
        if not (core := text.strip()):
            return text
        number, start = len(self.marked), len(text) - len(text.lstrip())
        self.marked.append(Traced(turn, name, core))
        return f"{text[:start]}zQ{number}JQz{core}zQ{number}KQz{text[start + len(core) :]}"


def _read_marks(marked: str, pieces: list[Traced]) -> tuple[str, set[int]]:
    """The text without them, and the pieces that had at least one of theirs. Fills in the spans."""
    parts = _MARK.split(marked)
    at, opened, seen = len(parts[0]), {}, set()
    for digits, side, following in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        seen.add(number := int(digits[:12]))
        if side == "J":
            opened[number] = at
        elif number in opened and number < len(pieces):
            pieces[number].spans.append((opened.pop(number), at))
        at += len(following)
    return "".join(parts[::3]), seen


def _share(text: str, shown: str) -> float:
    """How much of `text` is in `shown`. Escaping it, or changing its white space, loses nothing."""
    if text in shown:
        return 1
    words, at, found = _WORD.findall(text), 0, 0
    for word in words:
        for form in (word, json.dumps(word)[1:-1]):
            if (where := shown.find(form, at, at + 200 + len(form) if found else None)) >= 0:
                at, found = where + len(form), found + len(word)
                break
    visible = len("".join(text.split()))
    return min(found / sum(map(len, words)) if words else 1, len("".join(shown.split())) / visible, 1)


def untagged(piece: Traced, given: list[Message]) -> Notice:
    return Notice("untagged", _IN_WORDS[_subject(piece, given)])


def losses(lost: list[Traced], shown: list[Traced], given: list[Message], *, has_history: bool) -> Iterator[Notice]:
    """`given` are the turns as the user spelled them. `has_history` if the template treats earlier reasoning apart."""
    partly_shown = {(piece.turn, piece.name) for piece in shown}
    shown_in_turn = {(piece.turn, piece.text) for piece in shown}
    for piece in lost:
        turn, subject = {} if piece.turn is None else given[piece.turn], _subject(piece, given)
        if subject != "tool_calls" and turn and (piece.turn, piece.text) in shown_in_turn:
            continue  # a second copy, as logs have of reasoning
        if subject not in _IN_WORDS:
            yield Notice.of_field(piece.name, piece.text, is_text=isinstance(turn.get(piece.name), str))
        elif piece.kept > 0.5 or (piece.turn, piece.name) in partly_shown:
            yield Notice("changed", _IN_WORDS[subject])
        elif subject == "reasoning":
            is_earlier = has_history and piece.turn != len(given) - 1
            yield Notice("earlier_reasoning" if is_earlier else subject, reasoning_field(turn) or piece.name)
        else:
            yield Notice(subject) if subject in _CONTENT.values() else Notice("template", _IN_WORDS[subject])


def _subject(piece: Traced, messages: list[Message]) -> str:
    if piece.name == "<think>" or piece.name in REASONING_FIELDS:
        return "reasoning"
    if piece.name == "content" and piece.turn is not None:
        return _CONTENT.get(messages[piece.turn]["role"], "content")
    return piece.name
