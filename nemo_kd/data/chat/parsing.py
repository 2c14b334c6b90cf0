"""From the text that a model wrote to the turn that its template writes so: reasoning, content and tool calls.

A turn of placeholders is rendered, and the template's own text between them is looked for in the answer.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

from nemo_kd.data.chat.calls import in_form
from nemo_kd.data.chat.dialect import Dialect
from nemo_kd.data.chat.stopping import Stops
from nemo_kd.data.chat.template import any_of
from nemo_kd.data.rows import Message
from nemo_kd.data.rows.cells import parsed

_MOST_CALLS = 16
_ARGUMENTS = {"probe_key": "probe_value", "probe_other": "probe_last"}
_PLACEHOLDER = re.compile(
    r'(probe_thought|probe_content|probe_call|call\d{5}|\{\s*"probe_key":.*?"probe_last"\s*\}|probe_key.*?probe_last)',
    re.DOTALL,
)
_THINKING = re.compile(r"\s*<think>.*?(</think>|\Z)", re.DOTALL)
_EMPTY_THINKING = re.compile(r"(<think>)?\s*</think>\s*")
_NAME = re.compile(r"[\w.:/-]+")


class _Frame(NamedTuple):
    literals: list[str]
    placeholders: list[str]


class AnswerParser:
    def __init__(self, dialect: Dialect, stops: Stops, added: Collection[str]) -> None:
        self._dialect, self._stops, self._any_added = dialect, stops, re.compile(any_of(added))
        self._asked = dialect.after_a_question([], add_generation_prompt=True) + dialect.unwritten_header
        self._field = next(iter(dialect.reasoning_fields(True)), None)
        self._frame = cache(self._try)
        marks = any_of(token for token in added if re.search("think|thought|reason", token, re.IGNORECASE))
        self._named_marks = re.compile(rf"\s*(?!<think>)(?:{marks})(.*?)(?:{marks}|\Z)\s*(.*)", re.DOTALL)
        opened = re.search(rf"(<think>|{marks})\s*\Z", self._asked)
        self._opened = opened[0] if opened and not re.search("/|end", opened[1]) else ""

    def turn(self, text: str, is_cut: bool, tools: list[Any]) -> Message:
        """`text` has no stop token. Reasoning between `<think>` tags stays in the content, where any run reads it."""
        text = self._opened + text if self._opened.startswith("<think>") else text
        thinking = match[0] if (match := _THINKING.match(text)) else ""
        counts = range(_MOST_CALLS if self._dialect.spelling_of_calls(False) and not is_cut else 0, -1, -1)
        for calls, reasons, speaks in itertools.product(counts, (True, False), (True, False)):
            frame = self._frame(reasons, speaks, calls)
            # With no token to mark it and no tool on offer, a call is an answer that happens to be JSON.
            if not frame or (calls and not tools and not self._any_added.search("".join(frame.literals))):
                continue
            values = self._fill(frame, text[len(thinking) :], is_cut)
            if values is not None and (turn := self._turn_of(frame, values, tools)):
                text = thinking + turn["content"]
                if len(turn) > 2:
                    return turn | {"content": text}
                break
        if named := self._named_marks.fullmatch(text) or self._named_marks.fullmatch(self._opened + text):
            return {"role": "assistant", "reasoning_content": named[1].strip(), "content": named[2]}
        return {"role": "assistant", "content": text}

    def _try(self, reasons: bool, speaks: bool, calls: int) -> _Frame | None:
        """What a model writes after the generation prompt for such a turn, if the template shows all of it."""
        turn: Message = {"role": "assistant", "content": "probe_content" * speaks}
        if reasons:
            turn[self._field or ""] = "probe_thought"
        if calls:
            turn["tool_calls"] = [in_form({"name": "probe_call", "arguments": _ARGUMENTS}, flat=False)] * calls
        text, asked = self._dialect.after_a_question([turn]), self._asked
        if not reasons:
            asked = _EMPTY_THINKING.split(asked.removesuffix(self._opened))[0]
        header = _loosely(asked).match(text)
        if not header or not (speaks or calls) or (reasons and ("</think>" in text or not self._field)):
            return None
        parts = _PLACEHOLDER.split(_EMPTY_THINKING.sub("", text[header.end() :], count=1))
        literals, placeholders = parts[::2], parts[1::2]
        literals[-1] = self._stops.pattern.split(literals[-1])[0]
        shown = [sum(name in each for each in placeholders) for name in ("thought", "content", "probe_call", "key")]
        return _Frame(literals, placeholders) if shown == [reasons, speaks, calls, calls] else None

    def _fill(self, frame: _Frame, text: str, is_cut: bool) -> list[str] | None:
        """The text in the place of each placeholder. An answer that was cut off may lack the last ones."""
        opening = _loosely(frame.literals[0]).match(text)
        if (frame.literals[0].strip() and not opening) or not all(frame.literals[1:-1]):
            return None
        values, at = list[str](), opening.end() if opening else 0
        for number, literal in enumerate(frame.literals[1:], 2):
            is_last = number == len(frame.literals)
            if not (found := _loosely(literal, is_last).search(text, at)):
                begun = self._any_added.search(literal)
                return [*values, text[at:].partition(begun[0])[0] if begun else text[at:]] if is_cut else None
            values.append(text[at : found.start()])
            at = found.end()
        return values

    def _turn_of(self, frame: _Frame, values: list[str], tools: list[Any]) -> Message | None:
        filled = list(zip(frame.placeholders, values, strict=False))
        turn: Message = {"role": "assistant", "content": dict(filled).get("probe_content", "")}
        if (reasoning := dict(filled).get("probe_thought", "")).strip():
            turn[self._field or ""] = reasoning
        names = [value.strip() for placeholder, value in filled if placeholder == "probe_call"]
        written = [(placeholder, value) for placeholder, value in filled if "probe_key" in placeholder]
        calls = [
            {"name": name, "arguments": self._arguments(*given, _text_parameters(tools, name))}
            for name, given in zip(names, written, strict=True)
        ]
        if not all(_NAME.fullmatch(str(call["name"])) and isinstance(call["arguments"], dict) for call in calls):
            return None
        return turn | {"tool_calls": [in_form(call, flat=False) for call in calls]} if calls else turn

    def _arguments(self, placeholder: str, text: str, texts: set[str]) -> Any:
        """JSON, or keys and values between tags. Those don't show whether 1 is a text, which `texts` then says."""
        if placeholder.startswith("{"):
            return parsed(text)
        _, within, between, *_ = re.split("|".join([*_ARGUMENTS, *_ARGUMENTS.values()]), placeholder)
        arguments: dict[str, Any] = {}
        for key, *values in (_loosely(within).split(pair, 1) for pair in _loosely(between).split(text)):
            if not (values and _NAME.fullmatch(key)) or self._any_added.search(values[0]):
                return None
            arguments[key] = values[0]
            with contextlib.suppress(ValueError, RecursionError):
                arguments[key] = values[0] if key in texts else json.loads(values[0])
        return arguments


@cache
def _loosely(literal: str, at_the_end: bool = False) -> re.Pattern[str]:
    """The literal as it stands, or else with other white space around its words."""
    words = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", literal)))
    loose = rf"(?<!\s)\s*{words}\s*" if words else r"\s+" if literal and not at_the_end else ""
    return re.compile(f"(?:{re.escape(literal)}|{loose})" + r"\Z" * at_the_end)


def _text_parameters(tools: list[Any], name: str) -> set[str]:
    def properties() -> Iterator[tuple[str, Any]]:
        for tool in (in_form(tool, flat=True) for tool in tools if isinstance(tool, dict)):
            with contextlib.suppress(KeyError, TypeError, AttributeError):  # a schema that says nothing of them
                yield from tool["parameters"]["properties"].items() if tool["name"] == name else ()

    return {key for key, schema in properties() if isinstance(schema, dict) and schema.get("type") == "string"}
