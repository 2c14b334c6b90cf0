"""From the text that a model generated to the turn that its template renders so: reasoning, content and tool calls.

A turn of placeholders is rendered, and the template's own text between them is looked for in the answer.
"""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

from nemo_kd.data.chat.dialect import ANSWER, Dialect, in_form
from nemo_kd.data.chat.stopping import Stops
from nemo_kd.data.chat.template import loosely
from nemo_kd.data.rows import Message

_SAMPLE = {"probe_key": "probe_value", "probe_other": "probe_last"}
_JSON = r'\{\s*"probe_key":.*?"probe_last"\s*\}'
_PYTHON = r"probe_key=(?:'probe_value'|\"probe_value\"), ?probe_other=.probe_last."
_BARE_KEYS = r"\{probe_key:<[^<>]+>probe_value.*?probe_last<[^<>]+>\}"  # as Gemma writes, with a token for a quote
_ANY_NOTATION = f"{_JSON}|{_PYTHON}|{_BARE_KEYS}|probe_key.*?probe_last"
"""Finds the sample in a rendering. The last way is that of keys and values between tags."""
_MOST_WORDS = 6  # of a call's header, such as `assistant commentary to=functions.find json`
_PLACEHOLDER = re.compile(rf"(probe_content|probe_call|call\d{{5}}|{_ANY_NOTATION})", re.DOTALL)
_OF_REASONING = re.compile("think|thought|reason", re.I)
_EMPTY_THINKING = re.compile(r"(<think>)?\s*</think>\s*")
_BRACE = re.compile(r"(?=\{)")  # ends a name that its arguments follow at once
# For each call of a turn, whether it has arguments. The most calls come first, as one could swallow the others.
_CALLS = [(True,) * count for count in range(16, 3, -1)]
_CALLS += [each for count in (3, 2, 1) for each in itertools.product((True, False), repeat=count)]


class _TurnForm(NamedTuple):
    """A rendered turn of placeholders, split at those."""

    literals: list[str]
    placeholders: list[str]


def split_thinking(text: str) -> tuple[str, str]:
    """The `<think>` block that opens a text, even one that is cut off, and what follows it."""
    end = match.end() if (match := re.match(r"\s*<think>.*?(</think>|\Z)", text, re.DOTALL)) else 0
    return text[:end], text[end:]


class AnswerParser:
    def __init__(self, dialect: Dialect, stops: Stops) -> None:
        self._dialect, self._stops, self._any_added = dialect, stops, dialect.any_added
        self._asked = dialect.after_a_question([], add_generation_prompt=True) + dialect.unwritten_header
        self._form = cache(self._try)
        self._field = next(iter(dialect.reasoning_fields(with_a_call=True)), "reasoning_content")
        named = [token for token in dialect.added if _OF_REASONING.search(token) and token != "<think>"]
        closing = [token for token in named if re.search("/|end", token, re.I)]
        self._marks = [*self._around_reasoning(), *itertools.product(sorted({*named} - {*closing}), closing)]

    def turn(self, prompt: str, text: str, tools: list[Any], *, is_cut: bool) -> Message:
        """`text` has no stop token. Reasoning between `<think>` tags stays in the content, where any run reads it."""
        text = opened[0] + text if (opened := re.search(r"<think>\s*\Z", prompt)) else text
        thinking, rest = split_thinking(text)
        reasoning, rest = (None, rest) if thinking else self._reasoning(prompt, text, is_cut)
        turn: Message = {"role": "assistant"} | ({self._field: reasoning} if reasoning and reasoning.strip() else {})
        flat = [in_form(tool, flat=True) for tool in tools if isinstance(tool, dict)]
        content, calls = self._content_and_calls(rest, is_cut, {str(tool.get("name")): tool for tool in flat})
        turn["content"] = thinking + content
        return turn | {"tool_calls": [in_form(call, flat=False) for call in calls]} if calls else turn

    def _around_reasoning(self) -> list[tuple[str, str]]:
        """What the template writes in front of it, and between it and the answer."""
        text = self._dialect.after_a_question([ANSWER | {"content": "probe_content", self._field: "probe_thought"}])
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
        shapes = _CALLS if self._dialect.spelling_of_calls(flat=False) and not is_cut else []
        for calls, speaks in itertools.product(shapes, (True, False)):
            form = self._form(speaks=speaks, calls=calls)
            # With no token to mark it and no tool on offer, a call is an answer that happens to be JSON.
            is_marked = form and (tools or self._any_added.search("".join(form.literals)))
            if form and is_marked and (values := _fill(form, text)) and (found := _calls(form, values, tools)):
                return dict(zip(form.placeholders, values, strict=True)).get("probe_content", ""), found
        mark = None if is_cut else self._any_added.search(text)
        if mark and (found := _loose_calls(text[mark.start() :], self._any_added, tools)):
            return text[: mark.start()].rstrip(), found
        opening, closing = form.literals if (form := self._form(speaks=True, calls=())) else ("", "")
        text = text[opened.end() :] if (opened := loosely(opening, text).match(text)) else text
        return loosely(closing, text, at_the_end=True).sub("", text, count=1), []

    def _try(self, *, speaks: bool, calls: tuple[bool, ...]) -> _TurnForm | None:
        """What a model generates after the generation prompt for such a turn, if the template shows all of it."""
        turn: Message = {"role": "assistant", "content": "probe_content" * speaks}
        if calls:
            probes = ({"name": "probe_call", "arguments": _SAMPLE if has else {}} for has in calls)
            turn["tool_calls"] = [in_form(call, flat=False) for call in probes]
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
        return _TurnForm(literals, placeholders) if shown == [speaks, len(calls), sum(calls)] else None


