"""A conversation as examples, with a notice for each piece of it that they don't show."""

import json
import re
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from nemo_kd.config.data import DataConfig
from nemo_kd.data.chat.answers import SAID, Rendering, overlaps
from nemo_kd.data.chat.calls import with_call_turns_read
from nemo_kd.data.chat.dialect import Dialect
from nemo_kd.data.chat.reasoning import place_reasoning
from nemo_kd.data.chat.template import Span, Template
from nemo_kd.data.chat.tracing import Piece, trace
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows import BadRow, Conversation, Message
from nemo_kd.data.rows.turns import IS_CALL, REASONING_FIELDS, as_context, counts, reasoning_field

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_FRAME = re.compile(
    r"<\|(?:im_start|start_header_id|user|assistant|start)\|>|\[INST\]|<start_of_turn>|<\uff5cUser\uff5c>"
)
_CONTENT = {"system": "system", "developer": "system", "user": "prompt", "assistant": "answer"}
_IN_WORDS = {
    "system": "the system prompt",
    "prompt": "a user's turn",
    "answer": "an answer",
    "reasoning": "the reasoning",
    "tool_calls": "a tool call (`tool_calls`)",
    "content": "a tool's result",
    "tools": "the definitions in `tools`",
    "documents": "the `documents`",
}


class Example(NamedTuple):
    text: str
    answers: list[Span]


def _added_tokens(tokenizer: "PreTrainedTokenizerFast") -> list[str]:
    return sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)


class PlainFormat:
    """With no template: the prompt, the answer and the end token."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", config: DataConfig, start: str, end: str) -> None:
        self._config, self._start, self._end, self._added = config, start, end, tuple(_added_tokens(tokenizer))

    def stop_token(self, conversation: Conversation) -> None:
        return None

    def examples(self, conversation: Conversation, notices: set[Notice]) -> list[Example]:
        messages = with_call_turns_read(conversation.messages, notices, as_text=True)
        messages = place_reasoning(messages, self._config.reasoning, None)
        if [message["role"] for message in messages] != ["user", "assistant"]:
            raise BadRow(
                "this conversation is more than a prompt and an answer, and there is no chat template. "
                "Set data.chat_template, or set data.tokenizer to an instruct model's."
            )
        prompt, answer = (message["content"] for message in messages)
        if prompt[-1:].strip() and answer[:1].strip() and not prompt.endswith(self._added):
            prompt += "\n"
        prompt = self._start + prompt.removeprefix(self._start)
        text = prompt + answer.removesuffix(self._end) + self._end
        others = [message | {"content": ""} for message in messages]
        for piece in trace(lambda *_: "", others, conversation.attachments, ""):
            notices.add(_loss(piece, conversation.messages, is_history=False))
        notices.update(Notice("setting", name) for name in conversation.settings)
        return [Example(text, [(len(prompt), len(text))] if counts(messages[1]) and answer.strip() else [])]


class ChatFormat:
    """A tokenizer's template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", config: DataConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._added = "|".join(map(re.escape, _added_tokens(tokenizer))) or "(?!)"
        self._special_tokens = tokenizer.special_tokens_map
        self._dialects = lru_cache(maxsize=64)(self._find_dialect)

    def _find_dialect(self, source: str, settings: str) -> Dialect:
        return Dialect(Template(source, self._special_tokens | json.loads(settings)), self._added)

    def _dialect(self, conversation: Conversation) -> Dialect:
        settings = self._config.chat_template_kwargs | conversation.settings
        source = self._tokenizer.get_chat_template(tools=conversation.attachments.get("tools"))
        return self._dialects(source, json.dumps(settings, default=str) if settings else "{}")

    def stop_token(self, conversation: Conversation) -> str | None:
        """What ends an answer, in conversations like this one."""
        return self._dialect(conversation).stop_token

    def examples(self, conversation: Conversation, notices: set[Notice]) -> list[Example]:
        dialect = self._dialect(conversation)
        notices.update(Notice("setting", name) for name in conversation.settings if not dialect.template.mentions(name))
        messages = [_without_frame(turn, dialect, notices) for turn in conversation.messages]
        if any(IS_CALL in turn for turn in messages):
            messages = with_call_turns_read(messages, notices, as_text=not dialect.spelling_of_calls(False))
        conversation = replace(conversation, messages=messages)
        answers = [index for index, turn in enumerate(messages) if counts(turn)]
        if not self._config.split_turns or not answers:
            return [self._example(dialect, messages, conversation, notices) if answers else Example("", [])]
        if answers[-1] < len(messages) - 1:
            notices.add(Notice("trailing"))
        examples: list[Example] = []
        for turn in reversed(answers):
            alone = self._example(dialect, [*as_context(messages[:turn]), messages[turn]], conversation, notices)
            end = max((end for _, end in alone.answers), default=0)
            if examples and examples[0].text.startswith(alone.text[:end]):  # a longer one has it just so already
                examples[0].answers.extend(alone.answers)
            else:
                examples.insert(0, alone)
        return examples

    def _example(self, dialect: Dialect, messages: list[Message], whole: Conversation, notices: set[Notice]) -> Example:
        messages = place_reasoning(messages, self._config.reasoning, dialect)
        rendering = Rendering(dialect, *dialect.spell(messages, whole.attachments))
        example = Example(rendering.text, rendering.answers())
        pieces = [] if rendering.is_a_copy else rendering.pieces
        for piece in pieces:
            is_said = piece.turn is not None and piece.name in SAID and counts(rendering.messages[piece.turn])
            if is_said and piece.spans and not any(overlaps(span, example.answers) for span in piece.spans):
                notices.add(Notice("untagged", _IN_WORDS[_subject(piece, messages)]))
        if lost := [piece for piece in pieces if piece.kept < 1]:
            example, lost = _after_its_prompt(rendering, example, lost)
        if self._config.split_turns:  # an earlier answer has its own example, and is judged there
            lost = [piece for piece in lost if not _is_earlier_answer(piece, len(messages), whole.messages)]
        shown = {(piece.turn, piece.name) for piece in pieces if piece.kept == 1}
        for piece in lost:
            if piece.name in ("tools", "documents", "tool_calls") and (piece.turn, piece.name) in shown:
                notices.add(Notice("changed", _IN_WORDS[piece.name]))
            else:
                is_history = piece.turn != len(messages) - 1 and dialect.knows_reasoning
                notices.add(_loss(piece, whole.messages, is_history=is_history))
        return example


