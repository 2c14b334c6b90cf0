"""From the text that a model wrote to the turn that its template writes so: reasoning, content and tool calls.

A turn of placeholders is rendered, and the template's own text between them is looked for in the answer.
"""

import contextlib
import itertools
import re
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

from nemo_kd.data.chat.arguments import SAMPLE, WRITTEN, calls_in, read_arguments
from nemo_kd.data.chat.calls import in_form
from nemo_kd.data.chat.dialect import Dialect
from nemo_kd.data.chat.stopping import Stops
from nemo_kd.data.chat.template import any_of, loosely
from nemo_kd.data.rows import Message

_PLACEHOLDER = re.compile(rf"(probe_content|probe_call|call\d{{5}}|{WRITTEN})", re.DOTALL)
THINKING = re.compile(r"\s*<think>.*?(</think>|\Z)", re.DOTALL)
_EMPTY_THINKING = re.compile(r"(<think>)?\s*</think>\s*")
_BRACE = re.compile(r"(?=\{)")  # ends a name that its arguments follow at once
# For each call of a turn, whether it has arguments. The most calls come first, as one could swallow the others.
_CALLS = [(True,) * count for count in range(16, 3, -1)]
_CALLS += [each for count in (3, 2, 1) for each in itertools.product((True, False), repeat=count)]


class _Frame(NamedTuple):
    literals: list[str]
    placeholders: list[str]


class AnswerParser:
    def __init__(self, dialect: Dialect, stops: Stops, added: Collection[str]) -> None:
        self._dialect, self._stops, self._any_added = dialect, stops, re.compile(any_of(added))
        self._asked = dialect.after_a_question([], add_generation_prompt=True) + dialect.unwritten_header
        self._frame = cache(self._try)
        self._field = next(iter(dialect.reasoning_fields(True)), "reasoning_content")
        named = [token for token in added if re.search("think|thought|reason", token, re.I) and token != "<think>"]
        closing = [token for token in named if re.search("/|end", token, re.I)]
        self._marks = [*self._around_reasoning(), *itertools.product(sorted({*named} - {*closing}), closing)]

    def turn(self, prompt: str, text: str, is_cut: bool, tools: list[Any]) -> Message:
        """`text` has no stop token. Reasoning between `<think>` tags stays in the content, where any run reads it."""
        text = opened[0] + text if (opened := re.search(r"<think>\s*\Z", prompt)) else text
        thinking = match[0] if (match := THINKING.match(text)) else ""
        reasoning, rest = (None, text[len(thinking) :]) if thinking else self._reasoning(prompt, text, is_cut)
        turn: Message = {"role": "assistant"} | ({self._field: reasoning} if reasoning and reasoning.strip() else {})
        flat = [in_form(tool, flat=True) for tool in tools if isinstance(tool, dict)]
        content, calls = self._content_and_calls(rest, is_cut, {str(tool.get("name")): tool for tool in flat})
        turn["content"] = thinking + content
        return turn | {"tool_calls": [in_form(call, flat=False) for call in calls]} if calls else turn

    def _around_reasoning(self) -> list[tuple[str, str]]:
        """What the template writes in front of it, and between it and the answer."""
        text = self._dialect.after_a_question(
            [{"role": "assistant", "content": "probe_content", self._field: "probe_thought"}]
        )
        before, shown, after = text.partition("probe_content")[0].partition("probe_thought")
        if not shown or "</think>" in after or not after.strip():
            return []
        opening = before.removeprefix(self._asked.rstrip()).strip() if before.startswith(self._asked.rstrip()) else ""
        *_, last = None, *self._any_added.finditer(before)
        return [(opening or before[last.start() if last else 0 :].strip(), after)]

    def _reasoning(self, prompt: str, text: str, is_cut: bool) -> tuple[str | None, str]:
        """And what follows it. Before a call, only the first token of the closing text may be the same."""
        for opening, closing in self._marks:
            opened = loosely(opening, text).match(text.lstrip())
            if not (opened or prompt.rstrip().endswith(opening)):
                continue
            inside = text.lstrip()[opened.end() :] if opened else text
            if whole := loosely(closing, inside).search(inside):
                return inside[: whole.start()], inside[whole.end() :]
            first = self._any_added.search(closing)
            reasoning, closed, rest = inside.partition(first[0] if first else closing)
            if closed or is_cut:
                return reasoning, "" if is_cut and closing.startswith(closed + rest) else rest
        return None, text

    def _content_and_calls(self, text: str, is_cut: bool, tools: dict[str, Any]) -> tuple[str, list[Any]]:
        shapes = _CALLS if self._dialect.spelling_of_calls(False) and not is_cut else []
        for calls, speaks in itertools.product(shapes, (True, False)):
            frame = self._frame(speaks, calls)
            # With no token to mark it and no tool on offer, a call is an answer that happens to be JSON.
            is_marked = frame and (tools or self._any_added.search("".join(frame.literals)))
            if frame and is_marked and (values := _fill(frame, text)) and (found := _calls(frame, values, tools)):
                return dict(zip(frame.placeholders, values, strict=True)).get("probe_content", ""), found
        if (
            not is_cut
            and (mark := self._any_added.search(text))
            and (found := calls_in(text[mark.start() :], self._any_added, tools))
        ):
            return text[: mark.start()].rstrip(), found
        opening, closing = frame.literals if (frame := self._frame(True, ())) else ("", "")
        text = text[opened.end() :] if (opened := loosely(opening, text).match(text)) else text
        return loosely(closing, text, at_the_end=True).sub("", text, count=1), []

    def _try(self, speaks: bool, calls: tuple[bool, ...]) -> _Frame | None:
        """What a model writes after the generation prompt for such a turn, if the template shows all of it."""
        turn: Message = {"role": "assistant", "content": "probe_content" * speaks}
        if calls:
            turn["tool_calls"] = [
                in_form({"name": "probe_call", "arguments": SAMPLE if has else {}}, False) for has in calls
            ]
        text, asked = self._dialect.after_a_question([turn]), re.split("</?think>", self._asked)[0]
        for opening, _ in self._marks:
            asked = asked.partition(opening)[0]
        if not (header := loosely(asked, text).match(text)):
            return None
        parts = _PLACEHOLDER.split(_EMPTY_THINKING.sub("", text[header.end() :], count=1))
        literals, placeholders = parts[::2], parts[1::2]
        literals[-1] = self._stops.pattern.split(literals[-1])[0]
        for opening, closing in self._marks:  # around an empty reasoning
            literals[0] = loosely(opening + closing, literals[0]).sub("", literals[0], count=1)
        shown = [sum(name in each for each in placeholders) for name in ("content", "probe_call", "key")]
        return _Frame(literals, placeholders) if shown == [speaks, len(calls), sum(calls)] else None


