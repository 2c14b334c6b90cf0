"""Putting an answer's reasoning where the template will show it."""

from nemo_kd.config.data import Reasoning
from nemo_kd.data.chat.dialect import Dialect
from nemo_kd.data.chat.template import HIDDEN_THINK_END
from nemo_kd.data.rows import Message
from nemo_kd.data.rows.turns import REASONING_FIELDS, inline_reasoning, reasoning_field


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
    field, inline = reasoning_field(turn), inline_reasoning(turn)
    if field:
        reasoning, answer = turn[field].strip(), turn["content"]
        reasoning = reasoning.removeprefix("<think>").removesuffix("</think>").strip()
        answer = inline["answer"].lstrip() if inline and inline["reasoning"].strip() in ("", reasoning) else answer
    elif inline:
        reasoning, answer = inline["reasoning"].strip(), inline["answer"].lstrip()
    else:
        return turn
    same = ("", turn[field]) if field else ("",)
    bare = {key: value for key, value in turn.items() if key not in REASONING_FIELDS or value not in same}
    if mode == "drop":
        return {key: value for key, value in bare.items() if key not in REASONING_FIELDS} | {"content": answer}
    if dialect and mode == "auto" and (fields := dialect.reasoning_fields):
        if field in fields:
            return turn | {"content": answer}
        if field or not (dialect.knows_think_tags and dialect.keeps_think_tags):
            return bare | {"content": answer, fields[0]: reasoning}
    if field and mode == "auto" and not (dialect and dialect.knows_think_tags):
        return turn  # the model may not know what reasoning is, so this is for the user to decide
    is_cut_off = bool(dialect and dialect.knows_think_tags and not dialect.keeps_think_tags)
    gap = "" if is_cut_off and not is_reply else "\n\n"  # in a history, it would be left in front of the answer
    text = f"<think>\n{reasoning}\n</think>{gap}{answer}" if field else turn["content"]
    if is_cut_off and is_reply:
        text = text.lstrip() if text.lstrip().startswith("<think>") else f"<think>\n{text.lstrip()}"
        text = text.replace("</think>", HIDDEN_THINK_END)
    return bare | {"content": text}