def _fill(form: _TurnForm, text: str) -> list[str] | None:
    """The text in the place of each placeholder."""
    opening = loosely(form.literals[0], text).match(text)
    if form.literals[0].strip() and not opening:
        return None
    values, rest = [], text[opening.end() :] if opening else text
    for number, literal in enumerate(form.literals[1:], 2):
        is_last = number == len(form.literals)
        if not (found := (loosely(literal, rest, is_last) if literal or is_last else _BRACE).search(rest)):
            return None
        values.append(rest[: found.start()])
        rest = rest[found.end() :]
    return values


def _calls(form: _TurnForm, values: list[str], tools: dict[str, Any]) -> list[dict[str, Any]]:
    """Empty if one is malformed."""
    calls: list[dict[str, Any]] = []
    for placeholder, value in zip(form.placeholders, values, strict=True):
        if placeholder == "probe_call":
            calls.append({"name": value.strip(), "arguments": {}})
        elif "probe_key" in placeholder:
            if not calls:  # the arguments come before the name, and are JSON with it
                return []
            calls[-1]["arguments"] = _read_arguments(placeholder, value, _texts_of(tools.get(calls[-1]["name"])))
    are_sound = all(re.fullmatch(r"[\w.:/-]+", call["name"]) and call["arguments"] is not None for call in calls)
    return calls if are_sound else []


def _texts_of(tool: Any) -> set[str]:
    """Its parameters that are text."""
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # a schema that says nothing of them
        return {key for key, schema in tool["parameters"]["properties"].items() if schema.get("type") == "string"}
    return set()


def _read_arguments(sample: str, text: str, texts: Collection[str]) -> dict[str, Any] | None:
    """In the sample's notation; None if malformed. `texts` are the keys whose values are text, which tags hide."""
    try:
        if re.fullmatch(_PYTHON, sample):
            found = _from_python(text)
        elif re.fullmatch(_BARE_KEYS, sample):
            found = _from_bare_keys(text, quote=sample.partition(":")[2].partition("probe_value")[0])
        else:
            found = json.loads(text) if sample.startswith("{") else _from_tags(sample, text, texts)
        return found if isinstance(found, dict) and json.dumps(found) else None
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _loose_calls(text: str, marks: re.Pattern[str], names: Collection[str]) -> list[dict[str, Any]]:
    """For calls that a model spells otherwise than its template does. Empty unless the text holds nothing else.

    Each is a JSON object with a name and arguments, or the arguments after the name of one of the tools.
    """
    calls, at, decode = [], 0, json.JSONDecoder().raw_decode
    while (start := text.find("{", at)) >= 0:
        before = marks.sub(" ", text[at:start])
        try:
            found, at = decode(text, start)
        except (ValueError, RecursionError):
            return []
        name = next((word for word in reversed(re.findall(r"[\w-]+", before)) if word in names), None)
        key = next((key for key in ("arguments", "parameters", "args") if key in found), None)
        own = found.get("name") or found.get("tool_name")
        is_whole = key and own and name in (None, own)
        call = {"name": own, "arguments": found[key]} if is_whole else {"name": name, "arguments": found}
        is_sound = isinstance(call["name"], str) and isinstance(call["arguments"], dict)
        if len(before.split()) > _MOST_WORDS or not is_sound:
            return []
        calls.append(call)
    return [] if re.search(r"\w", marks.sub("", text[at:])) else calls


def _from_python(text: str) -> dict[str, Any]:
    class WithJsonWords(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(json.loads(node.id))

    call = ast.parse(f"f({text})", mode="eval").body
    if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
        raise ValueError(text)
    return {str(each.arg): ast.literal_eval(WithJsonWords().visit(each.value)) for each in call.keywords}


def _from_bare_keys(text: str, quote: str) -> Any:
    parts = enumerate(text.split(quote))
    return json.loads(
        "".join(json.dumps(part) if at % 2 else re.sub(r"([\w-]+):", r'"\1":', part) for at, part in parts)
    )


def _from_tags(sample: str, text: str, texts: Collection[str]) -> dict[str, Any]:
    _, within, between, *_ = re.split("|".join([*_SAMPLE, *_SAMPLE.values()]), sample)
    arguments = {}
    for key, value in (loosely(within, pair).split(pair, 1) for pair in loosely(between, text).split(text)):
        if not re.fullmatch(r"[\w.-]+", key) or any(tag in value for tag in re.findall("<[^<>]+>", within + between)):
            raise ValueError(key)
        arguments[key] = inner[1] if (inner := re.fullmatch(r"<!\[CDATA\[(.*)]]>", value, re.DOTALL)) else value
        for read in () if key in texts else (ast.literal_eval, json.loads):  # Jinja prints a value as Python does
            with contextlib.suppress(ValueError, SyntaxError):
                arguments[key] = read(value)
    return arguments
