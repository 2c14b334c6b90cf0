"""How one template wants turns and tool calls spelled. That is found by trying small conversations on it, once each."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from nemo_kd.data.chat.template import STAND_IN, Template, TemplateFails, any_of
from nemo_kd.data.rows.cells import parsed
from nemo_kd.data.rows.content import REASONING_FIELDS, Message, without
from nemo_kd.files.hashing import digest

_QUESTION = {"role": "user", "content": "probe_question"}
ANSWER = {"role": "assistant", "content": STAND_IN}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOL = {"name": "probe_tool", "description": "probe_description", "parameters": _PARAMETERS}
_CALL = {"name": "probe_call", "arguments": {"key": "probe_value"}}
_RESULT = {"role": "tool", "content": "probe_result"}


class CallSpelling(NamedTuple):
    flat: bool
    """The name and the arguments stand in the call itself, and not under `function`."""
    as_text: bool = False
    """The arguments are JSON text."""
    with_ids: bool = False
    wants_none: bool = False
    with_new_ids: bool = False
    """It takes only ids of nine letters and digits, as Mistral's do."""


def in_form(item: dict[str, Any], *, flat: bool) -> dict[str, Any]:
    """A tool or a call, with its name at the top or under `function`."""
    is_nested = isinstance(item.get("function"), dict)
    if flat:
        return without(item, "function") | item["function"] if is_nested else item
    outer = {key: item[key] for key in ("id", "type") if key in item}
    return item if is_nested else {"type": "function"} | outer | {"function": without(item, *outer)}


def with_calls(messages: list[Message], spelling: CallSpelling) -> Iterator[Message]:
    numbers, unanswered = itertools.count(1), []

    def fitting(given: Any) -> Any:
        fits = not spelling.with_new_ids or re.fullmatch(r"[A-Za-z0-9]{9}", str(given))
        return given if fits else digest(given)[:9]

    for turn in messages:
        if "tool_calls" in turn:
            calls = [_with_arguments(in_form(call, flat=spelling.flat), spelling) for call in turn["tool_calls"]]
            if spelling.with_ids:
                calls = [{"id": f"call{next(numbers):05}", "type": "function"} | call for call in calls]
                calls = [call | {"id": fitting(call["id"])} for call in calls]
                unanswered = [call["id"] for call in calls]
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and unanswered:
            turn = turn | {"tool_call_id": fitting(turn.get("tool_call_id", unanswered.pop(0)))}
        yield turn


def _with_arguments(call: dict[str, Any], spelling: CallSpelling) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_arguments(call["function"], spelling)}
    arguments, as_text = call.get("arguments"), spelling.as_text
    if arguments is None:
        if not (name := next((name for name in ("parameters", "args", "input") if name in call), None)):
            return call | {"arguments": "{}" if as_text else {}}
        call = dict(call)
        arguments = call.pop(name)  # as Llama 3, Gemini and Anthropic name them
    if as_text and not isinstance(arguments, str):
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
    return call | {"arguments": arguments if as_text else parsed(arguments)}


