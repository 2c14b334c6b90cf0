"""Telling the user what of their rows did not reach an example.

Whatever reads or renders a row leaves a `Notice` for each thing that it passes over. The corpus counts the rows with
each, and this file has the words for them.
"""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from nemo_kd.config.data import UNDECIDED, plain_name
from nemo_kd.errors import listed, refuse

log = logging.getLogger(__name__)

Tally = dict[str, list[Any]]
"""For each notice, joined by tabs: how many rows have it, and the place of the first. It is stored as JSON."""

MOST_LOST = 0.01
"""The share of a source's rows that may lose something vital before the run stops."""

_MOST_NOTICES = 200  # rows can have ever new columns
_METADATA = re.compile(
    r"(\w*_)?(id|ids|uid|uuid|idx|index|key|hash|source|url|uri|path|file|filename|date|time|timestamp|license"
    r"|licence|lang|language|model|dataset|subset|split|category|domain|topic|tags?|type|score|rating|author|generator"
    r"|meta|metadata|mask|dump)|"
)
_TEXT = re.compile(
    r"(system|context|passage|document|input|question|instruction|prompt|answer|output|response|completion|solution"
    r"|choice|option|text|chosen|history|refusal)s?|(system|option|choice)_\w+|[a-e]"
)
# Three words, a phrase in a script without spaces, or a formula or a piece of code.
_PROSE = re.compile(r"\S\s+\S+\s+\S|[^\x00-\u08ff]{5}|\w\(\S*\)")
_SENTENCE = re.compile(r"\S\s+\S+\s+\S+[.?!]$|[\u3002\uff1f\uff01]$")


@lru_cache(maxsize=1024)
def _by_name(name: str) -> bool | None:
    return True if _METADATA.fullmatch(name) else False if _TEXT.fullmatch(name) else None


def is_metadata(name: str, value: Any) -> bool:
    """This decides only how loudly a column or a field is named."""
    if (verdict := _by_name(plain_name(name))) is not None:
        return verdict and not (isinstance(value, str) and _SENTENCE.search(value[-200:]))
    return not any(_PROSE.search(text[:300]) for text in texts_in(value))


def texts_in(value: Any, skipped: Collection[str] = ()) -> Iterator[str]:
    """Every string at any depth, but for those under the `skipped` keys."""
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), str):
            yield item
        elif isinstance(item, dict):
            waiting += [inner for key, inner in item.items() if key not in skipped]
        elif isinstance(item, list):
            waiting += item


class Notice(NamedTuple):
    kind: str
    name: str = ""
    """Of the column, the field or the setting."""
    use: str = ""
    """A name under which it would be read, if there is one."""

    @classmethod
    def of_field(cls, name: str, value: Any, *, is_text: bool) -> "Notice":
        return cls("metadata", name) if is_metadata(name, value) else cls("field", name, "reasoning" * is_text)


class _Words(NamedTuple):
    what: str
    advice: str
    vital: str = ""
    """If it is lost from over `MOST_LOST` of the rows, the run stops unless `data.accept_lost` lists this."""


