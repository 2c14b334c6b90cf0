"""A conversation as examples, with a notice for each piece of it that they don't show."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from nemo_kd.config.data import DataConfig
from nemo_kd.data.chat.answers import SAID, Rendering, overlaps
from nemo_kd.data.chat.dialect import Dialect
from nemo_kd.data.chat.parsing import AnswerParser
from nemo_kd.data.chat.rewriting import lists_the_tools, place_reasoning, with_call_turns_read, without_frame
from nemo_kd.data.chat.stopping import Stops, unmarked, whole_turns, with_cuts_marked
from nemo_kd.data.chat.template import Rendered, Template
from nemo_kd.data.chat.tracing import Traced, losses, trace, untagged
from nemo_kd.data.notices import Notice
from nemo_kd.data.readings import reading_of
from nemo_kd.data.rows.cells import is_empty
from nemo_kd.data.rows.content import IS_CALL, IS_CUT, BadRow, Conversation, Message, as_context, counts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def _of_settings(conversation: Conversation) -> list[Notice]:
    return [Notice("setting", name) for name, value in conversation.settings.items() if not is_empty(value)]


def _added_tokens(tokenizer: "PreTrainedTokenizerFast") -> dict[str, bool]:
    """Each with whether it is a special one."""
    return {token.content: token.special for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}


class PlainFormat:
    """With no template: the prompt, the answer and the end token."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", config: DataConfig, start: str, end: str) -> None:
        self._config, self._start, self._end, self._added = config, start, end, tuple(_added_tokens(tokenizer))

    def stop_tokens(self, conversation: Conversation, named: Iterable[str] = ()) -> list[str]:
        return [token for token in named if token in self._added]

    def inner_tokens(self, conversation: Conversation) -> set[str | None]:
        return set()

    def turn(self, asked: Conversation, prompt: str, text: str, *, is_cut: bool) -> Message:
        return {"role": "assistant", "content": text}

    def examples(self, conversation: Conversation, notices: set[Notice], *, as_prompt: bool = False) -> list[Rendered]:
        messages = with_call_turns_read(whole_turns(conversation, as_prompt=as_prompt), notices, as_text=True)
        if IS_CUT in messages[-1]:
            as_prompt, messages[-1]["content"] = False, messages[-1]["content"].removesuffix(self._end)
        messages = place_reasoning(with_cuts_marked(messages), self._config.reasoning, None)
        roles = [message["role"] for message in messages]
        if roles == ["user"] and not as_prompt:
            return [Rendered("", [])]
        if roles != (["user"] if as_prompt else ["user", "assistant"]):
            raise BadRow(
                "this conversation is more than a prompt and an answer, and there is no chat template. "
                "Set data.chat_template, or set data.tokenizer to an instruct model's."
            )
        prompt, answer = messages[0]["content"], "" if as_prompt else messages[1]["content"]
        if prompt[-1:].strip() and (as_prompt or answer[:1].strip()) and not prompt.endswith(self._added):
            prompt += "\n"
        prompt = self._start + prompt.removeprefix(self._start)
        text = prompt + answer.removesuffix(self._end)
        text += conversation.stop_token if conversation.stop_token in self._added else self._end
        others = [message | {"content": ""} for message in messages]
        unshown = trace(None, others, conversation.attachments, "")
        notices.update(losses(unshown, [], conversation.messages, has_history=False))
        notices.update(_of_settings(conversation))
        if as_prompt:
            return [Rendered(prompt, [])]
        return [unmarked(Rendered(text, [(len(prompt), len(text))] if counts(messages[1]) and answer.strip() else []))]