def _is_earlier_answer(piece: Piece, turns: int, whole: list[Message]) -> bool:
    return piece.turn is not None and piece.turn < turns - 1 and counts(whole[piece.turn])


def _after_its_prompt(rendering: Rendering, example: Example, lost: list[Piece]) -> tuple[Example, list[Piece]]:
    """Some templates show the system prompt or the tools only while an answer is awaited. Train on what they show."""
    last = len(rendering.messages) - 1

    def is_input(piece: Piece) -> bool:
        return piece.turn is None or (piece.name == "content" and rendering.messages[piece.turn]["role"] != "assistant")

    def end_of_question(of: Rendering) -> int:
        return max((end for piece in of.pieces if piece.turn == last - 1 for _, end in piece.spans), default=0)

    if not last or rendering.messages[last]["role"] != "assistant" or not any(map(is_input, lost)):
        return example, lost
    prompt = rendering.until(last, as_prompt=True)
    still_lost = [piece for piece in prompt.pieces if piece.kept < 1] + [piece for piece in lost if piece.turn == last]
    old, new = end_of_question(rendering), end_of_question(prompt)
    if not (old and new) or sum(map(is_input, still_lost)) >= sum(map(is_input, lost)):
        return example, lost
    moved = [(start - old + new, end - old + new) for start, end in example.answers if start >= old]
    earlier = [span for span in prompt.answers() if span[1] <= new]
    return Example(prompt.text[:new] + example.text[old:], earlier + moved), still_lost


def _subject(piece: Piece, messages: list[Message]) -> str:
    if piece.name == "<think>" or piece.name in REASONING_FIELDS:
        return "reasoning"
    if piece.name == "content" and piece.turn is not None:
        return _CONTENT.get(messages[piece.turn]["role"], "content")
    return piece.name


def _loss(piece: Piece, given: list[Message], *, is_history: bool) -> Notice:
    """`given` are the turns as the user spelled them."""
    subject = _subject(piece, given)
    if subject not in _IN_WORDS:
        return Notice.of_field(piece.name, piece.text)
    if piece.kept > 0.5:
        return Notice("changed", _IN_WORDS[subject])
    if subject == "reasoning" and piece.turn is not None:
        return Notice("earlier_reasoning" if is_history else subject, reasoning_field(given[piece.turn]) or piece.name)
    return Notice(subject) if subject in _CONTENT.values() else Notice("template", _IN_WORDS[subject])


def _without_frame(turn: Message, dialect: Dialect, notices: set[Notice]) -> Message:
    """Take off what this very template has put around a prompt or an answer before, and notice any other frame."""
    text, stop = turn["content"], dialect.stop_token
    if turn["role"] == "assistant" and stop in dialect.own_tokens and text.rstrip().endswith(stop):
        text = text.rstrip().removesuffix(stop)
    before, after = dialect.headers
    if turn["role"] == "user" and before and after.strip() and text.startswith(before):
        text = text[len(before) :].removesuffix(after) if text.endswith(after) else text
    token = next((token for token in sorted(dialect.own_tokens) if token in text), None)
    if token := token or ((match := _FRAME.search(text)) and match[0]):
        notices.add(Notice("framed", token))
    return turn if text == turn["content"] else turn | {"content": text}
