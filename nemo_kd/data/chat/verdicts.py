"""Which notice a piece gets that a template didn't show, or doesn't count."""

from collections.abc import Iterator

from nemo_kd.data.chat.tracing import Piece
from nemo_kd.data.corpus.notices import Notice
from nemo_kd.data.rows import Message
from nemo_kd.data.rows.turns import REASONING_FIELDS, reasoning_field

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


def uncounted(piece: Piece, given: list[Message]) -> Notice:
    return Notice("untagged", _IN_WORDS[_subject(piece, given)])


def losses(lost: list[Piece], shown: list[Piece], given: list[Message], *, has_history: bool) -> Iterator[Notice]:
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


def _subject(piece: Piece, messages: list[Message]) -> str:
    if piece.name == "<think>" or piece.name in REASONING_FIELDS:
        return "reasoning"
    if piece.name == "content" and piece.turn is not None:
        return _CONTENT.get(messages[piece.turn]["role"], "content")
    return piece.name
