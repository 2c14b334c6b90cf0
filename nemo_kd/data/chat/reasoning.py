"""Putting an answer's reasoning where the template will show it."""

import re

from nemo_kd.config.data import Reasoning
from nemo_kd.data.chat.dialect import Dialect
from nemo_kd.data.chat.template import HIDDEN_THINK_END
from nemo_kd.data.rows import Message
from nemo_kd.data.rows.turns import REASONING_FIELDS, inline_reasoning, reasoning_field

_ANY_REASONING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


def place_reasoning(messages: list[Message], mode: Reasoning, dialect: Dialect | None) -> list[Message]:
    """`dialect` is None where there is no template."""
    if mode == "as_given":
        return messages
    # The turns since the last question are one reply, of which a model sees all the reasoning as it writes.
    reply = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
    return [
        _placed(turn, mode, dialect, index > reply) if turn["role"] == "assistant" else turn
        for index, turn in enumerate(messages)
    ]


def _placed(turn: Message, mode: Reasoning, dialect: Dialect | None, is_reply: bool) -> Message:
    field, (reasoning, answer) = reasoning_field(turn), _taken_apart(turn)
    if mode == "drop":
        rest = {key: value for key, value in turn.items() if key not in REASONING_FIELDS}
        return rest | {"content": _ANY_REASONING.sub("", answer)}
    if reasoning is None:
        return turn
    copies = ("", turn[field] if field else "")
    rest = {key: value for key, value in turn.items() if key not in REASONING_FIELDS or value not in copies}
    knows_tags = dialect is not None and dialect.knows_think_tags
    is_cut_off = dialect is not None and knows_tags and not dialect.keeps_think_tags

    if mode == "auto":
        fields = dialect.reasoning_fields("tool_calls" in turn) if dialect else []
        if field in fields:
            return turn | {"content": answer}
        if fields and (field or is_cut_off or not knows_tags):
            return rest | {"content": answer, fields[0]: reasoning}
        if field and not knows_tags:
            return turn  # the model may not know what reasoning is, so this is for the user to decide

    gap = "" if is_cut_off and not is_reply else "\n\n"  # in a history, it would be left in front of the answer
    text = f"<think>\n{reasoning}\n</think>{gap}{answer}" if field else turn["content"]
    if is_cut_off and is_reply:
        text = text.lstrip() if text.lstrip().startswith("<think>") else f"<think>\n{text.lstrip()}"
        text = text.replace("</think>", HIDDEN_THINK_END)
    return rest | {"content": text}


def _taken_apart(turn: Message) -> tuple[str | None, str]:
    """The reasoning, if there is any, and the answer after it."""
    inline = inline_reasoning(turn)
    if not (field := reasoning_field(turn)):
        return inline or (None, turn["content"])
    reasoning = turn[field].strip().removeprefix("<think>").removesuffix("</think>").strip()
    return reasoning, inline[1] if inline and inline[0] in ("", reasoning) else turn["content"]
