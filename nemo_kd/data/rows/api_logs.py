"""From an API's request and reply, as they were logged, to rows with every column at the top.

Loggers name and nest the two as they like, so each is known by what it holds. The request gets the columns of one for
OpenAI's Chat Completions.
"""

import re
from collections.abc import Callable
from typing import Any

from nemo_kd.config.data import DataConfig, plain_name
from nemo_kd.data.notices import Notice
from nemo_kd.data.readings import reading_of
from nemo_kd.data.rows.api_turns import chat_tools, is_item
from nemo_kd.data.rows.cells import (
    Cells,
    Renames,
    Steps,
    as_nested,
    bare_name,
    objects_in,
    parsed,
    renamed,
    steps_of,
    taken_out,
)
from nemo_kd.data.rows.content import REPLY, BadRow, Reply, without
from nemo_kd.data.rows.finish_reasons import has_ended, is_about_the_end
from nemo_kd.data.rows.turns import is_turn

_OF_AN_API = {"choices", "candidates", "contents", "role", "object", "instructions", "systeminstruction", "tools"}
_MAY_HOLD_PARTS = {"input", "output", "system"}
_TURNS = ("messages", "conversations", "conversation", "contents")
_ANSWERS = ("completion", "response", "output", "answer", "chosen", "solution")
_PROMPTS = (*_TURNS, "prompt", "instruction", "question", "problem", "input")
_IN_SETTINGS = ("systeminstruction", "tools", "cachedcontent", "chattemplatekwargs", "continuefinalmessage")
_OWN = ("choices", "candidates", "output", "message", "content", "role", "status", "stopreason", "incompletedetails")
_OUTCOMES = ("response", "result", "status")
_ABOUT_THE_ANSWER = re.compile("judg|critic|grad|eval|verif|reward|review")
_AS_PYTHON_PRINTS = re.compile(
    r"(\{'|ChatCompletion\(|Message\(id=).*(finish_?reason|stop_reason)('?: |=)", re.I | re.S
)
_OPENS_A_REPLY = re.compile(
    r'\s*\{.{0,1000}?("id":\s*"(chatcmpl-|resp_|msg_)|"object":\s*"(chat\.completion|response)"'
    r'|"(choices|candidates)":\s*\[\s*\{\s*"(index|message|content|finish_?reason)"'
    r'|"type":\s*"message",\s*"role":\s*"assistant")',
    re.I | re.S,
)
_BLANK = {"role": "assistant", "content": ""}


class Flattener:
    def __init__(self, config: DataConfig, renames: Renames) -> None:
        self._config, self._renames, self._reads_logs = config, renames, reading_of(config).api_logs
        self._named = config.messages_column or config.prompt_column
        self._paths = [name for name in (config.text_column, config.completion_column, *config.rename) if name]
        nested = [steps for name in (self._named or "", *self._paths) if len(steps := steps_of(name)) > 1]
        self.outermost = {plain_name(steps[0]) for steps in nested}
        """The columns that keys reach into."""

    def rows(self, values: dict[str, Any], notices: set[Notice]) -> list[dict[str, Any]]:
        config = self._config
        if not self._reads_logs:
            return [renamed(values, self._renames, notices)]
        if self.outermost:
            values = _lifted(_with_its_end(values, config.completion_column), self._paths)
        values = renamed(values, self._renames, notices)
        if not (self.outermost or _may_hold_a_log(values)):
            return [values]
        row = Cells(values)
        return [row] if row.name(bare_name(config.text_column or "\0")) else self._exchanges(row, notices)

    def _exchanges(self, row: Cells, notices: set[Notice]) -> list[dict[str, Any]]:
        named, answer_column = self._named, self._config.completion_column
        logged, replies = row, places_of_replies(row)
        if steps := _place_of_request(row, named, replies):
            request, rest = taken_out(row, steps)
            given = {name: value for name, value in parsed(request).items() if value is not None}
            row = Cells(rest | renamed(given, self._renames, notices))
        elif named:
            row = Cells(_lifted(row, [named]))
        if named and not (steps or row.name(bare_name(named))):
            return [row]
        replies = replies if row is logged else places_of_replies(row)
        row, reply, answers = _without_reply(row, replies, answer_column, is_nested=bool(steps))
        answers = answers[:1] if answer_column and row.name(bare_name(answer_column)) else answers
        is_a_text = isinstance(asked := row.find("request"), str) and not asked.lstrip().startswith("{")
        if answers and is_a_text and not (named or holds_a_prompt(row)):
            row["prompt"] = row.take("request")
        if answers and not (steps or named or holds_a_prompt(row) or row.name("inputids")):
            if row.name("text") and not answers[0].is_sent:
                return [row]
            if broken := [name for name, cell in row.items() if isinstance(parsed(cell), str) and cell[:1] == "{"]:
                raise BadRow(f"{broken[0]} begins as a request does, but is not valid JSON. Mend or remove the row.")
            raise BadRow(
                "the row holds an API's reply without its request. If a column has the prompt, name it with "
                "data.prompt_column. For a batch, name both files, as in data.path=[requests.jsonl,results.jsonl]."
            )
        # In Anthropic's and Gemini's batches, a request that ends with the assistant's turn has a prefill.
        if steps[-1:] == ("params",) or (steps and row.name("key") and row.name("contents")):
            row.setdefault("continue_final_message", bool(row.name("customid", "key")) and not answers)
        _as_chat(row, reply, notices, is_nested=bool(steps))
        row = _under(named, row) if named else row
        if answers and not row.name(*_TURNS, "inputids"):
            row.take("text")  # a copy of the answer, which would make the row plain text
        if answers and answer_column and not row.name(bare_name(answer_column)):
            row[answer_column] = None
        return [row | {REPLY: answer} for answer in answers] or [row]


