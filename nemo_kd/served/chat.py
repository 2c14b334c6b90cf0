"""Answers from any OpenAI-style chat API."""

import json
from typing import Any, NamedTuple

from nemo_kd.config.training import OnPolicyConfig
from nemo_kd.data.rows.cells import parsed
from nemo_kd.data.rows.content import IS_CALL, BadRow, Conversation, Message, reasoning_field
from nemo_kd.data.rows.finish_reasons import has_ended
from nemo_kd.data.rows.turns import read_turn
from nemo_kd.errors import ServerError
from nemo_kd.served.client import Client, Refusal

# By these statuses an API may turn down a single prompt, for its length or its content. The last two may also pass.
_OF_ONE_PROMPT, _UNCERTAIN = (400, 403, 413, 422), (200, 500)
_TRIES = 5


class Said(NamedTuple):
    """An answer, or with no `turn`, why the API gave none."""

    turn: Message | None
    tokens: int = 0
    refusal: str = ""


class Chat:
    def __init__(self, client: Client, model: str, keys: OnPolicyConfig, probe: Conversation, is_private: bool) -> None:
        """The `probe` has all that each prompt will have. What a server says of a private prompt may repeat it."""
        self._client, self._limit, self._takes_seeds = client, "max_tokens", True
        self._max_tokens, self._probe, self._is_private = keys.max_new_tokens, probe, is_private
        self._settings: dict[str, Any] = {"model": model, "temperature": keys.temperature, "top_p": keys.top_p}

    def prove(self, *, is_patient: bool) -> None:
        """APIs differ in the fields that they take, and name the one that they don't."""
        while True:
            try:
                self._ask(self._probe, 0, is_patient=is_patient)
                return
            except Refusal as refusal:
                if self._limit == "max_tokens" and "max_completion_tokens" in refusal.said:
                    self._limit = "max_completion_tokens"
                elif self._takes_seeds and "seed" in refusal.said:
                    self._takes_seeds = False
                elif self._settings.get("top_p") == 1 and "top_p" in refusal.said:
                    del self._settings["top_p"]
                elif self._probe.messages[1:] and refusal.status in (*_OF_ONE_PROMPT, *_UNCERTAIN):
                    raise ServerError(
                        f"{self._client.url} refuses a trial with the system prompt: {self._cause(refusal)}."
                    ) from None
                else:
                    raise

    def answer(self, asked: Conversation, seed: int) -> tuple[Said, bool]:
        """Also whether it was cut off. A prompt is to blame for a refusal only if the probe is answered after it."""
        for _ in range(_TRIES):
            try:
                return self._ask(asked, seed, retries_500=False)
            except Refusal as refusal:
                if refusal.status not in (*_OF_ONE_PROMPT, *_UNCERTAIN):
                    raise
                status, cause = refusal.status, self._cause(refusal)
            self.prove(is_patient=True)
            if status in _OF_ONE_PROMPT:
                break
        return Said(None, refusal=cause), False

    def _cause(self, refusal: Refusal) -> str:
        hidden = f"status {refusal.status}, for a cause that is shown only on a terminal"
        return hidden if self._is_private else refusal.said

    def _ask(self, asked: Conversation, seed: int, **patience: Any) -> tuple[Said, bool]:
        body = self._settings | {"messages": _as_sent(asked.messages), self._limit: self._max_tokens}
        body |= {"seed": seed} if self._takes_seeds else {}
        body |= {"chat_template_kwargs": asked.settings} if asked.settings else {}
        if tools := asked.attachments.get("tools"):
            body["tools"] = [each if "function" in each else {"type": "function", "function": each} for each in tools]
        reply = self._client.call("chat/completions", body, **patience)
        try:
            choice = reply["choices"][0]
            turn = read_turn({"content": ""} | choice["message"] | {"role": "assistant"}, {}, set())
            tokens = int((reply.get("usage") or {}).get("completion_tokens") or 0)
        except (KeyError, IndexError, TypeError, ValueError, BadRow):
            said = self._client.shown(reply)
            raise Refusal(f"{self._client.url} gave no chat completion: {said}.", 200, said) from None
        if turn.get("refusal"):
            return Said(None, refusal=self._cause(Refusal("", 200, self._client.shown(turn["refusal"])))), False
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
