"""Finding the characters that the assistant would generate: its text, its reasoning, its calls and its end token."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from nemo_kd.data.chat.dialect import Dialect
from nemo_kd.data.chat.template import STAND_IN, Template, TemplateFails, TextSpan
from nemo_kd.data.chat.tracing import Traced, trace
from nemo_kd.data.rows.content import REASONING_FIELDS, BadRow, Message, counts

SAID = ("content", "<think>", "tool_calls", *REASONING_FIELDS)
"""The pieces of an assistant's turn that it generates itself."""
_CUT_OPENING, _CUT_ENDING, _LAST_TAG = map(re.compile, (r"^[^<]*>\s*", r"<[^>]*$", r"<[^<>]*>\s*$"))


def _shared_start(one: str, other: str) -> int:
    """The length of the common prefix."""
    return bisect.bisect_left(range(len(one)), True, key=lambda last: not other.startswith(one[: last + 1]))


def _shared_end(one: str, other: str) -> int:
    return _shared_start(one[::-1], other[::-1])


def overlaps(span: TextSpan, others: list[TextSpan]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


class Rendering:
    """One conversation as one template renders it."""

    def __init__(self, dialect: Dialect, template: Template, messages: list[Message], attachments: dict[str, Any]):
        self.messages, self._dialect, self._attachments = messages, dialect, attachments
        self._template = template.given(attachments)
        self.text, self._tagged = self._template.render(messages, tags=template.has_tags)
        self._turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]

    def until(self, end: int, *, as_prompt: bool = False) -> "Rendering":
        """Of the turns before `end`."""
        template = self._template.given({"add_generation_prompt": as_prompt})
        return Rendering(self._dialect, template, self.messages[:end], self._attachments)

    @cached_property
    def pieces(self) -> list[Traced]:
        return trace(self._template, self.messages, self._attachments, self.text)

    @cached_property
    def _said(self) -> dict[int, list[TextSpan]]:
        """Where each turn's own words stand. A call's name may stand a second time, beside its result."""
        said: dict[int, list[TextSpan]] = {index: [] for index in range(len(self.messages))}
        for piece in self.pieces:
            if piece.turn is not None and piece.name in SAID:
                said[piece.turn] += piece.spans[:1]
        return said

    def answers(self) -> list[TextSpan]:
        """The spans that the loss is taken over."""
        if self._template.has_tags:
            return self._within_tags()
        if spans := self._copied or self._verbatim():
            return [self._through_ending(span) for turn, span in spans.items() if counts(self.messages[turn])]
        found = [(turn, span) for turn in self._trained for span in self._answer(turn)]
        if any(overlaps(span, self._words_of_others(turn)) for turn, span in found):
            raise BadRow(
                "the answers can't be told from the other turns in what the chat template writes. "
                "Set data.chat_template to one with {% generation %} tags around them."
            )
        return [span for _, span in found]

    @cached_property
    def _trained(self) -> list[int]:
        """What is left of a turn whose words are all dropped would teach the student to say nothing."""
        shown = {piece.turn for piece in self.pieces if piece.name in SAID and piece.kept}
        return [turn for turn in self._turns if turn in shown and counts(self.messages[turn])]

    def _within_tags(self) -> list[TextSpan]:
        spans = [self._through_stop_token(span) for span in self._tagged]
        context = [turn for turn in self._turns if turn not in self._trained]
        if len(spans) == len(self._turns):
            spans = [span for span, turn in zip(spans, self._turns, strict=True) if turn not in context]
        elif context:
            spans = self._without_context(spans, context)
        results = [
            span for turn, message in enumerate(self.messages) if message["role"] == "tool" for span in self._said[turn]
        ]
        for start, end in results:
            spans = [part for a, b in spans for part in ((a, min(b, start)), (max(a, end), b)) if part[0] < part[1]]
        return spans

    def _without_context(self, spans: list[TextSpan], context: list[int]) -> list[TextSpan]:
        """For tags that aren't one pair for each answer. A pair with no words in it goes with the nearest words."""
        words = sorted((span, turn in context) for turn in self._turns for span in self._said[turn])
        kept = []
        for span in spans:
            inside = {is_context for own, is_context in words if overlaps(span, [own])}
            if len(inside) > 1:
                raise BadRow(
                    "some answers aren't to count, but the chat template doesn't have one {% generation %} block "
                    "for each answer. Set data.chat_template to one without the tags."
                )
            nearest = min(
                words, key=lambda word: max(word[0][0] - span[1], span[0] - word[0][1]), default=(span, False)
            )
            kept += [] if nearest[1] else [span]
        return kept

    def _through_ending(self, span: TextSpan) -> TextSpan:
        ending = self._dialect.ending.match(self.text, span[1])
        return (span[0], ending.end()) if ending and span[0] < span[1] else span

    def _through_stop_token(self, span: TextSpan) -> TextSpan:
        """Unless it ends with that already. Templates differ on whether it is inside their tags."""
        inside, stop = self.text[span[0] : span[1]].rstrip(), self._dialect.end_of_turn
        ending = self._dialect.ending.match(self.text, span[1])
        if ending and stop and ending[0].strip() == stop and not inside.endswith(stop):
            return span[0], ending.end()
        return span

    def _around(self, turns: list[int]) -> list[str]:
        """The text around those turns' answers.

        Rendering ever longer beginnings wouldn't do: templates move the system prompt, or treat the last turn apart.
        """
        hollow = list(self.messages)
        for turn in turns:
            hollow[turn] = {"role": "assistant", "content": STAND_IN}
        return self._template.text(hollow).split(STAND_IN)

    def _verbatim(self) -> dict[int, TextSpan]:
        """Where the template copies at least each answer, perhaps trimmed. Else empty."""
        if not self._turns or any("tool_calls" in message for message in self.messages):
            return {}
        return self._filled_into(self._around(self._turns), self._turns)

    @cached_property
    def _copied(self) -> dict[int, TextSpan]:
        """The most usual case, with no more rendering: turns of text alone, all copied into a known frame."""
        if self._attachments or not all(turn.keys() <= {"role", "content", "weight"} for turn in self.messages):
            return {}
        frame = self._dialect.frame(tuple(turn["role"] for turn in self.messages))
        return self._filled_into(frame, range(len(self.messages)))

    @property
    def is_a_copy(self) -> bool:
        """If so, nothing is lost and there is no need for `pieces`."""
        return bool(self._copied) and not self._template.has_tags

    def _filled_into(self, around: list[str], turns: Sequence[int]) -> dict[int, TextSpan]:
        """Each turn's span, if those turns' texts between `around` give the whole text."""
        for trim in (str, str.strip) if len(around) == len(turns) + 1 else ():
            rebuilt, spans = around[0], {}
            for turn, after in zip(turns, around[1:], strict=True):
                content = trim(self.messages[turn]["content"])
                spans[turn] = (len(rebuilt), len(rebuilt) + len(content))
                rebuilt += content + after
            if rebuilt == self.text:
                return spans
        return {}

    def _answer(self, turn: int) -> list[TextSpan]:
        """For tool calls and reasoning."""
        if "tool_calls" in self.messages[turn] and turn < len(self.messages) - 1:
            alone = self.until(turn + 1)  # measured before its result, as templates refuse a result with no call
            start, end = alone._what_changes(turn)
            if self.text.startswith(alone.text[:end]) and self._holds(turn, (start, end)):
                return [(start, end)]
            found = self.text.find(alone.text[start:end], self._end_of_words_before(turn))
            if found >= 0 and self._holds(turn, (found, found + end - start)):
                return [(found, found + end - start)]
        with contextlib.suppress(TemplateFails):
            if self._holds(turn, span := self._what_changes(turn)):
                return [span]
        return list(self._around_its_words(turn))

    def _holds(self, turn: int, span: TextSpan) -> bool:
        """An answer has all the words of its turn, and none of another."""
        is_whole = all(span[0] <= start and end <= span[1] for start, end in self._said[turn])
        return is_whole and not overlaps(span, self._words_of_others(turn))

    def _words_of_others(self, turn: int) -> list[TextSpan]:
        return [span for index, spans in self._said.items() if index != turn for span in spans]

    def _end_of_words_before(self, turn: int) -> int:
        nearest = next(filter(None, (self._said[index] for index in reversed(range(turn)))), [])
        return max((end for _, end in nearest), default=0)

    def _what_changes(self, turn: int) -> TextSpan:
        """Whatever changes in the text when this turn is replaced."""
        text, around = self.text, self._around([turn])
        if len(around) == 1:
            return 0, 0
        start = _shared_start(text, around[0])
        end = len(text) - _shared_end(text[start:], around[-1])
        # Where the template itself opens the reasoning, the answer starts as early as generation does.
        return self._through_ending((self._start_of_generation(turn, start) or start, end))

    def _start_of_generation(self, turn: int, latest: int) -> int | None:
        """Where the prompt that a server would build for this turn ends, if that is no later than `latest`."""
        if not turn:
            return None
        prompt = self._template.given({"add_generation_prompt": True}).text(self.messages[:turn])
        bare = self._template.given({"add_generation_prompt": False}).text(self.messages[:turn])
        if prompt == bare:
            return None
        if self.text.startswith(prompt):
            return len(prompt) if len(prompt) <= latest else None
        header = prompt.removeprefix(bare)  # the history has changed since, as when it loses its reasoning
        found = self.text.rfind(header, self._end_of_words_before(turn), latest)
        return found + len(header) if found >= 0 else None

    def _around_its_words(self, turn: int) -> Iterator[TextSpan]:
        """For a template that writes a result inside the turn that called.

        The turn's words count with as much around them as they have where the turn ends the conversation.
        """
        alone, others = self.until(turn + 1), self._words_of_others(turn)
        start, end = alone._what_changes(turn)
        start = max(start, alone._end_of_words_before(turn))
        here, there = (
            [piece for piece in each.pieces if piece.turn == turn and piece.name in SAID] for each in (self, alone)
        )
        words = sorted((a.spans[0], b.spans[:1]) for a, b in zip(here, there, strict=True) if a.spans)
        runs = itertools.groupby(words, lambda word: sum(other[0] < word[0][0] for other in others))
        for number, (_, group) in enumerate(runs):
            run = list(group)
            (first, first_there), (last, last_there) = run[0], run[-1]
            before = alone.text[start : first_there[0][0]] if first_there and not number else ""
            after = alone.text[last_there[0][1] : end] if last_there else ""
            left, right = self._widened((first[0], last[1]), before, after, others)
            yield (None if number else self._start_of_generation(turn, first[0])) or left, right

    def _widened(self, span: TextSpan, before: str, after: str, others: list[TextSpan]) -> TextSpan:
        """By as much of `before` and `after` as stands around it. What two tags have in common belongs to neither."""
        start, end = span
        shared = _shared_end(before, self.text[:start])
        start -= shared if shared == len(before) else len(_CUT_OPENING.sub("", self.text[start - shared : start]))
        shared = _shared_start(after, self.text[end:])
        if after and shared == len(after):
            return start, end + shared
        opens_a_result = any(other[0] == end + shared for other in others)
        tail = (_LAST_TAG if opens_a_result else _CUT_ENDING).sub("", after[:shared])
        return self._through_stop_token((start, end + len(tail)))
