"""A request to an API, wherever in a row it lies, with the columns of one for OpenAI's Chat Completions."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.api_turns import is_item
from nemo_kd.data.rows.cells import bare_name, by_bare_name, is_empty, parsed
from nemo_kd.data.rows.content import BadRow
from nemo_kd.data.rows.nesting import Fields, Steps, as_nested, objects_in, steps_of, taken_out
from nemo_kd.data.rows.turns import is_turn

TURNS = ("messages", "conversations", "conversation", "contents")
ANSWERS = ("completion", "response", "output", "answer", "chosen", "solution")
_PROMPTS = (*TURNS, "prompt", "instruction", "question", "problem", "input")
_IN_SETTINGS = ("systeminstruction", "tools", "chattemplatekwargs", "continuefinalmessage")


def holds_a_prompt(fields: Fields, names: tuple[str, ...] = (*_PROMPTS, "text", "inputids", "chosen")) -> bool:
    """As a column of its own, and not further in."""
    found = (value for name, value in fields.items() if bare_name(name) in names)
    return any(is_turn(value) or (isinstance(value, str | list) and not _is_a_request(value)) for value in found)


def _is_a_request(text: Any) -> bool:
    return any(map(is_turn, Fields(as_nested(text) or {}).objects(*TURNS)))


def place_of_request(fields: Fields, named: str | None) -> Steps:
    """Empty if it is the row itself. `named` is the user's name for the turns or the prompt."""
    if named:
        steps = (name,) if (name := fields.name(bare_name(named))) else steps_of(named) or (named,)
        value, outer = (parsed(taken_out(fields, each)[0]) if each else None for each in (steps, steps[:-1]))
        if isinstance(value, dict) and not is_turn(value) and holds_a_prompt(Fields(value), (*TURNS, "input")):
            return steps
        return steps[:-1] if isinstance(outer, dict) and value is not None else ()
    kinds: list[Callable[[Fields], object]] = [
        lambda inner: holds_a_prompt(inner, TURNS),
        lambda inner: holds_a_prompt(inner, _PROMPTS) and inner.name("model"),
        lambda inner: holds_a_prompt(inner, _PROMPTS),
    ]
    places = (list(objects_in(fields, fits)) for fits in kinds if not holds_a_prompt(fields))
    return only_place(next(filter(None, places), []), "a prompt")


def only_place(places: list[Steps], what: str) -> Steps:
    if len(places) > 1:
        one, other = (".".join(steps) for steps in places[:2])
        raise BadRow(f"{what} is nested in both {one} and {other}. Leave one out, as with data.rename.{other}=null.")
    return places[0] if places else ()


def as_chat(request: Fields, reply: Fields, notices: set[Notice]) -> None:
    """A reply of the Responses API repeats the instructions and the tools."""
    for column in ("config", "extra_body") if request.name("model", "contents") else ():  # of the APIs' libraries
        if settings := Fields(as_nested(request.get(column)) or {}):
            request |= {name: settings.pop(name) for name in list(settings) if bare_name(name) in _IN_SETTINGS}
            request[column] = settings
    _from_gemini(request, notices)
    of_responses = _from_responses(request, reply, notices)
    if any("text" in block for block in request.objects("system")):
        request["system"] = parsed(request.take("system"))
    if tools := request.objects("tools"):
        request[request.name("tools") or ""] = list(_chat_tools(tools, of_responses))


def _from_gemini(request: Fields, notices: set[Notice]) -> None:
    contents = parsed(request.find("contents"))
    contents = contents if isinstance(contents, list) else [contents]
    has_turns = any(isinstance(each, dict) and "parts" in each for each in contents)
    if (
        request.name(*TURNS) == request.name("contents")
        and (has_turns or request.name("model"))
        and request.take("contents")
    ):
        request["messages"] = contents if has_turns else [{"parts": contents}]
    if request.name("messages") and request.take("cachedcontent"):
        notices.add(Notice("stored", "cachedContent"))
    if not request.name("system") and (rules := request.take("systeminstruction")):
        request["system"] = content.get("parts", content) if isinstance(content := parsed(rules), dict) else rules


def _from_responses(request: Fields, reply: Fields, notices: set[Notice]) -> bool:
    items = request.objects("input")
    if not request.name("input") or request.name("messages", "instruction", "inputids"):
        return False
    if not (reply or request.name("model") or any(map(is_item, items))) or request.name(*ANSWERS):
        if not request.name("system") and (rules := request.take("instructions")):  # beside a plain `output`
            request["system"] = rules
        return False
    text, rules = request.take("input"), Fields(rules=request.take("instructions") or reply.find("instructions"))
    opening = rules.objects("rules") or [{"role": "system", "content": rules["rules"]}] * bool(rules["rules"])
    request["messages"] = opening + (items or [{"role": "user", "content": text}])
    request.setdefault("tools", reply.find("tools"))
    for name in ("previous_response_id", "conversation", "prompt"):
        if not is_empty(request.take(bare_name(name)) or reply.find(bare_name(name))):
            notices.add(Notice("stored", name))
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
