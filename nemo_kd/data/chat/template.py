"""Running a chat template: in the sandbox of `transformers`, and within limits on time and length."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from nemo_kd.data.rows import BadRow, Message
from nemo_kd.errors import first_line
from nemo_kd.time_limit import OutOfTime, time_limit

TextSpan = tuple[int, int]

STAND_IN = "\U0010fffd"  # private use, so no template's own text has it
HIDDEN_THINK_END = "<\U0010fffcthink>"
"""Passes through a template that would cut an answer at `</think>`, and comes out as that."""
SECONDS, SECONDS_PER_TURN = 2.0, 0.01
MOST_ADDED_CHARACTERS = 1_000_000

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_DOUBLE_OPENING = re.compile(
    rf"(?:<think>\s*</think>|</?think>)\s*(?=<think>(?:(?!</think>).)*?{HIDDEN_THINK_END})", re.S
)
# Some templates print today's date, which would make the same rows different data tomorrow.
_TODAY = datetime(2024, 7, 26)
_USUAL_VARIABLES = {"tools": None, "documents": None, "add_generation_prompt": False, "strftime_now": _TODAY.strftime}


def any_of(tokens: Iterable[str]) -> str:
    """A pattern that takes the longest of them."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def loosely(literal: str, text: str, at_the_end: bool = False) -> re.Pattern[str]:
    """Finds the literal as it stands if the text has it so, and else with other white space around its words."""
    words = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", literal)))
    loose = rf"(?<!\s)\s*{words}\s*" if words else r"\s+" if not at_the_end else ""
    is_exact = text.endswith(literal) if at_the_end else literal in text
    return re.compile((re.escape(literal) if is_exact else loose) + r"\Z" * at_the_end)


class Rendered(NamedTuple):
    """An example as text, with the spans that the loss is taken over."""

    text: str
    answers: list[TextSpan]
    stops: tuple[tuple[int, str], ...] = ()
    """Where an answer in the history is followed by no stop token, and the one that is the label there instead."""


class TemplateFails(BadRow):
    """The template raised an error. Another spelling of the same turns may pass."""


@dataclass(frozen=True)
class Template:
    source: str
    variables: dict[str, Any] = field(default_factory=dict)
    wants_parts: bool = False
    """It reads a turn's content as a list of parts."""
    wants_none: bool = False
    """It shows a turn's tool calls only if the content is None."""

    @cached_property
    def has_tags(self) -> bool:
        return bool(_GENERATION_TAG.search(self.source))

    def mentions(self, word: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", self.source))

    def given(self, variables: dict[str, Any]) -> "Template":
        return replace(self, variables=self.variables | variables) if variables else self

    def text(self, messages: list[Message]) -> str:
        return self.render(messages)[0]

    def render(self, messages: list[Message], *, tags: bool = False) -> tuple[str, list[TextSpan]]:
        """The text and, if asked for, what the `{% generation %}` tags enclose."""
        # The public function of transformers 5 copies reasoning to its other names, and lets no `strftime_now` through.
        from transformers.utils.chat_template_utils import _compile_jinja_template, _render_with_assistant_indices

        turns = list(map(self._spelled, messages)) if self.wants_parts or self.wants_none else messages
        variables = _USUAL_VARIABLES | self.variables | {"messages": turns}
        seconds = SECONDS + SECONDS_PER_TURN * len(turns)
        try:
            with time_limit(seconds):
                compiled = _compile_jinja_template(self.source)
                text, spans = (
                    _render_with_assistant_indices(compiled, **variables) if tags else (compiled.render(variables), [])
                )
        except (OutOfTime, MemoryError) as error:
            cause = "runs out of memory" if isinstance(error, MemoryError) else f"takes over {seconds:.0f} seconds"
            raise BadRow(f"the chat template {cause}. Set data.chat_template to another.") from None
        except Exception as error:  # a template can fail in any way that Python can
            raise TemplateFails(
                f"the chat template fails: {first_line(error)} Mend the row, or set data.chat_template to another."
            ) from error
        if len(text) > MOST_ADDED_CHARACTERS and len(text) > MOST_ADDED_CHARACTERS + 8 * len(str(variables)):
            raise BadRow(f"the chat template writes {len(text):,} characters. Set data.chat_template to another.")
        return _with_reasoning_shown(text, spans)

    def _spelled(self, message: Message) -> Message:
        if self.wants_none and "tool_calls" in message and not message["content"].strip():
            return message | {"content": None}
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self.wants_parts else message


def _with_reasoning_shown(text: str, spans: list[TextSpan]) -> tuple[str, list[TextSpan]]:
    if HIDDEN_THINK_END not in text:
        return text, spans
    # Having seen no reasoning, the template may have opened or closed an empty one in front of it.
    for match in reversed(list(_DOUBLE_OPENING.finditer(text))):
        start, end = match.span()
        text = text[:start] + text[end:]
        moved = [at if at <= start else max(start, at - (end - start)) for span in spans for at in span]
        spans = list(zip(moved[::2], moved[1::2], strict=True))
    return text.replace(HIDDEN_THINK_END, "</think>"), spans
