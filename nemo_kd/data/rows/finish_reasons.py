"""Whether an answer was cut off, by what a server said of it."""

import contextlib
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.rows.cells import as_flag, bare_name, is_empty, parsed
from nemo_kd.data.rows.content import BadRow

_OWN = r"(native|response|completion|output|answer|generation|generated|teacher|model|choices|distilabel|extra|\d)*"
_REASON = re.compile(rf"{_OWN}((finish|stop|done|end|completion|incomplete)(reasons?|details)|(finish|stop)type)")
_FLAG = re.compile(rf"(is|was|{_OWN})(truncated|cutoff)|(hit|reached|stopped)(max|length|token|limit).*")
_ABOUT_THE_ANSWER = re.compile(rf"{_OWN}(meta|metadata|metainfo|info|details|extra|stats)")
_YES_OR_NO = {**dict.fromkeys(("yes", "y", "t"), True), **dict.fromkeys(("no", "n", "f"), False)}
_CUT = re.compile(
    r"length|max|limit|exceed|truncat|incomplete|filter|safety|recitation|block|prohibited|spii|refusal|pause"
    r"|abort|cancel|error|fail|timeout|malformed|insufficient|repetition|guardrail|unfinish|^not_|^(other|language)$"
)
_ENDED = re.compile(
    r"stop|eos|complete|done|finish|success|end_?(of_?)?(turn|text|sequence)?$"
    r"|^(tool_?(calls?|use)|function_?call|word)$"
)
_NONE = re.compile(r"null|none|nan|.*unspecified")


def has_ended(reason: Any) -> bool:
    """For a field of an API's own reply, where each value but a few means that the model had more to say.

    Gemini's may be a number, of which 1 is its STOP.
    """
    word = str(reason).lower().rpartition(".")[2]  # as Python prints a member of an enum
    return bool(word in ("", "0", "1") or _NONE.fullmatch(word) or (_ENDED.search(word) and not _CUT.search(word)))


def is_about_the_end(name: str, value: Any) -> bool:
    name = bare_name(name)
    return bool(_REASON.fullmatch(name) or _FLAG.fullmatch(name)) or (name == "status" and value == "incomplete")


def take_flag(fields: dict[str, Any], name: str) -> bool:
    """One that is no flag stays."""
    flag = _YES_OR_NO.get(str(fields.get(name)).strip().lower(), as_flag(fields.get(name)))
    return flag is not None and fields.pop(name) is not None and flag


def take_cut(fields: dict[str, Any]) -> bool:
    """Of a row's columns or a turn's fields, which lose those that say so."""
    verdicts: dict[str, set[bool | None]] = {}
    for name, value in list(fields.items()):
        if _ABOUT_THE_ANSWER.fullmatch(bare := bare_name(name)):
            *_, inner = None, *(each if isinstance(each := parsed(value), list) else [each])
            with contextlib.suppress(BadRow):  # there, such a name may mean anything
                verdicts[name] = {True} if isinstance(inner, dict) and take_cut(_flat(inner)) else set()
        elif _FLAG.fullmatch(bare):
            verdicts[name] = {True} if take_flag(fields, name) else set()
        elif is_about_the_end(name, value):
            verdicts[name] = set(_verdicts(bare, value := fields.pop(name)))
            if None in verdicts[name] or len(verdicts[name]) > 1:
                verdicts[name], unknown = {None}, (name, value)
    if any("finish" in name.lower() and found - {None} for name, found in verdicts.items()):
        # Beside it, vLLM's `stop_reason` is a stop string, which may be any word.
        verdicts = {name: found for name, found in verdicts.items() if "stop" not in name.lower()}
    found = set().union(*verdicts.values())
    if found == {None}:
        name, value = unknown
        raise BadRow(
            f"{name} is {reprlib.repr(value)}, which may or may not mean that the answer was cut off. Write `length` "
            f"or `stop` there, or leave it out with data.rename.{plain_name(name)}=null."
        )
    return True in found


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if is_about_the_end(name, value)}


def _verdicts(name: str, value: Any) -> Iterator[bool | None]:
    """None for a value that is not known."""
    if is_empty(value := parsed(value)) or _NONE.fullmatch(word := str(value).strip().lower()):
        return
    if name.startswith("incomplete"):
        yield True
    elif isinstance(value, list | dict):
        for each in value if isinstance(value, list) else [value.get("type", value.get("reason", ""))]:
            yield from _verdicts(name, each) if isinstance(each, str) else [None]
    elif "stop" in name and not re.fullmatch(r"[a-z][\w. -]*", word):
        yield False  # vLLM gives the stop string, or the id of the stop token
    else:
        word = plain_name(word.rpartition(".")[2])
        yield True if _CUT.search(word) else False if has_ended(word) else None
