"""Answers from any OpenAI-style chat API."""

import json
from typing import Any, NamedTuple

from nemo_kd.data.rows.cells import parsed
from nemo_kd.data.rows.content import IS_CALL, BadRow, Conversation, Message, reasoning_field
from nemo_kd.data.rows.finish_reasons import has_ended
from nemo_kd.data.rows.turns import read_turn
from nemo_kd.errors import ServerError
from nemo_kd.served.client import Client, Refusal

_OF_ONE_PROMPT = (400, 413, 422)  # statuses by which an API turns down a prompt, for its length or its content
_PROBE_TOKENS = 16


class Said(NamedTuple):
    """An answer, or with no `turn`, why the API gave none."""

    turn: Message | None
    tokens: int = 0
    refusal: str = ""


class Chat:
    def __init__(self, client: Client, model: str, max_tokens: int, temperature: float, top_p: float) -> None:
        self._client, self._limit, self._takes_seeds = client, "max_tokens", True
        self._max_tokens = max_tokens
        self._settings: dict[str, Any] = {"model": model, "temperature": temperature, "top_p": top_p}

    def prove(self, *, is_patient: bool) -> None:
        """APIs differ in the fields that they take, and name the one that they don't."""
        while True:
            try:
                return self._probe(is_patient)
            except Refusal as refusal:
                if self._limit == "max_tokens" and "max_completion_tokens" in refusal.said:
                    self._limit = "max_completion_tokens"
                elif self._takes_seeds and "seed" in refusal.said:
                    self._takes_seeds = False
                elif self._settings.get("top_p") == 1 and "top_p" in refusal.said:
                    del self._settings["top_p"]
                else:
                    raise

    def answer(self, asked: Conversation, seed: int) -> tuple[Said, bool]:
        """Also whether it was cut off."""
        try:
            return self._ask(asked, self._max_tokens, seed, is_patient=True)
        except Refusal as refusal:
            if refusal.status not in _OF_ONE_PROMPT:
                raise
            self._probe(is_patient=True)  # some APIs give the same status once an account is empty
            return Said(None, refusal=refusal.said), False

    def _probe(self, is_patient: bool) -> None:
        self._ask(Conversation([{"role": "user", "content": "Hello"}]), _PROBE_TOKENS, 0, is_patient=is_patient)

    def _ask(self, asked: Conversation, limit: int, seed: int, *, is_patient: bool) -> tuple[Said, bool]:
        body = self._settings | {"messages": _as_sent(asked.messages), self._limit: limit}
        body |= {"seed": seed} if self._takes_seeds else {}
        body |= {"chat_template_kwargs": asked.settings} if asked.settings else {}
        if tools := asked.attachments.get("tools"):
            body["tools"] = [each if "function" in each else {"type": "function", "function": each} for each in tools]
        reply = self._client.call("chat/completions", body, is_patient=is_patient).value
        try:
            choice = reply["choices"][0]
            turn = read_turn({"content": ""} | choice["message"] | {"role": "assistant"}, {}, set())
            tokens = int((reply.get("usage") or {}).get("completion_tokens") or 0)
        except (KeyError, IndexError, TypeError, ValueError, BadRow):
            raise ServerError(f"{self._client.url} gave no chat completion: {self._client.shown(reply)}.") from None
        if turn.get("refusal"):
            return Said(None, refusal=self._client.shown(turn["refusal"])), False
        kept: Message = {name: turn[name] for name in ("role", "content", "tool_calls") if name in turn}
        kept |= {"reasoning_content": turn[field]} if (field := reasoning_field(turn)) else {}
        return Said(kept, tokens), not has_ended(choice.get("finish_reason"))


def _as_sent(messages: list[Message]) -> list[Message]:
    """APIs want an id for each call, and for the result that answers it. Reasoning ends with the user's next turn."""
    sent, unanswered = [], list[str]()
    last_question = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
    for index, turn in enumerate(messages):
        own: Message = {name: turn[name] for name in ("role", "content", "name") if name in turn}
        calls = turn.get("tool_calls")
        if turn.get(IS_CALL) and isinstance(written := parsed(turn["content"]), dict | list):
            own["content"], calls = "", written if isinstance(written, list) else [written]
        if calls:
            own["tool_calls"] = [_call(each, f"call{index:03d}{place:02d}") for place, each in enumerate(calls)]
            unanswered = [each["id"] for each in own["tool_calls"]]
        if turn["role"] in ("tool", "ipython"):
            answered = unanswered.pop(0) if unanswered else ""
            own |= {"role": "tool", "tool_call_id": turn.get("tool_call_id") or answered}
        if index > last_question and (field := reasoning_field(turn)):
            own["reasoning_content"] = turn[field]
        sent.append(own)
    return sent


def _call(call: dict[str, Any], own_id: str) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": function.get("name"), "arguments": arguments}
    return {"id": call.get("id") or own_id, "type": "function", "function": function}
