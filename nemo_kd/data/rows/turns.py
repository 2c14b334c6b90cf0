"""The turns of a conversation, from the spellings of OpenAI, ShareGPT, NeMo and the common fine-tuning tools."""

import json
import reprlib
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.api_turns import chat_turns, is_item
from nemo_kd.data.rows.cells import Renames, as_flag, as_list, as_object, as_string, is_empty, parsed, renamed
from nemo_kd.data.rows.content import IS_CALL, IS_CUT, REASONING_FIELDS, BadRow, Message, as_prefill, without
from nemo_kd.data.rows.finish_reasons import take_cut, take_flag

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
_TEXT_FIELDS = ("value", "content", "text", "parts")
_TEXT_PARTS = ("text", "input_text", "output_text")
_COUNTS = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"),
    *("train", "training", "trainable", "learn"),
)
_FLAGS = {**dict.fromkeys(_COUNTS, True), "masked": False}  # the value that has a turn trained on
_PARTIAL_FLAGS = ("train_detail", "training_detail")
_KNOWN = {"role", "from", "tool_calls", "function_call", *_TEXT_FIELDS, *_FLAGS, *REASONING_FIELDS}


def has_known_role(turn: dict[str, Any]) -> bool:
    return any(plain_name(key) in ("role", "from") and str(role).lower() in _ROLES for key, role in turn.items())


def is_turn(value: Any) -> bool:
    names = set(map(plain_name, value)) if isinstance(value, dict) else set()
    return bool(names & {"role", "from"} and names & _KNOWN - {"role", "from"})


def read_turns(turns: list[Any], renames: Renames, notices: set[Notice]) -> list[Message]:
    messages: list[Message] = []
    for given in map(parsed, turns):
        for message in (_finished(read_turn(turn, renames, notices)) for turn in chat_turns(given, notices)):
            goes_on = messages and is_item(given) and message["role"] == messages[-1]["role"] == "assistant"
            messages.append(_merged(messages.pop(), message) if goes_on else message)
    return messages


def _finished(message: Message) -> Message:
    if message["role"] != "assistant" or message.keys() <= _KNOWN:
        return message
    is_prefill = [take_flag(message, name) for name in ("prefix", "partial")]  # as Mistral and Moonshot name it
    is_cut = take_cut(message)
    return as_prefill(message) if any(is_prefill) else message | {IS_CUT: True} if is_cut else message


def _merged(first: Message, second: Message) -> Message:
    texts = {name: "\n\n".join(filter(None, (first.get(name), second.get(name)))) for name in ("content", "thinking")}
    joined = texts | {"tool_calls": first.get("tool_calls", []) + second.get("tool_calls", [])}
    return first | second | {name: value for name, value in joined.items() if value}


def read_turn(turn: Any, renames: Renames, notices: set[Notice]) -> Message:
    """Fields with no meaning here stay, as a template may know them."""
    message = renamed(turn, renames, notices) if isinstance(turn, dict) else turn
    if isinstance(message, dict) and not message.keys() <= _KNOWN:
        message = {plain if (plain := plain_name(key)) in _KNOWN else key: value for key, value in message.items()}
    if not isinstance(message, dict) or not message.keys() & {"role", "from"}:
        raise BadRow(f"a turn is {reprlib.repr(turn)}. It needs `role` and `content`, or `from` and `value`.")
    has_text = any(name in message for name in (*_TEXT_FIELDS, "tool_calls", "function_call", *REASONING_FIELDS))
    message = {key: value for key, value in message.items() if value is not None}
    given = message.pop("from", None) or message.get("role")
    if (role := _ROLES.get(speaker := str(given).strip().lower())) is None:
        raise BadRow(f"a turn has the role {given!r}. Use system, user, assistant or tool.")
    if not has_text and message.keys() - {"role", *_FLAGS}:
        raise BadRow(f"a turn is {reprlib.repr(turn)}. It needs `content`: name that field with data.rename.")
    message["role"] = role
    _read_text(message, notices)
    _read_flags(message, notices)
    calls = [parsed(call) for call in as_list(message.pop("tool_calls", None), "tool_calls")]
    if call := as_object(message.pop("function_call", None), "function_call"):
        calls.append({"type": "function", "function": call})
    calls = [_with_a_function(call) for call in calls]
    if speaker in _CALLERS and not calls:
        message[IS_CALL] = True
    if not all(isinstance(call, dict) for call in calls):
        raise BadRow(f"tool_calls is {reprlib.repr(calls)}. Each call must be an object with a name and arguments.")
    return message | {"tool_calls": calls} if calls else message


