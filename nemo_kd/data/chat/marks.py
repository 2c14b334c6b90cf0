"""Answers of which only a part counts: those that were prefilled, and those that were cut off.

A mark in the answer's text passes through the template, and shows where that part begins or ends.
"""

import re

from nemo_kd.data.chat.template import Example
from nemo_kd.data.rows import Conversation, Message
from nemo_kd.data.rows.turns import IS_CUT, IS_PREFILL, counts, reasoning_field

# Private use, so no template's own text has them.
_START, _END, _CUT = "\U0010fff9", "\U0010fffa", "\U0010fffb"
UNFINISHED = re.compile(f"[{_END}{_CUT}]")


def whole_turns(conversation: Conversation, as_prompt: bool) -> list[Message]:
    """Each prefill joined to the answer that continues it. One that awaits its answer is cut off, for now."""
    turns: list[Message] = []
    for turn in conversation.messages:
        if turns and IS_PREFILL in turns[-1] and turn["role"] == "assistant":
            turn = _continued(turns.pop(), turn)
        turns.append(turn)
    if IS_PREFILL in turns[-1] or (conversation.truncated and counts(turns[-1]) and not as_prompt):
        turns[-1] = turns[-1] | {IS_CUT: True}
    return [_without(turn, IS_PREFILL) if IS_PREFILL in turn else turn for turn in turns]


def _continued(prefill: Message, rest: Message) -> Message:
    mark = "" if reasoning_field(rest) else _START  # reasoning comes first, and counts
    given = prefill["content"].replace(_START, "")
    return _without(prefill, IS_PREFILL, "weight") | rest | {"content": given + mark + rest["content"]}


def with_cuts_marked(turns: list[Message]) -> list[Message]:
    return [
        _marked(_without(turn, IS_CUT), _CUT if index == len(turns) - 1 else _END) if IS_CUT in turn else turn
        for index, turn in enumerate(turns)
    ]


def _marked(answer: Message, mark: str) -> Message:
    if "tool_calls" in answer:
        return answer
    text = answer["content"]
    if not text.strip() and (field := reasoning_field(answer)):
        return answer | {field: answer[field] + mark}
    # A template takes reasoning that isn't closed for an answer, and may put an empty reasoning in front of it.
    is_thinking = text.lstrip().startswith("<think>") and "</think>" not in text
    return answer | {"content": text + mark + "</think>" * is_thinking}


def _without(turn: Message, *names: str) -> Message:
    return {name: value for name, value in turn.items() if name not in names}


def unmarked(example: Example, ending: re.Pattern[str] | None = None) -> Example:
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
    return Example(text, answers, stops)
