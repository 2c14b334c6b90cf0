"""The spellings of a tool call, and the way from each to the others."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nemo_kd.data.corpus.notices import Notice
from nemo_kd.data.rows import Message
from nemo_kd.data.rows.cells import parsed
from nemo_kd.data.rows.turns import IS_CALL
from nemo_kd.files.hashing import digest

_REASONING_AND_CALLS = re.compile(r"(\s*<think>.*?</think>\s*)?(.*)", re.DOTALL)


class CallSpelling(NamedTuple):
    flat: bool
    """The name and the arguments stand in the call itself, and not under `function`."""
    as_text: bool = False
    """The arguments are JSON text."""
    with_ids: bool = False
    wants_none: bool = False
    with_new_ids: bool = False
    """It takes only ids of nine letters and digits, as Mistral's do."""


def in_form(item: dict[str, Any], flat: bool) -> dict[str, Any]:
    """A tool or a call, with its name at the top or under `function`."""
    is_nested = isinstance(item.get("function"), dict)
    if flat:
        return (
            {key: value for key, value in item.items() if key != "function"} | item["function"] if is_nested else item
        )
    outer = {key: item[key] for key in ("id", "type") if key in item}
    inner = {key: value for key, value in item.items() if key not in outer}
    return item if is_nested else {"type": "function"} | outer | {"function": inner}


def with_calls(messages: list[Message], spelling: CallSpelling) -> Iterator[Message]:
    numbers, unanswered = itertools.count(1), []

    def fitting(given: Any) -> Any:
        fits = not spelling.with_new_ids or re.fullmatch(r"[A-Za-z0-9]{9}", str(given))
        return given if fits else digest(given)[:9]

    for turn in messages:
        if "tool_calls" in turn:
            calls = [_with_arguments(in_form(call, spelling.flat), spelling.as_text) for call in turn["tool_calls"]]
            if spelling.with_ids:
                calls = [{"id": f"call{next(numbers):05}", "type": "function"} | call for call in calls]
                calls = [call | {"id": fitting(call["id"])} for call in calls]
                unanswered = [call["id"] for call in calls]
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and unanswered:
            turn = turn | {"tool_call_id": fitting(turn.get("tool_call_id", unanswered.pop(0)))}
        yield turn


def _with_arguments(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_arguments(call["function"], as_text)}
    arguments = call.get("arguments")
    if arguments is None:
        if not (name := next((name for name in ("parameters", "args", "input") if name in call), None)):
            return call | {"arguments": "{}" if as_text else {}}
        call = dict(call)
        arguments = call.pop(name)  # as Llama 3, Gemini and Anthropic name them
    if as_text and not isinstance(arguments, str):
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
    return call | {"arguments": arguments if as_text else parsed(arguments)}


def with_call_turns_read(messages: list[Message], notices: set[Notice], *, as_text: bool) -> list[Message]:
    """ShareGPT gives a call a turn of its own, as JSON. For a template that has no calls, that stays `as_text`."""
    result: list[Message] = []
    for given in messages:
        turn = {key: value for key, value in given.items() if key != IS_CALL}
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
    match = _REASONING_AND_CALLS.fullmatch(text)
    assert match
    values = [parsed(part) for part in re.split(r"</?tool_call>", match[2]) if part.strip()]
    calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
    if calls and all(isinstance(call, dict) and call.keys() & {"name", "function"} for call in calls):
        return {"content": match[1] or "", "tool_calls": [in_form(call, flat=False) for call in calls]}
    notices.add(Notice("unparsed_call"))
    return {}