def _with_a_function(call: Any) -> Any:
    """One of OpenAI's custom tools takes a single text."""
    if not isinstance(call, dict) or not isinstance(custom := call.get("custom"), dict):
        return call
    function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    return without(call, "custom") | {"type": "function", "function": function}


def _read_text(message: Message, notices: set[Notice]) -> None:
    given = [message.pop(name) for name in _TEXT_FIELDS if name in message]
    filled = [value for value in given if not is_empty(value)]
    value = next(iter(filled + given), None)
    if any(other != value for other in filled):
        notices.add(Notice("second_text"))
    parts = value if isinstance(value, list) else [value]
    if message["role"] == "tool" and isinstance(value, dict | list | bool) and not any(map(_is_part, parts)):
        parts = [json.dumps(value, ensure_ascii=False, default=str)]  # a result that is data
    message["content"] = ""
    for part in parts:
        if not isinstance(part, dict):
            message["content"] += as_string(part, "a turn's content")
        elif part.get("type") in REASONING_FIELDS:
            message["thinking"] = as_string(message.get("thinking"), "thinking") + _text_of(part, notices)
        elif part.get("type") in _TEXT_PARTS or (part.get("type") is None and "text" in part):
            message["content"] += _text_of(part, notices)
        else:
            raise BadRow(
                f"a turn holds {reprlib.repr(part)}. Only text can be trained on, and no image or sound. "
                "A call goes in `tool_calls`, and its result in a turn with the role tool."
            )


def _is_part(value: Any) -> bool:
    """Whether something in a tool's result is one of OpenAI's parts, and no data that happens to have a `text`."""
    if not isinstance(value, dict):
        return False
    is_text = value.get("type") in _TEXT_PARTS and len(value.keys() - {"annotations", "cache_control"}) <= 2
    return is_text or value.keys() == {"text"} or value.get("type") in ("image_url", "input_image")


def _text_of(part: dict[str, Any], notices: set[Notice]) -> str:
    rest = {key: value for key, value in part.items() if key != "type" and value is not None}
    names = ("text", str(part.get("type")), "value", "content")
    value = rest.pop(next((key for key in names if key in rest), ""), None)
    if any(as_flag(rest[name]) != wanted for name, wanted in _FLAGS.items() if name in rest):
        raise BadRow(f"{reprlib.repr(part)} leaves out a part of a turn. Only whole turns can be, with `weight`: 0.")
    notices.update(Notice.of_field(key, other, is_text=False) for key, other in rest.items() if not is_empty(other))
    if isinstance(value, list):  # Mistral nests the parts of its reasoning
        parts = (_text_of(item, notices) if isinstance(item, dict) else as_string(item, "a part") for item in value)
        return "".join(parts)
    return as_string(value, "a turn's content")


def _read_flags(message: Message, notices: set[Notice]) -> None:
    """Turn each tool's way of saying whether a turn is trained on into `weight`."""
    if name := next((name for name in _PARTIAL_FLAGS if message.get(name)), None):
        raise BadRow(f"{name} leaves out a part of a turn. Only whole turns can be, with `weight`: 0.")
    verdicts = {}
    for name in [name for name in message if name in _FLAGS]:
        if (flag := as_flag(value := message.pop(name))) is not None:
            verdicts[name] = flag == _FLAGS[name]
        elif not is_empty(value):
            raise BadRow(f"a turn has the {name} {reprlib.repr(value)}. Use 1 or 0, or true or false.")
    if len(set(verdicts.values())) > 1:
        raise BadRow(
            f"a turn's {' and '.join(verdicts)} disagree on whether it counts. Leave one out with data.rename."
        )
    for name, verdict in verdicts.items():
        message["weight"] = int(verdict)
        if verdict and message["role"] != "assistant":
            notices.add(Notice("flag", name))