class ChatFormat:
    """A tokenizer's template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", config: DataConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._added, self._adds_stop_tokens = _added_tokens(tokenizer), reading_of(config).stop_tokens
        self._special_tokens = tokenizer.special_tokens_map
        self._dialects = lru_cache(maxsize=64)(self._find_dialect)
        self._stops = lru_cache(maxsize=64)(Stops)
        self._parser = lru_cache(maxsize=64)(lambda dialect: AnswerParser(dialect, self._stops(dialect)))

    def _find_dialect(self, source: str, settings: str) -> Dialect:
        return Dialect(Template(source, self._special_tokens | json.loads(settings)), self._added)

    def _dialect(self, conversation: Conversation) -> Dialect:
        settings = self._config.chat_template_kwargs | conversation.settings
        source = self._tokenizer.get_chat_template(tools=conversation.attachments.get("tools"))
        return self._dialects(source, json.dumps(settings, default=str) if settings else "{}")

    def stop_tokens(self, conversation: Conversation, named: Iterable[str] = ()) -> list[str]:
        """What ends an answer in conversations like this one, and those of the `named` tokens that can."""
        stops = self._stops(self._dialect(conversation))
        return [*stops.tokens, *filter(stops.may_be, named)]

    def inner_tokens(self, conversation: Conversation) -> set[str | None]:
        """Those that stand within an answer."""
        return self._stops(self._dialect(conversation)).inner

    def turn(self, asked: Conversation, prompt: str, text: str, *, is_cut: bool) -> Message:
        """What a model meant by the text that it generated after a prompt that ends so."""
        tools = asked.attachments.get("tools", [])
        return self._parser(self._dialect(asked)).turn(prompt, text, tools, is_cut=is_cut)

    def examples(self, conversation: Conversation, notices: set[Notice], *, as_prompt: bool = False) -> list[Rendered]:
        """With `as_prompt`, the last one is the whole conversation, up to where its next answer begins."""
        dialect = self._dialect(conversation)
        notices.update(notice for notice in _of_settings(conversation) if not dialect.template.mentions(notice.name))
        notices.update(Notice("stop", token) for token in self._stops(dialect).tokens)  # rows may differ in template
        messages = [without_frame(turn, dialect, notices) for turn in whole_turns(conversation, as_prompt=as_prompt)]
        if any(IS_CALL in turn for turn in messages):
            messages = with_call_turns_read(messages, notices, as_text=not dialect.spelling_of_calls(flat=False))
        conversation = replace(conversation, messages=messages)
        if as_prompt and self._config.split_turns:
            prompt = self._example(as_context(messages), conversation, notices, as_prompt=as_prompt)
            return [*self._split(conversation, notices), prompt]
        if not as_prompt and not any(map(counts, messages)):
            return [Rendered("", [])]
        if self._config.split_turns:
            if not counts(messages[-1]):
                notices.add(Notice("trailing"))
            examples = self._split(conversation, notices)
        else:
            examples = [self._example(messages, conversation, notices, as_prompt=as_prompt)]
        stops, is_whole = self._stops(dialect), counts(messages[-1]) and IS_CUT not in messages[-1]
        if stops.may_be(conversation.stop_token) and is_whole and examples[-1].answers:
            examples[-1] = stops.ending_with(examples[-1], conversation.stop_token)
        return examples

    def _split(self, conversation: Conversation, notices: set[Notice]) -> list[Rendered]:
        """Each answer after the history that the model would see then."""
        messages = conversation.messages
        examples: list[Rendered] = []
        for turn in reversed([index for index, turn in enumerate(messages) if counts(turn)]):
            alone = self._example([*as_context(messages[:turn]), messages[turn]], conversation, notices)
            end = max((end for _, end in alone.answers), default=0)
            if examples and examples[0].text.startswith(alone.text[:end]):  # a longer one has it just so already
                examples[0].answers.extend(alone.answers)
            else:
                examples.insert(0, alone)
        return examples

    def _example(
        self, messages: list[Message], whole: Conversation, notices: set[Notice], *, as_prompt: bool = False
    ) -> Rendered:
        dialect, is_cut = self._dialect(whole), IS_CUT in messages[-1]
        as_prompt = as_prompt and not is_cut  # a prefill is continued where it ends
        messages = place_reasoning(with_cuts_marked(messages), self._config.reasoning, dialect)
        template, spelled, attachments = dialect.spell(messages, whole.attachments)
        template = template.given({"add_generation_prompt": True}) if as_prompt else template
        rendering = Rendering(dialect, template, spelled, attachments)
        example = Rendered(rendering.text + (dialect.unwritten_header if as_prompt else ""), rendering.answers())
        pieces = [] if rendering.is_a_copy else rendering.pieces
        for piece in pieces:
            is_said = piece.turn is not None and piece.name in SAID and counts(rendering.messages[piece.turn])
            if is_said and piece.spans and not any(overlaps(span, example.answers) for span in piece.spans):
                notices.add(untagged(piece, messages))
        stops = self._stops(dialect)
        if self._adds_stop_tokens and not stops.are_in(example):
            example = stops.added_to(example, rendering.pieces, ends_with_an_answer=counts(messages[-1]))
        if lost := [piece for piece in pieces if piece.kept < 1]:
            example, lost = _after_its_prompt(rendering, example, lost)
        if self._config.split_turns:  # an earlier answer has its own example, and is judged there
            lost = [piece for piece in lost if not _is_earlier_answer(piece, len(messages), whole.messages)]
        shown = [piece for piece in pieces if piece.kept == 1]
        has_history = bool(lost) and dialect.knows_reasoning
        notices.update(losses(lost, shown, whole.messages[: len(messages)], has_history=has_history))
        if any(piece.name == "tools" for piece in shown) and lists_the_tools(messages[0], whole.attachments["tools"]):
            notices.add(Notice("tools_twice"))
        ending = stops.pattern if self._adds_stop_tokens else dialect.ending
        return unmarked(example, ending if is_cut and "tool_calls" in messages[-1] else None)


def _is_earlier_answer(piece: Traced, turns: int, whole: list[Message]) -> bool:
    return piece.turn is not None and piece.turn < turns - 1 and counts(whole[piece.turn])


def _after_its_prompt(rendering: Rendering, example: Rendered, lost: list[Traced]) -> tuple[Rendered, list[Traced]]:
    """Some templates show the system prompt or the tools only while an answer is awaited. Train on what they show."""
    last = len(rendering.messages) - 1

    def is_input(piece: Traced) -> bool:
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
    return Rendered(prompt.text[:new] + example.text[old:], earlier + moved), still_lost
