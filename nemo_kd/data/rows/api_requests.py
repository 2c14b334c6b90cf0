"""A request to an API, wherever in a row it lies, with the columns of one for OpenAI's Chat Completions."""

from collections.abc import Callable

from nemo_kd.data.corpus.notices import Notice
from nemo_kd.data.rows.api_tools import chat_tools
from nemo_kd.data.rows.api_turns import is_item
from nemo_kd.data.rows.cells import bare_name, parsed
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
        request[request.name("tools") or ""] = list(chat_tools(tools, of_responses))
    if is_nested and (preferred := request.take("preferredoutput")):  # OpenAI's format for preferences
        request |= {"chosen": preferred, "rejected": request.take("nonpreferredoutput")}


def _is_the_only_prompt(request: Fields, column: str) -> bool:
    return bool(request.name(column)) and not holds_a_prompt(request, tuple({*PROMPTS, "inputids"} - {column}))


def _from_gemini(request: Fields, reply: Fields, is_sent: bool) -> None:
    has_turns = any("parts" in each for each in request.objects("contents"))
    if (has_turns and not request.name("messages")) or (is_sent and _is_the_only_prompt(request, "contents")):
        given = parsed(request.take("contents"))
        parts = given if isinstance(given, list) else [given]
        are_turns = any(isinstance(each, dict) and "parts" in each for each in parts)
        # Its library may have run the tools itself, and then has the turns that were sent last.
        history = reply.objects("automaticfunctioncallinghistory")
        request["messages"] = history or (parts if are_turns else [{"parts": parts}])
    if not request.name("system") and (rules := request.take("systeminstruction")):
        request["system"] = content.get("parts", content) if isinstance(content := parsed(rules), dict) else rules


def _from_responses(request: Fields, reply: Fields, is_sent: bool) -> bool:
    """Whether it is a request for OpenAI's Responses, whose reply repeats the instructions and the tools."""
    items, rules = request.objects("input"), reply.find("instructions")
    has_input = request.name("input") and not request.name("messages", "instruction", "inputids")
    if has_input and not request.name("system") and isinstance(request.find("instructions"), str):
        rules = request.take("instructions")
    if is_sent:
        is_one = items or _is_the_only_prompt(request, "input")
    else:
        is_one = (any(map(is_item, items)) or (items and rules)) and not request.name(*ANSWERS)
    if not (has_input and is_one):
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
