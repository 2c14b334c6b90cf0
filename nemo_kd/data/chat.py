"""Rendering a conversation, and finding the characters that the assistant wrote."""

import bisect
import re
from datetime import datetime
from typing import TYPE_CHECKING, Any

from nemo_kd.data.shapes import BadRow, Conversation, Message
from nemo_kd.errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Span = tuple[int, int]

_STAND_IN = "\U0010fffd"  # private use, so no template's own text has it
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Some templates print today's date, which would make the same rows different data tomorrow.
_TODAY = datetime(2024, 7, 26)


def _counts(message: Message) -> bool:
    said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(said)


def _shared_start(one: str, other: str) -> int:
    """The length of the common prefix."""
    return bisect.bisect_left(range(len(one)), True, key=lambda last: not other.startswith(one[: last + 1]))


class PlainFormat:
    """With no template: the prompt, the answer and the end token."""

    stop_token: str | None = None

    def __init__(self, start: str, end: str) -> None:
        self._start, self._end = start, end

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        if [message["role"] for message in conversation.messages] != ["user", "assistant"]:
            raise BadRow(
                "this conversation is more than a prompt and an answer, and there is no chat template. "
                "Set data.chat_template, or set data.tokenizer to an instruct model's."
            )
        prompt, answer = (message["content"] for message in conversation.messages)
        if prompt[-1:].strip() and answer[:1].strip():
            prompt += "\n"
        prompt = self._start + prompt.removeprefix(self._start)
        text = prompt + answer.removesuffix(self._end) + self._end
        return text, [(len(prompt), len(text))] if _counts(conversation.messages[1]) else []


class ChatFormat:
    """A tokenizer's template, run by `transformers` in its sandbox."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self._tokenizer = tokenizer
        self._variables = {**tokenizer.special_tokens_map, "strftime_now": _TODAY.strftime}
        added = "|".join(map(re.escape, sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)))
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _STAND_IN}]
        _, found, after = self._render(exchange)[0].partition(_STAND_IN)
        if not found:
            raise BadRow("the chat template leaves out the assistant's text. Set data.chat_template to another.")
        # A turn ends with an added token. A template that is foreign to the tokenizer spells its own as text.
        ending = re.match(rf"\s*({added or '(?!)'}|\S+)", after)
        self.stop_token = ending[1] if ending else None
        ends = f"(?:{added or '(?!)'}|{re.escape(ending[1])})" if ending else "(?!)"
        self._ending = re.compile(rf"\s*{ends}")

    def _render(
        self, messages: list[Message], tools: Any = None, *, tags: bool = False, prompt: bool = False
    ) -> tuple[str, list[Span]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, spans = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self._tokenizer.get_chat_template(tools=tools),
                return_assistant_tokens_mask=tags,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise BadRow(
                f"the chat template fails: {first_line(error)} Mend the row, or set data.chat_template to another."
            ) from error
        return texts[0], spans[0] if tags else []

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the span of each counted answer with its end token."""
        messages, tools = conversation.messages, conversation.tools
        if not any(map(_counts, messages)):
            return "", []
        template = self._tokenizer.get_chat_template(tools=tools)
        if "tool_calls" not in template and any("tool_calls" in message for message in messages):
            # The template drops the calls. What is left of such a turn would teach the student to say nothing.
            messages = [turn if turn["content"].strip() else turn | {"weight": 0} for turn in messages]
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        tagged = bool(_GENERATION_TAG.search(template))
        text, spans = self._render(messages, tools, tags=tagged)
        if tagged:
            spans = [self._through_tagged_ending(text, span) for span in spans]
            if len(spans) != len(turns):
                if any(messages[turn].get("weight") == 0 for turn in turns):
                    raise BadRow(
                        "some answers aren't to count, but the chat template doesn't have one {% generation %} block "
                        "for each answer. Set data.chat_template to one without the tags."
                    )
                return text, spans
        elif not (spans := self._verbatim_answers(text, messages, tools, turns)):
            for turn in turns:
                call = self._tool_call(text, messages[: turn + 1], tools, spans[-1][1] if spans else 0)
                spans.append(call or self._rewritten_answer(text, messages, tools, turn))
        return text, [span for span, turn in zip(spans, turns, strict=True) if _counts(messages[turn])]

    def _through_ending(self, text: str, span: Span) -> Span:
        ending = self._ending.match(text, span[1])
        return (span[0], ending.end()) if ending and span[0] < span[1] else span

    def _through_tagged_ending(self, text: str, span: Span) -> Span:
        """Templates differ on whether the end token is inside the tags."""
        inside = text[span[0] : span[1]].rstrip()
        ending = self._ending.match(text, span[1])
        if ending and self.stop_token and ending[0].strip() == self.stop_token and not inside.endswith(self.stop_token):
            return span[0], ending.end()
        return span

    def _around(self, messages: list[Message], tools: Any, turns: list[int]) -> list[str]:
        """The text around those turns' answers.

        Rendering ever longer beginnings wouldn't do: templates move the system prompt, or treat the last turn apart.
        """
        hollow = list(messages)
        for turn in turns:
            hollow[turn] = {"role": "assistant", "content": _STAND_IN}
        return self._render(hollow, tools)[0].split(_STAND_IN)

    def _verbatim_answers(self, text: str, messages: list[Message], tools: Any, turns: list[int]) -> list[Span]:
        """The usual case, in one more rendering: the template copies each answer, perhaps trimmed. Else empty."""
        if any("tool_calls" in message for message in messages):
            return []
        around = self._around(messages, tools, turns)
        if len(around) != len(turns) + 1:
            return []
        for trim in (str, str.strip):
            rebuilt, spans = around[0], []
            for turn, after in zip(turns, around[1:], strict=True):
                answer = trim(messages[turn]["content"])
                spans.append((len(rebuilt), len(rebuilt) + len(answer)))
                rebuilt += answer + after
            if rebuilt == text:
                return [self._through_ending(text, span) for span in spans]
        return []

    def _tool_call(self, text: str, messages: list[Message], tools: Any, after: int) -> Span | None:
        """The last message's tool call, measured before its result: templates refuse a result with no call."""
        if "tool_calls" not in messages[-1]:
            return None
        so_far = self._render(messages, tools)[0]
        start, end = self._rewritten_answer(so_far, messages, tools, len(messages) - 1)
        found = start if text.startswith(so_far[:end]) else text.find(so_far[start:end], after)
        return (found, found + end - start) if found >= 0 and start < end else None

    def _rewritten_answer(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span:
        """For tool calls and reasoning: whatever changes in the text when this turn is replaced."""
        around = self._around(messages, tools, [turn])
        if len(around) == 1:
            return 0, 0
        start = _shared_start(text, around[0])
        end = len(text) - _shared_start(text[start:][::-1], around[-1][::-1])
        if turn:
            # Where the template itself opens the reasoning, the answer starts as early as generation does.
            bare, prompt = (self._render(messages[:turn], tools, prompt=prompt)[0] for prompt in (False, True))
            if prompt != bare and text.startswith(prompt):
                start = min(start, len(prompt))
        return self._through_ending(text, (start, end))