_ANOTHER = "Set data.chat_template to one that shows it."
_LEAVE_OUT = "data.rename.{key}=null leaves it out without this warning."
_RENAME = "{reading} " + _LEAVE_OUT
_KINDS = {
    "reasoning": _Words(
        "lost reasoning (`{name}`) to the chat template",
        "data.reasoning=inline writes it into the answer between <think> and </think>, and data.reasoning=drop trains "
        "without it. Or set data.chat_template to one that shows it.",
        "reasoning",
    ),
    "earlier_reasoning": _Words(
        "lost the reasoning of earlier turns (`{name}`), which the chat template leaves out of a history",
        "data.split_turns=true trains every answer on its reasoning.",
    ),
    "system": _Words("lost the system prompt to the chat template", _ANOTHER, "system"),
    "stored": _Words(
        "lost the earlier turns or the prompt that the server keeps under `{name}`",
        "Log the whole conversation with each request.",
        "prompt",
    ),
    "server_tool": _Words(
        "lost `{name}`, which only the API's server can run, and which the answer may rest on",
        "Give such a tool as a function, or remove those rows.",
        "tools",
    ),
    "marks": _Words(
        "with the teacher's token {name} in an answer, which the student's tokenizer lacks and would spell out",
        "It may mark reasoning or a call. Move that into `reasoning_content` or `tool_calls`, or remove those rows.",
        "marks",
    ),
    "second_system": _Words(
        "lost the system prompt in the column `{name}`, for having another already", _LEAVE_OUT, "system"
    ),
    "prompt": _Words("lost a user's turn to the chat template", _ANOTHER, "prompt"),
    "answer": _Words("lost an answer to the chat template", _ANOTHER, "answer"),
    "untagged": _Words(
        "with {name} outside the chat template's {{% generation %}} tags, where it doesn't count",
        "Switch it on with data.chat_template_kwargs, or set data.chat_template to one with other tags or none.",
    ),
    "template": _Words("lost {name} to the chat template", _ANOTHER, "tools"),
    "changed": _Words("lost a part of {name} to the chat template", "Set data.chat_template to one that copies it."),
    "setting": _Words(
        "with `{name}` in chat_template_kwargs, which the chat template doesn't read",
        "Set data.chat_template to one that does.",
    ),
    "framed": _Words(
        "with {name} inside a turn, as if a chat template had been applied already",
        "If it was, set data.chat_template=none, and data.tokenizer to the tokenizer that it was for.",
    ),
    "trailing": _Words(
        "lost the turns after the last answer", "They teach nothing; data.split_turns=false keeps them."
    ),
    "column": _Words("with text in the column `{name}`, which is unused", _RENAME),
    "reasoning_column": _Words("lost the reasoning in the column `{name}`, which is unused", _RENAME, "reasoning"),
    "field": _Words("with text in a turn's `{name}`, which the chat template doesn't show", _RENAME),
    "control": _Words(
        "with numbers in the column `{name}`, which have no effect on what counts",
        "A turn is left out with `weight`: 0, and a token with the label -100. " + _LEAVE_OUT,
    ),
    "zero_label": _Words(
        "with `{name}` 0, which may mark a bad answer or be a class",
        "data.rename.{key}=kto_tag leaves those rows out, and data.rename.{key}=null trains on them.",
        UNDECIDED,
    ),
    "other_prompt": _Words(
        "lost a prompt that differs from the one in the answer's own turns, which is used",
        "If the answer's column holds the whole conversation, set data.messages_column to it.",
    ),
    "tools_twice": _Words(
        "with tools that the system prompt defines already, and that the chat template shows again",
        "data.rename.tools=null leaves out the second copy.",
    ),
    "second_text": _Words(
        "lost the second text of a turn that has two of `value`, `content`, `text` and `parts`",
        "Leave one out, as with data.rename.value=null, or join them, as with data.rename.value=content.",
    ),
    "media": _Words("lost the images or sound in the column `{name}`, as only text is trained on", _LEAVE_OUT, "media"),
    "flag": _Words(
        "with a `{name}` that would count a turn other than the assistant's, which never counts",
        "To count every token, give the rows as plain text.",
    ),
    "unparsed_call": _Words(
        "with a function_call turn that is no JSON object with a `name`, and is trained on as text", "Mend those rows."
    ),
    "undesirable": _Words("not trained on, for having `{name}` false", "data.rename.{key}=null trains on those too."),
    "echo": _Words(
        "with an answer in `{name}` that begins with the whole prompt, which then appears twice",
        "If that column holds the whole text, set data.text_column={name}.",
    ),
    "empty_prompt": _Words("with an empty prompt", "If the prompt is in another column, set data.prompt_column."),
    "positions": _Words(
        "with gaps in `{name}`, which are closed: each example counts up from 0",
        "data.rename.{key}=null leaves the column out.",
    ),
}


def add_to_tally(tally: Tally, notices: Iterable[Notice], place: str) -> None:
    keys = {_key(notice) for notice in notices}
    if len(tally) >= _MOST_NOTICES:
        keys = {key if key in tally else key.partition("\t")[0] + "\t…\t…" for key in keys}
    for key in keys:
        tally.setdefault(key, [0, place])[0] += 1


@lru_cache(maxsize=1024)
def _key(notice: Notice) -> str:
    return "\t".join(part[:80] if part.isprintable() else ascii(part[:80]) for part in notice)


def names_of(kind: str, tally: Tally) -> list[str]:
    return sorted({notice.name for notice, _, _ in _entries(tally) if notice.kind == kind})


def without_column(tally: Tally, *names: str | None) -> Tally:
    """For columns that are used, though not for training."""
    unread = ("column", "reasoning_column", "metadata")
    used = {_key(each) for each, _, _ in _entries(tally) if each.kind in unread and plain_name(each.name) in names}
    return {key: entry for key, entry in tally.items() if key not in used}


def _entries(tally: Tally) -> Iterator[tuple[Notice, int, str]]:
    return ((Notice(*key.split("\t")), count, place) for key, (count, place) in sorted(tally.items()))


def report_losses(tally: Tally, rows: int, accepted: Collection[str], prefix: str = "") -> list[str]:
    """Warn of each loss with its first row and the way out, or refuse those that are too much. Returns a summary."""
    entries = [(_KINDS[entry[0].kind], *entry) for entry in _entries(tally) if entry[0].kind in _KINDS]
    summaries, warnings, problems = [], [], []
    for words, notice, count, place in entries:
        summaries.append(f"{plural(count, 'row')} {words.what.format(**notice._asdict())}")
        message = f"{prefix}{summaries[-1]} (first: {place}). {_advice(words, notice)}"
        # One row's reasoning may be in one field, and the next one's in another.
        lost = sum(count for other, _, count, _ in entries if other.vital == words.vital)
        is_vital = words.vital and words.vital not in accepted
        if is_vital and words.vital == UNDECIDED:
            problems.append(message)
        elif is_vital and lost > MOST_LOST * rows:
            way_on = f"to go on so, set data.accept_lost={words.vital}"
            problems.append(f"{message} That is over {MOST_LOST:.0%} of the rows; {way_on}.")
        else:
            warnings.append(message)
    refuse(problems)
    for message in warnings:
        log.warning("%s", message)
    return summaries


def _advice(words: _Words, notice: Notice) -> str:
    key = plain_name(notice.name)
    reading = f"data.rename.{key}={notice.use} reads it." if notice.use else "To train on it, write it into a turn."
    if notice.use in ("context", "system"):
        reading = f"{reading[:-1]}, and data.rename.{key}=teacher_context shows it to the teacher alone."
    return words.advice.format(name=notice.name, key=key, reading=reading)


def unread_metadata(tally: Tally) -> str:
    return listed([name or "a column with no name" for name in names_of("metadata", tally)], most=40)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