def _may_hold_a_log(values: dict[str, Any]) -> bool:
    """Most rows plainly don't, and are spared the search."""
    if {"model", "input", "response"} <= set(map(bare_name, values)):
        return True
    for name, value in values.items():
        opening = value[:32].lstrip()[:1] if isinstance(value, str) else "[" * isinstance(value, list)
        if isinstance(value, dict) or opening == "{" or (name := bare_name(name)) in _OF_AN_API:
            return True
        if (opening == "[" and name in _MAY_HOLD_PARTS) or (opening and name in _ANSWERS and "(" in value[:16]):
            return True
    return False


def _under(named: str, row: Cells) -> Cells:
    """The column that a key names has come out of another, or has become `messages`."""
    own = row.name(bare_name(named), *map(bare_name, steps_of(named)[-1:]), *_TURNS)
    return Cells({named if name == own else name: value for name, value in row.items()})


def _with_its_end(values: dict[str, Any], path: str | None) -> dict[str, Any]:
    """With what the objects around a nested answer say of how it ended."""
    steps = steps_of(path or "")
    for around in (parsed(taken_out(values, steps[:depth])[0]) for depth in range(1, len(steps))):
        if isinstance(around, dict):
            values = values | {name: value for name, value in around.items() if is_about_the_end(name, value)}
    return values


