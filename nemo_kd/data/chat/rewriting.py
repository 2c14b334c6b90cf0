"""Turns made ready for a template: an earlier template's frame taken off, calls read, and reasoning put in place."""

import re
from typing import Any

from nemo_kd.config.data import Reasoning
from nemo_kd.data.chat.dialect import Dialect, in_form
from nemo_kd.data.chat.template import HIDDEN_THINK_END
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.cells import parsed
from nemo_kd.data.rows.content import IS_CALL, REASONING_FIELDS, Message, inline_reasoning, reasoning_field, without

_FRAME = re.compile(
    r"<\|(?:im_start|start_header_id|user|assistant|start)\|>|\[INST\]|<start_of_turn>|<\uff5cUser\uff5c>"
)
_OPENING_REASONING = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_SHORTEST_HEADER = 7  # characters, as in [/INST]; an ordinary prompt may well end with "A:"
_RESULT = re.compile(r"\s*<tool_response>(.*?)</tool_response>\s*", re.DOTALL)
_ANY_REASONING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


def without_frame(turn: Message, dialect: Dialect, notices: set[Notice]) -> Message:
    """Take off what this very template has put around a prompt or an answer before, and notice any other frame."""
    text, stop = turn["content"], dialect.end_of_turn
    if turn["role"] == "assistant" and stop in dialect.own_tokens and text.rstrip().endswith(stop):
        text = text.rstrip().removesuffix(stop)
    before, after = dialect.headers
    if turn["role"] == "user" and len(after.strip()) >= _SHORTEST_HEADER and text.rstrip().endswith(after.rstrip()):
        inside = text.rstrip().removesuffix(after.rstrip()).removeprefix(dialect.start_of_text)
        if before and inside.startswith(before):
            text = inside.removeprefix(before)
        else:
            notices.add(Notice("framed", after.strip().splitlines()[-1]))
    if turn["role"] == "tool" and "<tool_response>" in dialect.template.source and (result := _RESULT.fullmatch(text)):
        text = result[1].strip() if "<tool_response>" not in result[1] else text
    token = next((token for token in sorted(dialect.own_tokens) if token in text), None)
    token = token or ((match := _FRAME.search(text)) and match[0])
    if token and not any(notice.kind == "framed" for notice in notices):  # one for each row is enough
        notices.add(Notice("framed", token))
    return turn | {"content": text}


def lists_the_tools(turn: Message, tools: list[Any]) -> bool:
    """Whether a system prompt already defines them all."""
    names = [in_form(tool, flat=True).get("name") for tool in tools if isinstance(tool, dict)]
    is_system = turn["role"] == "system" and "parameters" in turn["content"]
    return is_system and bool(names) and all(str(name) in turn["content"] for name in names)


def with_call_turns_read(messages: list[Message], notices: set[Notice], *, as_text: bool) -> list[Message]:
    """ShareGPT gives a call a turn of its own, as JSON. For a template that has no calls, that stays `as_text`."""
    result: list[Message] = []
    for given in messages:
        turn = without(given, IS_CALL)
        if IS_CALL in given and not as_text:
            turn |= _calls_in(turn["content"], notices)
            before = result[-1] if result else {}
            is_only_calls = not turn["content"] and turn.keys() - {"weight"} == {"role", "content", "tool_calls"}
            if is_only_calls and before.get("role") == "assistant" and before.get("weight", 1) == turn.get("weight", 1):
                before["tool_calls"] = before.get("tool_calls", []) + turn["tool_calls"]
                continue
        result.append(turn)
    return result


def _calls_in(text: str, notices: set[Notice]) -> Message:
    reasoning = match[0] if (match := _OPENING_REASONING.match(text)) else ""
    values = [parsed(part) for part in re.split(r"</?tool_call>", text[len(reasoning) :]) if part.strip()]
    calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
    if calls and all(isinstance(call, dict) and call.keys() & {"name", "function"} for call in calls):
        return {"content": reasoning, "tool_calls": [in_form(call, flat=False) for call in calls]}
    notices.add(Notice("unparsed_call"))
    return {}


def place_reasoning(messages: list[Message], mode: Reasoning, dialect: Dialect | None) -> list[Message]:
    """`dialect` is None where there is no template."""
    if mode == "as_given":
        return messages
    # The turns since the last question are one reply, of which a model sees all the reasoning as it generates.
    reply = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
    return [
        _placed(turn, mode, dialect, is_reply=index > reply) if turn["role"] == "assistant" else turn
        for index, turn in enumerate(messages)
    ]


def _placed(turn: Message, mode: Reasoning, dialect: Dialect | None, *, is_reply: bool) -> Message:
    field, (reasoning, answer) = reasoning_field(turn), _taken_apart(turn)
    if mode == "drop":
        return without(turn, *REASONING_FIELDS) | {"content": _ANY_REASONING.sub("", answer)}
    if reasoning is None:
        return turn
    copies = ("", turn[field] if field else "")
    rest = {key: value for key, value in turn.items() if key not in REASONING_FIELDS or value not in copies}
    knows_tags = dialect is not None and dialect.knows_think_tags
    is_cut_off = dialect is not None and knows_tags and not dialect.keeps_think_tags

    if mode == "auto":
        fields = dialect.reasoning_fields(with_a_call="tool_calls" in turn) if dialect else []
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
