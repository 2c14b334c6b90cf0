"""Where an answer's loss tokens begin and end: at a stop token, after a prefill, or where it was cut off.

For the last two, a mark in the answer's text passes through the template and shows the place.
"""

import re

from nemo_kd.data.chat.dialect import ANSWER, Dialect, in_form
from nemo_kd.data.chat.template import STAND_IN, Rendered, TextSpan, any_of
from nemo_kd.data.chat.tracing import Traced
from nemo_kd.data.rows.content import IS_CUT, IS_PREFILL, Conversation, Message, counts, reasoning_field, without

_CALL = in_form({"name": "probe_call", "arguments": {"key": STAND_IN}}, flat=False)
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_NEXT = "probe_next"
# Private use, so no template's own text has them.
_START, _END, _CUT = "\U0010fff9", "\U0010fffa", "\U0010fffb"
_UNFINISHED = re.compile(f"[{_END}{_CUT}]")


class Stops:
    """A server stops only at a single token, so each of these is one of the tokenizer's added tokens.

    They follow from the template and the tokenizer alone, so that rows have the same tokens for any pair of models.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._added, self._any_added = dialect, dialect.added, dialect.any_added
        end_of_text = dialect.template.variables.get("eos_token")
        self._closing, opening = self._between_turns()
        self.inner = {*self._within_an_answer(), *opening, dialect.template.variables.get("bos_token")} - {end_of_text}
        """The tokens that must not stop an answer."""
        self._tails: list[str] = []

        last, earlier = self._following(ANSWER, "user")
        own, marker = self._candidates(last, earlier)
        self.of_answer: str | None = next(iter([*own, *marker]), end_of_text)
        self._in_history = [token for token in earlier[:1] if token not in last]
        found = [self.of_answer, *(() if self.of_answer in earlier else marker)]

        last, earlier = self._following(_CALLING, "tool")
        closing, marker = self._candidates(last[::-1], earlier)
        closing, marker = ([token for token in each if self._added[token]] for each in (closing, marker))
        choices = [*closing, *marker] if own else [*marker, *closing]  # as an answer ends: by itself, or by a marker
        self.of_call = self.of_answer if self.of_answer in last else next(iter(choices), self.of_answer)
        found += [self.of_call, *(() if {self.of_answer, self.of_call} & {*earlier} else marker)]

        self.tokens = tuple(dict.fromkeys(filter(None, found)))
        self._listed = (*self.tokens, *filter(None, [end_of_text]))
        self.pattern = re.compile(any_of(self._listed))

    def may_be(self, token: str | None) -> bool:
        return token in self._added and token not in self.inner

    def _between_turns(self) -> tuple[list[str], set[str]]:
        """The tokens that close a question, and those that open an answer, which some templates always end with."""
        header = self._any_added.findall(self._dialect.after_a_question([], add_generation_prompt=True))
        first = self._any_added.findall(self._dialect.headers[0])[:1]  # it opens every turn, if it is here too
        at = next((at for at, token in enumerate(header) if at and token in first), max(len(header) - 1, 1))
        return header[:at], {*header[at:]} - {*header[:at]}

    def _within_an_answer(self) -> set[str]:
        """Tokens such as the end of the reasoning, or of the first of two calls."""
        turns = [ANSWER, _CALLING | ANSWER, _CALLING | {"tool_calls": [_CALL] * 2}]
        turns += [ANSWER | dict.fromkeys(self._dialect.reasoning_fields(with_a_call=False), STAND_IN)]
        turns += [_CALLING | dict.fromkeys(self._dialect.reasoning_fields(with_a_call=True), STAND_IN)]
        between = (text for turn in turns for text in self._dialect.after_a_question([turn]).split(STAND_IN)[1:-1])
        return {"<think>", "</think>", *(token for text in between for token in self._any_added.findall(text))}

    def _following(self, turn: Message, role: str) -> tuple[list[str], list[str]]:
        """The tokens after the turn's words where it is the last, and where a turn of that role follows."""
        texts = (self._dialect.after_a_question(turns) for turns in ([turn], [turn, {"role": role, "content": _NEXT}]))
        last, earlier = (text.partition(STAND_IN)[2].partition(_NEXT)[0] for text in texts)
        self._tails.append(earlier)
        return self._any_added.findall(last), self._any_added.findall(earlier)

    def _candidates(self, last: list[str], earlier: list[str]) -> tuple[list[str], list[str]]:
        """The tokens that could end the last turn, the likeliest first, and the one that could end an earlier turn."""
        beyond = [token for token in earlier if self.may_be(token) or token not in last]
        own = sorted(
            filter(self.may_be, last), key=lambda token: (token not in self._closing[-1:], not self._added[token])
        )
        return own, list(filter(self.may_be, beyond[:1]))

    def are_in(self, example: Rendered) -> bool:
        return all(example.text[start:end].rstrip().endswith(self._listed) for start, end in example.answers)

    def added_to(self, example: Rendered, pieces: list[Traced], *, ends_with_an_answer: bool) -> Rendered:
        """The history stays as a server would write it. Where it has no stop token, only the label is one."""
        text, answers, labels = example.text, sorted(example.answers), []
        words = sorted((piece.spans[0], piece.name) for piece in pieces if piece.spans and piece.turn is not None)
        for index, (start, end) in enumerate(answers):
            own = [(span[1], name) for span, name in words if start <= span[0] < end]
            other = next((span[0] for span, _ in words if span[0] >= end), None)
            following = answers[index + 1][0] if answers[index + 1 :] else len(text) + 1
            stop = self.of_call if any(name == "tool_calls" for _, name in own) else self.of_answer
            if not stop or start == end or _UNFINISHED.search(text, start, end):
                continue
            if found := self.pattern.search(text, max(own, default=(start,))[0], min(other or following, following)):
                answers[index] = start, max(end, found.end())
            elif ends_with_an_answer and not answers[index + 1 :]:
                text = text[:end] + self._spaced(stop)
                answers[index] = start, len(text)
            elif (other or len(text)) < following:  # else the same turn goes on
                labels.append((self._place_of_the_end(text, (start, end)), stop))
        return Rendered(text, answers, tuple(labels))

    def _spaced(self, stop: str) -> str:
        """With the white space that it has in front of it in a history."""
        return next((found[0] for tail in self._tails if (found := re.search(rf"\s*{re.escape(stop)}", tail))), stop)

    def _place_of_the_end(self, text: str, answer: TextSpan) -> int:
        inside = text[: answer[1]].rstrip()
        return next((len(inside) - len(token) for token in self._in_history if inside.endswith(token)), answer[1])

    def ending_with(self, example: Rendered, token: str) -> Rendered:
        """With this token in the place of the one that ends the last answer."""
        start, end = max(example.answers)
        *_, usual = None, *self.pattern.finditer(example.text, start, end)
        text = example.text[: usual.start() if usual else end] + token
        return example._replace(text=text, answers=[*sorted(example.answers)[:-1], (start, len(text))])