def _fill(frame: _Frame, text: str) -> list[str] | None:
    """The text in the place of each placeholder."""
    opening = loosely(frame.literals[0], text).match(text)
    if frame.literals[0].strip() and not opening:
        return None
    values, rest = [], text[opening.end() :] if opening else text
    for number, literal in enumerate(frame.literals[1:], 2):
        is_last = number == len(frame.literals)
        if not (found := (loosely(literal, rest, is_last) if literal or is_last else _BRACE).search(rest)):
            return None
        values.append(rest[: found.start()])
        rest = rest[found.end() :]
    return values


def _calls(frame: _Frame, values: list[str], tools: dict[str, Any]) -> list[dict[str, Any]]:
    """Empty if one is malformed."""
    filled = list(zip(frame.placeholders, values, strict=True))
    written = [
        (placeholder, value)
        for placeholder, value in filled
        if placeholder == "probe_call" or "probe_key" in placeholder
    ]
    calls: list[dict[str, Any]] = []
    for placeholder, value in written:
        if placeholder == "probe_call":
            calls.append({"name": value.strip(), "arguments": {}})
        elif not calls:  # the arguments come before the name, and are JSON with it
            return []
        else:
            calls[-1]["arguments"] = read_arguments(placeholder, value, _texts_of(tools.get(calls[-1]["name"])))
    are_sound = all(re.fullmatch(r"[\w.:/-]+", call["name"]) and call["arguments"] is not None for call in calls)
    return calls if are_sound else []


def _texts_of(tool: Any) -> set[str]:
    """Its parameters that are text."""
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # a schema that says nothing of them
        return {key for key, schema in tool["parameters"]["properties"].items() if schema.get("type") == "string"}
    return set()
