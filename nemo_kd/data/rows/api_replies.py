"""An API's reply in a row, as the answer to the request beside it. Loggers name it as they like."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from nemo_kd.data.rows.api_requests import ANSWERS, TURNS, only_place
from nemo_kd.data.rows.api_turns import is_item
from nemo_kd.data.rows.cells import bare_name, parsed
from nemo_kd.data.rows.content import Reply
from nemo_kd.data.rows.finishing import has_ended
from nemo_kd.data.rows.nesting import Fields, objects_in, taken_out

_OWN = ("choices", "candidates", "output", "content", "role", "status", "stopreason", "incompletedetails")
_BLANK = [{"role": "assistant", "content": ""}]


class _Answer(NamedTuple):
    turns: list[Any]
    reason: Any = None
    """Why it ended."""


def _answers(reply: Fields) -> list[_Answer]:
    """Empty if this is no reply. A request may ask for several."""
    if choices := [each for each in reply.objects("choices") if each.keys() & {"message", "finish_reason"}]:
        turns = (each.get("message") or {"content": each.get("text")} for each in choices)
        return [_said(turn, each.get("finish_reason")) for turn, each in zip(turns, choices, strict=True)]
    candidates = [(each.get("content"), Fields(each).find("finishreason")) for each in reply.objects("candidates")]
    if found := [_said(content or {}, reason) for content, reason in candidates if reason or isinstance(content, dict)]:
        return found
    if any(map(is_item, items := reply.objects("output"))) or reply.get("object") == "response":
        return [_Answer(items or _BLANK, reply.find("status"))]
    if reply.find("role") == "assistant" and reply.name("stopreason", "usage"):
        return [_said({"content": reply.objects("content") or reply.find("content")}, reply.find("stopreason"))]
    return []


def _said(turn: Any, reason: Any) -> _Answer:
    return _Answer([_BLANK[0] | turn | {"role": "assistant"} if isinstance(turn, dict) else turn], reason)


def _has_failed(reply: Fields) -> bool:
    is_lost = reply.get("type") in ("errored", "canceled", "expired") or reply.get("status_code", 200) != 200
    return is_lost or bool(reply.name("error", "promptfeedback"))


def without_reply(row: Fields) -> tuple[Fields, Fields]:
    """The rest of the row, and the reply, which is empty if there is none."""
    if _answers(row):
        return Fields({name: value for name, value in row.items() if bare_name(name) not in _OWN}), row
    places = list(objects_in(row, _answers)) or list(objects_in(_outcomes(row), _has_failed))
    if not places:
        return row, Fields(error=row.take("error")) if row.name("customid", "key") and row.name("error") else Fields()
    has_answer = (name := row.name(*ANSWERS)) and name not in (steps[0] for steps in places)
    steps = places[0] if has_answer else only_place(places, "an API's reply")
    reply, rest = taken_out(row, steps)
    around = _outcomes(rest).keys() & {steps[0]}  # what is left of it are ids and a status
    return Fields({name: value for name, value in rest.items() if name not in around}), Fields(parsed(reply))


def _outcomes(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if bare_name(name) in ("response", "result")}


def answered(request: Fields, reply: Fields, is_sent: bool, has_answer: bool) -> Iterator[Fields]:
    """A row for each answer. A row that `is_sent` is the request itself. Any other may hold its answer already."""
    turns = request.objects(*TURNS)
    is_open = bool(turns) and str(turns[-1].get("role")).lower() in ("assistant", "model")
    is_openais = reply.name("choices", "output") or request.name("url")
    if is_open and is_sent and not is_openais and (reply or request.name("customid", "key")):
        request.setdefault("continue_final_message", True)  # as Anthropic and Gemini do
    answers = _answers(reply) or [_Answer(_BLANK)]
    if not reply or has_answer or request.name(*ANSWERS) or (is_open and not is_sent):
        yield Fields(request | _cut(answers[0]))
        return
    rest = {name: value for name, value in request.items() if bare_name(name) not in ANSWERS}
    for answer in answers:
        columns: dict[str, Any] = {"response": Reply(answer.turns)}
        if is_open and not (request.find("continuefinalmessage") or Fields(turns[-1]).find("prefix", "partial")):
            is_a_copy = [turns[-1].get("content")] == [
                turn.get("content") for turn in Fields(columns).objects("response")
            ]
            columns = {request.name(*TURNS) or "": turns[:-1] + turns[-1:] * (not is_a_copy) + answer.turns}
        yield Fields(rest | columns | _cut(answer))


def _cut(answer: _Answer) -> dict[str, bool]:
    return {} if has_ended(answer.reason) else {"truncated": True}