def _lifted(values: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """With a column for each of these paths that leads to a value. A column that has dots in its name comes first."""
    for path in paths:
        if len(steps := steps_of(path)) > 1 and plain_name(path) not in map(plain_name, values):
            found, rest = taken_out(values, steps)
            values = values if found is None else rest | {path: found}
    return values


def holds_a_prompt(fields: Cells, names: tuple[str, ...] = _PROMPTS) -> bool:
    """As a column of its own, and not further in."""
    found = (value for name, value in fields.items() if bare_name(name) in names and value is not None)
    return any(is_turn(value) or not isinstance(value, dict) for value in found)


def _place_of_request(fields: Cells, named: str | None, replies: list[Steps]) -> Steps:
    """Empty if it is the row itself. `named` is the user's name for the turns or the prompt."""
    if named:
        steps = (name,) if (name := fields.name(bare_name(named))) else steps_of(named) or (named,)
        value, outer = (parsed(taken_out(fields, each)[0]) if each else None for each in (steps, steps[:-1]))
        if isinstance(value, dict) and not is_turn(value) and holds_a_prompt(Cells(value), (*_TURNS, "input")):
            return steps
        return steps[:-1] if isinstance(outer, dict) and value is not None else ()
    has_reply, has_answer = bool(replies), _own_answer(fields, replies)
    kinds: list[Callable[[Cells], object]] = [
        lambda inner: inner.objects(*_TURNS) or (has_reply and holds_a_prompt(inner, _TURNS)),
        lambda inner: holds_a_prompt(inner) and inner.name("model", "instructions") and not has_answer,
        lambda inner: holds_a_prompt(inner) and (has_reply or inner.name(*_ANSWERS)) and not has_answer,
        lambda inner: inner.name("input") and inner.name("model", "instructions"),
    ]
    if holds_a_prompt(fields, (*_PROMPTS, "text", "inputids", "chosen")):
        # Beside a whole exchange, a logger may show a part of it.
        kinds = kinds[:1] if has_reply and not has_answer and not fields.name(*_TURNS, "inputids") else []
    return _only_place(next(filter(None, (list(objects_in(fields, fits)) for fits in kinds)), []), "a prompt")


def _only_place(places: list[Steps], what: str) -> Steps:
    if len(places) > 1:
        one, other = (".".join(steps) for steps in places[:2])
        raise BadRow(f"{what} is nested in both {one} and {other}. Leave one out, as with data.rename.{other}=null.")
    return places[0] if places else ()


def _as_chat(request: Cells, reply: Cells, notices: set[Notice], *, is_nested: bool) -> None:
    for column in ("config", "extra_body") if request.name("model", "contents") else ():  # of the APIs' libraries
        if settings := Cells(as_nested(request.get(column)) or {}):
            request |= {name: settings.pop(name) for name in list(settings) if bare_name(name) in _IN_SETTINGS}
            request[column] = settings
    is_sent = is_nested or bool(reply)
    _from_gemini(request, reply, is_sent=is_sent)
    of_responses = _from_responses(request, reply, is_sent=is_sent)
    for name in ("previous_response_id", "cachedContent", *("conversation", "prompt") * of_responses):
        if (is_sent or request.name("messages")) and (request.take(bare_name(name)) or reply.find(bare_name(name))):
            notices.add(Notice("stored", name))
    if (blocks := request.objects("system")) and all(isinstance(block.get("text"), str) for block in blocks):
        request[request.name("system") or ""] = "\n\n".join(block["text"] for block in blocks)
    if tools := request.objects("tools"):
        request[request.name("tools") or ""] = list(chat_tools(tools, of_responses=of_responses))
    if isinstance(parsed(request.find("thinking")), dict) and request.name("model"):  # Anthropic's setting
        request.take("thinking")
    if is_nested and (preferred := request.take("preferredoutput")):  # OpenAI's format for preferences
        request |= {"chosen": preferred, "rejected": request.take("nonpreferredoutput")}


def _is_the_only_prompt(request: Cells, column: str) -> bool:
    return bool(request.name(column)) and not holds_a_prompt(request, tuple({*_PROMPTS, "inputids"} - {column}))


def _from_gemini(request: Cells, reply: Cells, *, is_sent: bool) -> None:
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


def _from_responses(request: Cells, reply: Cells, *, is_sent: bool) -> bool:
    """Whether it is a request for OpenAI's Responses, whose reply repeats the instructions and the tools."""
    items, rules = request.objects("input"), reply.find("instructions")
    has_input = request.name("input") and not request.name("messages", "instruction", "inputids")
    if has_input and not request.name("system") and isinstance(request.find("instructions"), str):
        rules = request.take("instructions")
    is_a_pair = request.name("output", "chosen")  # which has a shape of its own
    if is_sent or (request.name("model") and request.name("response") and not is_a_pair):
        is_one = items or _is_the_only_prompt(request, "input")
    else:
        is_one = (any(map(is_item, items)) or (items and rules)) and not is_a_pair
    if not (has_input and is_one):
        request |= {"system": rules} if isinstance(rules, str) and not request.name("system") else {}
        return False
    opening = rules if isinstance(rules, list) else [{"role": "system", "content": rules}] * bool(rules)
    text = request.take("input")
    request["messages"] = opening + (items or [{"role": "user", "content": text}])
    request.setdefault(request.name("tools") or "tools", reply.find("tools"))
    for name in ("text", "reasoning"):  # settings, with names that mean more in other rows
        if isinstance(parsed(request.find(name)), dict):
            request.take(name)
    return True


def _answers_in(reply: Cells) -> list[Reply]:
    """Empty if this is no reply. A request may ask for several."""
    is_stamped, choices = reply.name("object", "usage"), reply.objects("choices")
    if choices and all("finish_reason" in each or (is_stamped and "message" in each) for each in choices):
        turns = [each.get("message") or {"content": each.get("text")} for each in choices]
        return [_reply(turn, each.get("finish_reason")) for turn, each in zip(turns, choices, strict=True)]
    candidates = [(each.get("content") or {}, Cells(each).find("finishreason")) for each in reply.objects("candidates")]
    if candidates and all(reason or (isinstance(turn, dict) and "parts" in turn) for turn, reason in candidates):
        return [_reply(*each, continues=True) for each in candidates]
    if any(map(is_item, items := reply.objects("output"))) or reply.get("object") == "response":
        return [Reply(items or [_BLANK], not has_ended(reply.find("status")))]
    if reply.find("role") == "assistant" and "content" in reply and reply.name("stopreason", "usage"):
        content = reply.objects("content") or reply.find("content")
        return [_reply({"content": content}, reply.find("stopreason"), continues=True)]
    message = reply.get("message") or taken_out(reply, ("output", "message"))[0]  # of Ollama, and of Bedrock's Converse
    if isinstance(message, dict) and (reason := reply.find("donereason", "stopreason")):
        return [_reply(message, reason, continues=True)]
    return []


def _reply(turn: Any, reason: Any, *, continues: bool = False) -> Reply:
    turn = _BLANK | turn | {"role": "assistant"} if isinstance(turn, dict) else turn
    return Reply([turn], not has_ended(reason), continues)


def places_of_replies(row: Cells) -> list[Steps]:
    """No steps lead to one that is the row itself. A reply may also be a prompt's text, or a judge's verdict."""
    if _answers_in(row):
        return [()]
    for text in (cell for cell in map(row.find, _ANSWERS) if isinstance(cell, str)):
        if _AS_PYTHON_PRINTS.match(text[:100_000]):
            raise BadRow("the answer is an API's reply as Python prints it. Write it as JSON.")
        if _OPENS_A_REPLY.match(text) and isinstance(parsed(text), str):
            raise BadRow("the answer begins as an API's reply does, but is not valid JSON. Mend or remove the row.")
    verdicts = [name for name in row if _ABOUT_THE_ANSWER.search(name.lower())]
    return list(objects_in(without(row.other_than(*_PROMPTS, "text"), *verdicts), _answers_in))


def _own_answer(row: Cells, places: list[Steps]) -> str | None:
    """The column with an answer that is no API's reply."""
    taken = {steps[0] for steps in places if steps} if places != [()] else {"output"}
    return Cells(without(row, *taken)).name(*_ANSWERS)


def _without_reply(
    row: Cells, places: list[Steps], named: str | None, *, is_nested: bool
) -> tuple[Cells, Cells, list[Reply]]:
    """The rest of the row, the reply, and its answers. `named` is the user's name for the answer."""
    places = [steps for steps in places if steps and bare_name(steps[0]) == bare_name(named or "")] or places
    if not places:
        outcomes = Cells({name: value for name, value in row.items() if bare_name(name) in _OUTCOMES})
        if is_nested and (row.name("error") or any(objects_in(outcomes, _has_failed))):
            return row.other_than(*_OUTCOMES, "error"), Cells(), [Reply([_BLANK], is_sent=True)]
        return row, Cells(), []

    own = None if is_nested else _own_answer(row, places)
    steps = places[0] if own else _only_place(places, "an API's reply")
    is_an_answer = not steps or bare_name(steps[0]) in (*_ANSWERS, *_OUTCOMES)
    if own and is_an_answer and steps and bare_name(own) in ("answer", "solution") and not named:
        raise BadRow(
            f"the row has both {own} and an API's reply in {steps[0]}. Leave out the one that is not to be trained on, "
            f"with data.rename.{own}=null or data.rename.{steps[0]}=null."
        )
    if steps:
        found, rest = taken_out(row, steps)
        reply = Cells(parsed(found))
        rest = without(rest, steps[0]) if is_an_answer else rest  # what is left of it is ids and a status
    else:
        reply, rest = row, row.other_than(*_OWN)
    return (Cells(rest), reply, [answer._replace(is_sent=is_nested or is_an_answer) for answer in _answers_in(reply)])


def _has_failed(outcome: Cells) -> bool:
    is_lost = outcome.get("type") in ("errored", "canceled", "expired") or outcome.get("status_code", 200) != 200
    return is_lost or bool(outcome.name("error", "promptfeedback", "code"))