class Dialect:
    def __init__(self, template: Template, added: Mapping[str, bool]) -> None:
        """`added` says of each of the tokenizer's added tokens whether it is a special one."""
        added_tokens = any_of(added)
        self.added, self.any_added = added, re.compile(added_tokens)
        self.template, self._needed, self._opening, self.sample = _simplest_exchange(template)
        self.start_of_text = template.variables.get("bos_token") or ""
        # A turn ends with an added token. A template that is foreign to the tokenizer spells its own as text.
        ending = re.match(rf"\s*({added_tokens}|\S+)", self.sample.partition(STAND_IN)[2])
        self.end_of_turn = ending[1] if ending else None
        self.ending = re.compile(rf"\s*(?:{added_tokens}|{re.escape(ending[1])})" if ending else "(?!)")
        self.own_tokens = {*self.any_added.findall(self.sample), template.variables.get("eos_token") or ""}
        self.own_tokens -= {"", "<think>", "</think>"}
        self.reasoning_fields = cache(self._try_reasoning)
        self.frame = lru_cache(maxsize=256)(self._try_roles)
        self.spelling_of_calls, self._shows_tools = cache(self._try_calls), cache(self._try_tools)

    def _try(self, answers: list[Message], template: Template | None = None, opening: Message | None = None) -> str:
        """The rendering of the probe's question with these turns after it. Empty if the template fails."""
        template = template or self.template
        try:
            turns = [*([opening] if opening else self._opening), _QUESTION, *answers]
            return template.given(self._needed | template.variables).text(turns)
        except TemplateFails:
            return ""

    def after_a_question(self, turns: list[Message], **variables: Any) -> str:
        """What the template writes from the end of a question's text on. Empty if it fails."""
        template, spelled, _ = self.spell(turns, {})
        return self._try(spelled, template.given(variables)).partition(_QUESTION["content"])[2]

    @cached_property
    def headers(self) -> tuple[str, str]:
        """The template's own text right before a prompt, and between that and the answer."""
        before, _, after = self.sample.partition(STAND_IN)[0].rpartition(_QUESTION["content"])
        return before.removeprefix(self.start_of_text), after

    @cached_property
    def unwritten_header(self) -> str:
        """What opens an answer, if the template has no generation prompt that would write it."""
        asked, answered = self._try([]), self.sample.partition(STAND_IN)[0]
        if self.template.mentions("add_generation_prompt") or not asked or not answered.startswith(asked):
            return ""
        header = answered.removeprefix(asked)
        return header.rstrip(" ") if header.strip() else ""  # a last space belongs to the answer's first token

    def _try_reasoning(self, *, with_a_call: bool) -> list[str]:
        """The fields that it shows in the last turn. Some templates show reasoning only before a call."""
        turns: list[Message] = [ANSWER]
        if with_a_call and (calls := self.spelling_of_calls(flat=False)):
            turns += with_calls([_calling(flat=False)], calls)
        named, thought = filter(self.template.mentions, REASONING_FIELDS), "probe_thought"
        return [name for name in named if any(thought in self._try([turn | {name: thought}]) for turn in turns)]

    @cached_property
    def knows_think_tags(self) -> bool:
        return "think>" in self.template.source

    @cached_property
    def knows_reasoning(self) -> bool:
        return self.knows_think_tags or any(map(self.template.mentions, REASONING_FIELDS[:3]))

    @cached_property
    def keeps_think_tags(self) -> bool:
        """Whether reasoning between them survives in the last answer, with no second `<think>` in front."""
        text = self._try([ANSWER | {"content": "<think>probe_reasoning</think>Yes"}]).rpartition("probe_question")[2]
        return "probe_reasoning" in text and text.count("<think>") <= 1 and text.count("</think>") <= 1

    @cached_property
    def knows_developer(self) -> bool:
        return "probe_rule" in self._try([ANSWER], opening={"role": "developer", "content": "probe_rule"})

    def spell(self, messages: list[Message], attachments: dict[str, Any]) -> tuple[Template, list[Message], dict]:
        """The same conversation, with its roles, tool calls and tools as the template wants them."""
        template = self.template
        if any(turn["role"] == "developer" for turn in messages) and not self.knows_developer:
            messages = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in messages]
        first = next((turn["tool_calls"][0] for turn in messages if "tool_calls" in turn), None)
        if first is not None and (calls := self.spelling_of_calls(flat="function" not in first)):
            template, messages = replace(template, wants_none=calls.wants_none), list(with_calls(messages, calls))
        if (tools := attachments.get("tools")) and all(isinstance(tool, dict) for tool in tools):
            flat = "function" not in tools[0]
            if not self._shows_tools(flat) and self._shows_tools(not flat):
                attachments = attachments | {"tools": [in_form(tool, flat=not flat) for tool in tools]}
        return template, messages, attachments

    def _try_roles(self, roles: tuple[str, ...]) -> list[str]:
        """The text around the turns of such a conversation. Empty unless it shows each once, and in order."""
        turns = [{"role": role, "content": f"{STAND_IN}{index}{STAND_IN}"} for index, role in enumerate(roles)]
        try:
            parts = self.template.text(turns).split(STAND_IN)
        except TemplateFails:
            return []
        return parts[::2] if parts[1::2] == list(map(str, range(len(roles)))) else []

    def _try_tools(self, flat: bool) -> bool:
        return "probe_tool" in self._try([ANSWER], self._with_a_tool(flat))

    def _with_a_tool(self, flat: bool) -> Template:
        return self.template.given({"tools": [in_form(_TOOL, flat=flat)]})

    def _try_calls(self, *, flat: bool) -> CallSpelling | None:
        """The first of those that show the most of a call. None if none shows any of it."""
        turns: list[Message] = [_calling(flat), _RESULT, ANSWER]
        template = next(
            (self._with_a_tool(form) for form in (False, True) if self._try([ANSWER], self._with_a_tool(form))),
            self.template,
        )

        def quality(calls: CallSpelling) -> tuple[bool, ...]:
            spelled, trial = list(with_calls(turns, calls)), replace(template, wants_none=calls.wants_none)
            whole = self._try(spelled, trial)
            text = whole + self._try(spelled[:1], trial)
            is_garbled = "{'key'" in text or '\\"key' in text  # as Python prints it, or encoded twice
            shown = [word in text for word in ("probe_call", "probe_value", "probe_result")]
            return any(shown[:2]), bool(whole), *shown, not is_garbled

        spellings = [CallSpelling(*each) for each in itertools.product((flat, not flat), *[(False, True)] * 3)]
        best = max(spellings, key=quality)
        with_a_long_id = list(with_calls([_calling(flat, id="call_probe_of_openai")], best))
        if best.with_ids and not self._try(with_a_long_id, template):
            best = best._replace(with_new_ids=True)
        return best if quality(best)[0] else None


def _calling(flat: bool, **fields: str) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [in_form(_CALL, flat=flat) | fields]}


def _simplest_exchange(template: Template) -> tuple[Template, dict[str, Any], list[Message], str]:
    """Some templates can't do without tools or a system prompt, and those for images want content in parts."""
    errors = []
    tools, system = {"tools": [in_form(_TOOL, flat=False)]}, [{"role": "system", "content": "probe_system"}]
    for parts, needed, opening in itertools.product((False, True), ({}, tools), ([], system)):
        trial = replace(template, wants_parts=parts)
        try:
            if STAND_IN in (text := trial.given(needed).text([*opening, _QUESTION, ANSWER])):
                return trial, needed, opening, text
            raise TemplateFails("the chat template leaves out the assistant's text. Set data.chat_template to another.")
        except TemplateFails as error:
            errors.append(error)
    raise errors[0]
