"""An answer that was cut off ends its example, with nothing after it that would teach the student to stop there."""

import re

from nemo_kd.data.chat.template import Span
from nemo_kd.data.rows import Message
from nemo_kd.data.rows.turns import reasoning_field

_CUT = "\U0010fffb"  # private use, so no template's own text has it


def with_cut_marked(answer: Message) -> Message:
    """The mark passes through the template, and shows where the answer's own text ends."""
    if "tool_calls" in answer:
        return answer
    text = answer["content"]
    if not text.strip() and (field := reasoning_field(answer)):
        return answer | {field: answer[field] + _CUT}
    # A template takes reasoning that isn't closed for an answer, and may put an empty reasoning in front of it.
    is_thinking = text.lstrip().startswith("<think>") and "</think>" not in text
    return answer | {"content": text + _CUT + "</think>" * is_thinking}


def cut_off(text: str, answers: list[Span], ending: re.Pattern[str] | None = None) -> tuple[str, list[Span]]:
    """Up to the mark. A tool call has none, and loses its last match of `ending` instead."""
    end = text.rfind(_CUT)
    if ending and answers:
        end = max((match.start() for match in ending.finditer(text, *max(answers))), default=-1)
    if end < 0:
        return text, answers
    return text[:end], [(start, min(stop, end)) for start, stop in answers if start < end]