def whole_turns(conversation: Conversation, *, as_prompt: bool) -> list[Message]:
    """Each prefill joined to the answer that continues it. One that awaits its answer is cut off, for now."""
    turns: list[Message] = []
    for turn in conversation.messages:
        if turns and IS_PREFILL in turns[-1] and turn["role"] == "assistant":
            turn = _continued(turns.pop(), turn)
        turns.append(turn)
    if IS_PREFILL in turns[-1] or (conversation.truncated and counts(turns[-1]) and not as_prompt):
        turns[-1] = turns[-1] | {IS_CUT: True}
    return [without(turn, IS_PREFILL) for turn in turns]


def _continued(prefill: Message, rest: Message) -> Message:
    mark = "" if reasoning_field(rest) else _START  # reasoning comes first, and is trained on
    given = prefill["content"].replace(_START, "")
    return without(prefill, IS_PREFILL, "weight") | rest | {"content": given + mark + rest["content"]}


def with_cuts_marked(turns: list[Message]) -> list[Message]:
    return [_marked(turn, _CUT if index == len(turns) - 1 else _END) for index, turn in enumerate(turns)]


def _marked(turn: Message, mark: str) -> Message:
    answer = without(turn, IS_CUT)
    if IS_CUT not in turn or "tool_calls" in turn:
        return answer
    text = answer["content"]
    if not text.strip() and (field := reasoning_field(answer)):
        return answer | {field: answer[field] + mark}
    # A template takes reasoning that isn't closed for an answer, and may put an empty reasoning in front of it.
    is_thinking = text.lstrip().startswith("<think>") and "</think>" not in text
    return answer | {"content": text + mark + "</think>" * is_thinking}


def unmarked(example: Rendered, ending: re.Pattern[str] | None = None) -> Rendered:
    """A last answer that was cut off ends the text. A call has no mark, and loses its last match of `ending`."""
    text, answers, stops = example
    end = text.rfind(_CUT)
    if ending and answers:
        end = max((match.start() for match in ending.finditer(text, *max(answers))), default=-1)
    if end >= 0:
        text, answers = text[:end], [(start, min(stop, end)) for start, stop in answers if start < end]
    while (at := max(text.rfind(_START), text.rfind(_END))) >= 0:
        answers = [
            ((at, stop) if text[at] == _START else (start, at)) if start <= at < stop else (start, stop)
            for start, stop in answers
        ]
        answers = [(start - (start > at), stop - (stop > at)) for start, stop in answers]
        text, stops = text[:at] + text[at + 1 :], tuple((place - (place > at), token) for place, token in stops)
    return Rendered(text, answers, stops)
