"""A request to an API, wherever in a row it lies, with the columns of one for OpenAI's Chat Completions."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.api_turns import is_item
from nemo_kd.data.rows.cells import bare_name, by_bare_name, parsed
from nemo_kd.data.rows.content import BadRow
from nemo_kd.data.rows.nesting import Fields, Steps, as_nested, objects_in, steps_of, taken_out
from nemo_kd.data.rows.turns import is_turn

TURNS = ("messages", "conversations", "conversation", "contents")
ANSWERS = ("completion", "response", "output", "answer", "chosen", "solution")
PROMPTS = (*TURNS, "prompt", "instruction", "question", "problem", "input")
_IN_SETTINGS = ("systeminstruction", "tools", "cachedcontent", "chattemplatekwargs", "continuefinalmessage")


def holds_a_prompt(fields: Fields, names: tuple[str, ...] = PROMPTS) -> bool:
    """As a column of its own, and not further in."""
    found = (value for name, value in fields.items() if bare_name(name) in names and value is not None)
    return any(is_turn(value) or not isinstance(value, dict) for value in found)


def place_of_request(fields: Fields, named: str | None, has_reply: bool, has_answer: bool) -> Steps:
    """Empty if it is the row itself. `named` is the user's name for the turns or the prompt."""
    if named:
        steps = (name,) if (name := fields.name(bare_name(named))) else steps_of(named) or (named,)
        value, outer = (parsed(taken_out(fields, each)[0]) if each else None for each in (steps, steps[:-1]))
        if isinstance(value, dict) and not is_turn(value) and holds_a_prompt(Fields(value), (*TURNS, "input")):
            return steps
        return steps[:-1] if isinstance(outer, dict) and value is not None else ()
    kinds: list[Callable[[Fields], object]] = [
        lambda inner: inner.objects(*TURNS) or (has_reply and holds_a_prompt(inner, TURNS)),
        lambda inner: holds_a_prompt(inner) and inner.name("model", "instructions") and not has_answer,
        lambda inner: holds_a_prompt(inner) and (has_reply or inner.name(*ANSWERS)) and not has_answer,
    ]
    if holds_a_prompt(fields, (*PROMPTS, "text", "inputids", "chosen")):
        # Beside a whole exchange, a logger may show a part of it.
        kinds = kinds[:1] if has_reply and not has_answer and not fields.name(*TURNS, "inputids") else []
    return only_place(next(filter(None, (list(objects_in(fields, fits)) for fits in kinds)), []), "a prompt")


def only_place(places: list[Steps], what: str) -> Steps:
    if len(places) > 1:
        one, other = (".".join(steps) for steps in places[:2])
        raise BadRow(f"{what} is nested in both {one} and {other}. Leave one out, as with data.rename.{other}=null.")
    return places[0] if places else ()


def as_chat(request: Fields, reply: Fields, is_nested: bool, notices: set[Notice]) -> None:
    for column in ("config", "extra_body") if request.name("model", "contents") else ():  # of the APIs' libraries
        if settings := Fields(as_nested(request.get(column)) or {}):
            request |= {name: settings.pop(name) for name in list(settings) if bare_name(name) in _IN_SETTINGS}
            request[column] = settings
    is_sent = is_nested or bool(reply)
    _from_gemini(request, reply, is_sent)
    of_responses = _from_responses(request, reply, is_sent)
    for name in ("previous_response_id", "cachedContent", *("conversation", "prompt") * of_responses):
        if (is_sent or request.name("messages")) and (request.take(bare_name(name)) or reply.find(bare_name(name))):
            notices.add(Notice("stored", name))
    if (blocks := request.objects("system")) and all(isinstance(block.get("text"), str) for block in blocks):
        request[request.name("system") or ""] = "\n\n".join(block["text"] for block in blocks)
    if tools := request.objects("tools"):
        request[request.name("tools") or ""] = list(_chat_tools(tools, of_responses))
    if is_nested and (preferred := request.take("preferredoutput")):  # OpenAI's format for preferences
        request |= {"chosen": preferred, "rejected": request.take("nonpreferredoutput")}


def _is_the_only_prompt(request: Fields, column: str) -> bool:
    return bool(request.name(column)) and not holds_a_prompt(request, tuple({*PROMPTS, "inputids"} - {column}))


def _from_gemini(request: Fields, reply: Fields, is_sent: bool) -> None:
    has_turns = any("parts" in each for each in request.objects("contents"))
    if (has_turns and not request.name("messages")) or (is_sent and _is_the_only_prompt(request, "contents")):
        contents = parsed(request.take("contents"))
        contents = contents if isinstance(contents, list) else [contents]
        contents = (
            contents if any(isinstance(each, dict) and "parts" in each for each in contents) else [{"parts": contents}]
        )
        request["messages"] = reply.objects("automaticfunctioncallinghistory") or contents
    if not request.name("system") and (rules := request.take("systeminstruction")):
        request["system"] = content.get("parts", content) if isinstance(content := parsed(rules), dict) else rules


def _from_responses(request: Fields, reply: Fields, is_sent: bool) -> bool:
    """Its reply repeats the instructions and the tools."""
    items = request.objects("input")
    is_its_input = request.name("input") and not request.name("messages", "instruction", "inputids")
    rules = (request.take("instructions") if is_its_input and not request.name("system") else None) or reply.find(
        "instructions"
    )
    is_one = is_sent or any(map(is_item, items)) or (items and rules)
    if not (is_one and is_its_input and (items or _is_the_only_prompt(request, "input"))) or (
        not is_sent and request.name(*ANSWERS)
    ):
        request |= {"system": rules} if isinstance(rules, str) and not request.name("system") else {}
        return False
    opening = rules if isinstance(rules, list) else [{"role": "system", "content": rules}] * bool(rules)
    text = request.take("input")
    request["messages"] = opening + (items or [{"role": "user", "content": text}])
    request.setdefault("tools", reply.find("tools"))
    for name in ("text", "reasoning"):  # settings, with names that mean more in other rows
        if isinstance(parsed(request.find(name)), dict):
            request.take(name)
    return True


def _chat_tools(tools: list[Any], of_responses: bool) -> Iterator[Any]:
    """An API's definitions of tools, as Chat Completions has them. A server's own tool has none that a model sees."""
    for tool in map(parsed, tools):
        fields = by_bare_name(tool) if isinstance(tool, dict) else {}
        if isinstance(declarations := fields.get("functiondeclarations"), list):
            yield from (_definition(by_bare_name(each)) if isinstance(each, dict) else each for each in declarations)
        elif "inputschema" in fields or (
            of_responses and fields.get("type") in ("function", "custom") and "name" in fields
        ):
            yield _definition(fields)
        elif not _is_the_servers(fields, of_responses):
            yield tool


def _is_the_servers(fields: dict[str, Any], of_responses: bool) -> bool:
    is_anthropics = bool(re.search(r"_\d{8}$", str(fields.get("type"))))
    is_geminis = bool(fields.keys() & {"googlesearch", "googlesearchretrieval", "codeexecution", "urlcontext"})
    return is_anthropics or is_geminis or (of_responses and "function" not in fields)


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
