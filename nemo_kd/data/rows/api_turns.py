"""The turns and tools of OpenAI's Responses, Anthropic and Gemini, in the form that chat templates expect."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.cells import as_flag, by_bare_name, is_empty
from nemo_kd.data.rows.content import BadRow, Message, without

_ITEM = re.compile(
    r"reasoning\w*|\w+_(call|output|reminder|update)|mcp_\w+|item_reference|compaction\w*|program|additional_tools"
)
_RUN_BY_THE_SERVER = re.compile(r"(server|mcp)_tool_use|\w+_tool_result")
_RUN_BY_GEMINI = {"executablecode", "codeexecutionresult", "toolcall", "toolresponse"}
_KEPT_BY_THE_SERVER = ("item_reference", "compaction")
_NOT_SAID = ("annotations", "citations", "logprobs", "signature", "thoughtSignature", "thought_signature", "thought")


def is_item(value: Any) -> bool:
    """Several of these make up one of the assistant's turns."""
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    return kind == "message" or (bool(_ITEM.fullmatch(kind)) and not (value.get("role") or value.get("from")))


def chat_turns(turn: Any, notices: set[Notice]) -> Iterator[Any]:
    """What is in none of these forms comes back as it is."""
    if not isinstance(turn, dict):
        yield turn
    elif is_item(turn) and turn["type"] != "message":
        yield from _of_an_item(turn, notices)
    else:
        if turn.get("refusal") and is_empty(turn.get("content")):
            turn = turn | {"content": turn["refusal"], "refusal": None}
        if is_item(turn):
            turn = without(turn, "type", "status") | _status(turn)
        if "parts" in turn and "from" not in map(str.lower, turn) and not by_bare_name(turn).get("role"):
            turn = turn | {"role": "user"}
        yield from _without_blocks(turn | {"annotations": None}, notices)


def _status(item: dict[str, Any]) -> Message:
    return {"truncated": True} if item.get("status") in ("incomplete", "in_progress") else {}


def _of_an_item(item: dict[str, Any], notices: set[Notice]) -> Iterator[Message]:
    kind, identity = item["type"], item.get("call_id")
    if kind == "reasoning":
        parts = next(
            (parts for name in ("content", "summary") if isinstance(parts := item.get(name), list) and parts), []
        )
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        if text := "\n\n".join(text for text in texts if isinstance(text, str)):  # else it is encrypted
            yield {"role": "assistant", "thinking": text} | _status(item)
    elif kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
        yield {"role": "assistant", "tool_calls": [_call(identity, item.get("name"), arguments)]} | _status(item)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        yield {"role": "tool", "tool_call_id": identity, "content": _result(item.get("output"))}
    else:
        notices.add(Notice("stored" if kind in _KEPT_BY_THE_SERVER else "server_tool", kind))


def _without_blocks(turn: Message, notices: set[Notice]) -> Iterator[Message]:
    """A result comes in the user's turn, and becomes a turn of its own."""
    name = next((name for name in ("content", "parts") if isinstance(turn.get(name), list)), None)
    if name is None or (turn.get("role") == "tool" and name == "content"):  # where a list may be data
        yield turn
        return
    kept, calls, has_results = [], [], False
    for part in turn[name]:
        fields = by_bare_name(part) if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type"))
        if kind == "tool_use":
            calls.append(_call(part.get("id"), part.get("name"), part.get("input")))
        elif isinstance(call := fields.get("functioncall"), dict):
            calls.append(_call(call.get("id"), call.get("name"), call.get("args")))
        elif kind == "tool_result":
            yield {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": _result(part.get("content"))}
        elif isinstance(result := fields.get("functionresponse"), dict):
            names = {"tool_call_id": result.get("id"), "name": result.get("name")}
            yield {"role": "tool", "content": result.get("response")} | names
        elif _RUN_BY_THE_SERVER.fullmatch(kind) or fields.keys() & _RUN_BY_GEMINI:
            notices.add(Notice("server_tool", min(fields.keys() & _RUN_BY_GEMINI, default=kind)))
        elif kind != "redacted_thinking" and fields.keys() - {"thought", "thoughtsignature"}:
            kept.append(_said(part, kind) if isinstance(part, dict) else part)
        has_results |= kind == "tool_result" or "functionresponse" in fields
    if kept or calls or not has_results:
        yield turn | {name: kept} | ({"tool_calls": calls} if calls and not turn.get("tool_calls") else {})


def _result(content: Any) -> Any:
    """A list in a result's place is one of parts, and never data."""
    if not isinstance(content, list):
        return content
    parts = [_said(part, str(part.get("type"))) if isinstance(part, dict) else {"text": part} for part in content]
    if others := [part for part in parts if not isinstance(part.get("text"), str)]:
        shown = reprlib.repr(others[0])
        raise BadRow(f"a tool's result holds {shown}. Only text can be trained on, and no image or file.")
    return "".join(part["text"] for part in parts)


def _said(part: dict[str, Any], kind: str) -> dict[str, Any]:
    if kind == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if kind == "document" and isinstance(source := part.get("source"), dict) and source.get("type") == "text":
        return {"type": "text", "text": f"{source.get('data')}\n\n"}
    is_thought = as_flag(part.get("thought"))
    rest = {key: value for key, value in part.items() if key not in _NOT_SAID or key == kind}
    return rest | {"type": "thinking"} if is_thought else rest


def _call(identity: Any, name: Any, arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return ({"id": identity} if identity else {}) | {"type": "function", "function": function}


def chat_tools(tools: list[dict[str, Any]], *, of_responses: bool) -> Iterator[Any]:
    """A tool that the server runs has no definition that a model could be shown."""
    for tool, fields in zip(tools, map(by_bare_name, tools), strict=True):
        is_flat = of_responses and fields.get("type") in ("function", "custom") and "name" in fields
        if isinstance(declarations := fields.get("functiondeclarations"), list):
            yield from (_definition(by_bare_name(each)) if isinstance(each, dict) else each for each in declarations)
        elif is_flat or "inputschema" in fields:
            yield _definition(fields)
        elif not (_is_the_servers(fields) or (of_responses and "function" not in fields)):
            yield tool


def _is_the_servers(fields: dict[str, Any]) -> bool:
    is_anthropics = bool(re.search(r"_\d{8}$", str(fields.get("type"))))
    is_geminis = bool(fields.keys() & {"googlesearch", "googlesearchretrieval", "codeexecution", "urlcontext"})
    return is_anthropics or is_geminis


def _definition(fields: dict[str, Any]) -> dict[str, Any]:
    schema = next(filter(None, map(fields.get, ("inputschema", "parametersjsonschema", "parameters"))), None)
    function = {"name": fields.get("name"), "description": fields.get("description"), "parameters": _plain(schema)}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _plain(schema: Any) -> Any:
    """Gemini spells JSON Schema's types in capitals."""
    if not isinstance(schema, dict):
        return list(map(_plain, schema)) if isinstance(schema, list) else schema
    is_geminis = isinstance(kind := schema.get("type"), str) and kind.isupper()
    inner = {key: _plain(value) for key, value in schema.items() if value is not None or not is_geminis}
    return inner | {"type": schema["type"].lower()} if is_geminis else inner
