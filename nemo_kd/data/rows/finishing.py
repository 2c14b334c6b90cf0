"""Whether an answer was cut off, by what a server said of it."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.rows.cells import as_flag, bare_name, is_empty, parsed
from nemo_kd.data.rows.content import BadRow

_REASON = re.compile(r"(?!rejected).*(finish|stop|done|termination|incomplete)(reasons?|details)|stoptype")
_FLAG = re.compile(r"(is|was|answer|response|completion|output)?(truncated|cutoff)|(hit|reached)(max|length|token).*")
_ABOUT_THE_ANSWER = re.compile(r"(?!rejected).*(meta|metadata|info|details|extra|stats)")
_YES_OR_NO = {**dict.fromkeys(("yes", "y", "t"), True), **dict.fromkeys(("no", "n", "f"), False)}
_CUT = re.compile(
    r"length|max|limit|exceed|truncat|incomplete|filter|safety|recitation|block|prohibited|spii|refusal|pause"
    r"|abort|cancel|error|fail|timeout|malformed|insufficient|repetition|^other$"
)
_ENDED = re.compile(r"stop|end_?(of_?)?(turn|text|sequence)?$|eos|tool_?(calls?|use)$|^function_?call|complete|done")
_NONE = re.compile(r"null|none|nan|.*unspecified")


def has_ended(reason: Any) -> bool:
    """For a field of an API's own reply, where each value but a few means that the model had more to say."""
    word = str(reason).lower().rpartition(".")[2]  # as Python prints a member of an enum
    return bool(_NONE.fullmatch(word) or (_ENDED.search(word) and not _CUT.search(word)))


def take_flag(fields: dict[str, Any], name: str) -> bool:
    """One that is no flag stays."""
    flag = _YES_OR_NO.get(str(fields.get(name)).strip().lower(), as_flag(fields.get(name)))
    return flag is not None and fields.pop(name) is not None and flag


def take_cut(fields: dict[str, Any]) -> bool:
    """Of a row's columns or a turn's fields, which lose those that say so."""
    verdicts: list[bool | None] = []
    unknown = ""
    for name, value in list(fields.items()):
        if _FLAG.fullmatch(bare_name(name)):
            verdicts += [True] * take_flag(fields, name)
        elif _REASON.fullmatch(bare_name(name)):
            found = set(_verdicts(bare_name(name), fields.pop(name)))
            verdicts += found if len(found) == 1 else ()
            if None in found or len(found) > 1:
                unknown = f"{name} is {reprlib.repr(value)}, which may or may not mean that the answer was cut off. "
                unknown += f"Write `length` or `stop` there, or leave it out with data.rename.{plain_name(name)}=null."
        elif _ABOUT_THE_ANSWER.fullmatch(bare_name(name)) and isinstance(inner := parsed(value), dict):
            reasons = [(bare_name(key), each) for key, each in inner.items() if _REASON.fullmatch(bare_name(key))]
            verdicts += (verdict for reason in reasons for verdict in _verdicts(*reason))
    if unknown and not {True, False} & {*verdicts}:
        raise BadRow(unknown)
    return any(verdicts)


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
