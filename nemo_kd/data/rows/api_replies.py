"""An API's reply in a row. Loggers name it as they like, so it is known by what it holds."""

import re
from typing import Any

from nemo_kd.data.rows.api_requests import ANSWERS, PROMPTS, only_place
from nemo_kd.data.rows.api_turns import is_item
from nemo_kd.data.rows.cells import bare_name, parsed
from nemo_kd.data.rows.content import BadRow, Reply
from nemo_kd.data.rows.finishing import has_ended
from nemo_kd.data.rows.nesting import Fields, Steps, objects_in, taken_out

_OWN = ("choices", "candidates", "output", "message", "content", "role", "status", "stopreason", "incompletedetails")
_OUTCOMES = ("response", "result", "status")
_ABOUT_THE_ANSWER = re.compile("judg|critic|grad|eval|verif|reward|review")
_AS_PYTHON_PRINTS = re.compile(
    r"(\{'|ChatCompletion\(|Message\(id=).*(finish_?reason|stop_reason)('?: |=)", re.I | re.S
)
_BLANK = {"role": "assistant", "content": ""}


def answers_in(reply: Fields) -> list[Reply]:
    """Empty if this is no reply. A request may ask for several."""
    is_stamped = reply.name("object", "usage")
    choices = reply.objects("choices")
    if choices and all("finish_reason" in each or (is_stamped and "message" in each) for each in choices):
        return [
            _said(each.get("message") or {"content": each.get("text")}, each.get("finish_reason")) for each in choices
        ]
    candidates = [
        (each.get("content") or {}, Fields(each).find("finishreason")) for each in reply.objects("candidates")
    ]
    if candidates and all(
        reason or (isinstance(content, dict) and "parts" in content) for content, reason in candidates
    ):
        return [_said(*each, continues=True) for each in candidates]
    if any(map(is_item, items := reply.objects("output"))) or reply.get("object") == "response":
        return [Reply(items or [_BLANK], not has_ended(reply.find("status")))]
    if reply.find("role") == "assistant" and "content" in reply and reply.name("stopreason", "usage"):
        return [_said({"content": reply.objects("content") or reply.find("content")}, reply.find("stopreason"), True)]
    message = reply.get("message") or taken_out(reply, ("output", "message"))[0]  # of Ollama, and of Bedrock's Converse
    if isinstance(message, dict) and (reason := reply.find("donereason", "stopreason")):
        return [_said(message, reason, continues=True)]
    return []


def _said(turn: Any, reason: Any, continues: bool = False) -> Reply:
    turn = _BLANK | turn | {"role": "assistant"} if isinstance(turn, dict) else turn
    return Reply([turn], not has_ended(reason), continues)


def places_of_replies(row: Fields) -> list[Steps]:
    """No steps lead to one that is the row itself. A reply may also be a prompt's text, or a judge's verdict."""
    if answers_in(row):
        return [()]
    if any(isinstance(text := row.find(name), str) and _AS_PYTHON_PRINTS.match(text[:100_000]) for name in ANSWERS):
        raise BadRow("the answer is an API's reply as Python prints it. Write it as JSON.")
    others = (
        name for name in row if bare_name(name) not in (*PROMPTS, "text") and not _ABOUT_THE_ANSWER.search(name.lower())
    )
    return list(objects_in({name: row[name] for name in others}, answers_in))


def own_answer(row: Fields, places: list[Steps]) -> str | None:
    """The column with an answer that is no API's reply."""
    taken = {steps[0] for steps in places if steps} if places != [()] else {"output"}
    return Fields({name: value for name, value in row.items() if name not in taken}).name(*ANSWERS)


def without_reply(row: Fields, is_nested: bool, named: str | None) -> tuple[Fields, Fields, list[Reply]]:
    """The rest of the row, the reply, and its answers. `named` is the user's name for the answer."""
    places = places_of_replies(row)
    places = [steps for steps in places if steps and bare_name(steps[0]) == bare_name(named or "")] or places
    if not places:
        outcomes = Fields({name: value for name, value in row.items() if bare_name(name) in _OUTCOMES})
        if is_nested and (row.name("error") or any(objects_in(outcomes, _has_failed))):
            rest = {name: value for name, value in row.items() if name not in outcomes and bare_name(name) != "error"}
            return Fields(rest), Fields(), [Reply([_BLANK], is_sent=True)]
        return row, Fields(), []

    own = None if is_nested else own_answer(row, places)
    steps = places[0] if own else only_place(places, "an API's reply")
    is_an_answer = not steps or bare_name(steps[0]) in (*ANSWERS, *_OUTCOMES)
    if own and is_an_answer and steps and bare_name(own) in ("answer", "solution") and not named:
        raise BadRow(
            f"the row has both {own} and an API's reply in {steps[0]}. Leave out the one that is not to be trained on, "
            f"with data.rename.{own}=null or data.rename.{steps[0]}=null."
        )
    if steps:
        found, rest = taken_out(row, steps)
        reply = Fields(parsed(found))
        rest = {name: value for name, value in rest.items() if name != steps[0] or not is_an_answer}  # ids and a status
    else:
        reply, rest = row, {name: value for name, value in row.items() if bare_name(name) not in _OWN}
    return Fields(rest), reply, [answer._replace(is_sent=is_nested or is_an_answer) for answer in answers_in(reply)]


def _has_failed(outcome: Fields) -> bool:
    is_lost = outcome.get("type") in ("errored", "canceled", "expired") or outcome.get("status_code", 200) != 200
    return is_lost or bool(outcome.name("error", "promptfeedback", "code"))
