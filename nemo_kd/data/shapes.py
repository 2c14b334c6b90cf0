"""What a row means. Every shape comes down to a document, a conversation, or ids."""

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from nemo_kd.config.data import DataConfig
from nemo_kd.data.decoding import is_unicode
from nemo_kd.data.readers import MAX_ROW_CHARACTERS, too_long
from nemo_kd.data.samples import UNCOUNTED
from nemo_kd.errors import UserError

Message = dict[str, Any]


@dataclass(frozen=True)
class Document:
    blocks: Iterable[str]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """An assistant's turn with `weight` 0 is context only."""
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Tokenized:
    ids: np.ndarray
    labels: np.ndarray


Content = Document | Conversation | Tokenized


@dataclass(frozen=True)
class Record:
    place: str
    shape: str
    content: Content


class BadRow(ValueError):
    """What is wrong with a row. Whoever knows the row's place turns it into a `UserError`."""


@dataclass(frozen=True)
class RowShape:
    columns: tuple[str, ...]
    read: Callable[..., Content]
    """Takes the row, then the names of `columns`."""


_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}


def _string(value: Any, column: str) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value) if value == value else ""  # pandas writes an empty cell as NaN
    if not isinstance(value, str):
        raise BadRow(f"{column} is {reprlib.repr(value)}. It must be text.")
    if not is_unicode(value):
        raise BadRow(f"{column} holds half of a surrogate pair, such as \\ud83d. Mend or remove the row.")
    return value


def _list(value: Any, column: str) -> list[Any]:
    if isinstance(value, str):  # a table holds lists as JSON
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise BadRow(f"{column} is the text {reprlib.repr(value)}. It must be a list, written as JSON.") from None
    if value is not None and not isinstance(value, list):
        raise BadRow(f"{column} is {reprlib.repr(value)}. It must be a list.")
    return value or []


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return _string(value, "a turn's content")
    for part in value:
        if not isinstance(part, dict) or part.get("type", "text") != "text" or "text" not in part:
            raise BadRow(f"a turn holds {reprlib.repr(part)}. Only text can be trained on.")
    return "".join(_string(part["text"], "a turn's content") for part in value)


def _tool_call(call: Any) -> Any:
    """Templates take arguments as an object; OpenAI's format holds them as a string."""
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    except (LookupError, TypeError, ValueError):
        return call


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict) or not turn.keys() & {"content", "value", "tool_calls"}:
        raise BadRow(f"a turn is {reprlib.repr(turn)}. It needs `role` and `content`, or `from` and `value`.")
    message = {key: value for key, value in turn.items() if value is not None}  # Arrow fills absent keys with null
    speaker = message.pop("from", None) or message.get("role")
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise BadRow(f"a turn has the role {speaker!r}. Use system, user, assistant or tool.")
    message |= {"role": role, "content": _content(message.pop("value", message.get("content")))}
    if calls := _list(message.pop("tool_calls", None), "tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"a turn has the weight {message['weight']!r}. Use 1 to count it or 0 not to.")
    return message


def _conversation(row: dict[str, Any], messages: list[Message]) -> Conversation:
    system = _string(row.get("system") or row.get("system_prompt"), "system")
    if system and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Conversation(messages, _list(row.get("tools"), "tools") or None)


def _text(row: dict[str, Any], column: str) -> Document:
    text = _string(row[column], column)
    return Document([text] if text and not text.isspace() else [])


def _turns(row: dict[str, Any], column: str) -> Conversation:
    if isinstance(mask := row.get("mask"), str) and "assistant" in mask.lower():  # NeMo's name for who isn't counted
        raise BadRow(f"mask is {mask!r}, but only the assistant's turns can count. Set it to User.")
    return _conversation(row, [_message(turn) for turn in _list(row[column], column)])


def _pair(row: dict[str, Any], prompt: str, answer: str) -> Conversation:
    def turns(column: str, role: str) -> list[Message]:
        if isinstance(row[column], list):
            return [_message(turn) for turn in row[column]]
        return [{"role": role, "content": _string(row[column], column)}]

    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns(prompt, "user")]
    return _conversation(row, context + turns(answer, "assistant"))


def _alpaca(row: dict[str, Any], instruction: str, answer: str) -> Conversation:
    parts = (_string(row.get(column), column) for column in (instruction, "input", "context"))
    exchanges = [*_list(row.get("history"), "history"), ["\n\n".join(filter(str.strip, parts)), row[answer]]]
    messages = []
    for exchange in exchanges:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow(f"history holds {reprlib.repr(exchange)}. Each entry must be [prompt, answer].")
        messages.append({"role": "user", "content": _string(exchange[0], instruction)})
        messages.append({"role": "assistant", "content": _string(exchange[1], answer)})
    return _conversation(row, messages)


def _integers(row: dict[str, Any], column: str, length: int | None = None) -> np.ndarray:
    values = _list(row[column], column)
    try:
        numbers = np.array(values)
    except ValueError:  # ragged
        numbers = np.array(None)
    if numbers.ndim != 1 or numbers.dtype.kind not in "bif" or not (abs(numbers) < 2**31).all() or (numbers % 1).any():
        raise BadRow(f"{column} is {reprlib.repr(values)}. It must be a flat list of whole numbers below 2^31.")
    if length not in (None, len(numbers)):
        raise BadRow(f"{column} has {len(numbers)} entries and input_ids has {length}. Make them equal.")
    return numbers.astype(np.int32)


def _tokenized(row: dict[str, Any], column: str) -> Tokenized:
    ids = _integers(row, column)
    given = {
        name: _integers(row, name, len(ids))
        for name in ("labels", "attention_mask", "completion_mask", "assistant_masks", "loss_mask")
        if row.get(name) is not None
    }
    labels = given.pop("labels", ids)
    counted = labels != UNCOUNTED
    if (lowest := min(ids.min(initial=0), labels[counted].min(initial=0))) < 0:
        raise BadRow(f"the id {lowest} is negative. Only labels may be, and only as {UNCOUNTED}.")
    if (labels != ids)[counted].sum() > 3 and (labels[:-1] == ids[1:])[counted[:-1]].all():
        raise BadRow("labels are input_ids shifted by one. Give them unshifted, as Hugging Face does.")
    for mask in given.values():
        counted &= mask != 0
    real = given["attention_mask"] != 0 if "attention_mask" in given else slice(None)
    return Tokenized(ids[real], np.where(counted, labels, np.int32(UNCOUNTED))[real])


# The first that fits wins: instruction sets often carry a `text` column too.
_SHAPES = (
    RowShape(("input_ids",), _tokenized),
    *(RowShape((column,), _turns) for column in ("messages", "conversations", "conversation")),
    RowShape(("prompt", "completion"), _pair),
    *(RowShape(("instruction", answer), _alpaca) for answer in ("output", "response")),
    RowShape(("input", "output"), _pair),
    RowShape(("prompt", "response"), _pair),
    RowShape(("text",), _text),
    *(RowShape(("question", answer), _pair) for answer in ("answer", "response")),
)


def _plain(column: str) -> str:
    return column.strip("\ufeff \t").lower()


class RowShapes:
    """Tells the shape of each row from its columns. Those that the config names come first."""

    def __init__(self, config: DataConfig) -> None:
        keys: list[tuple[str, tuple[str | None, ...], Callable[..., Content]]] = [
            ("data.text_column", (config.text_column,), _text),
            ("data.messages_column", (config.messages_column,), _turns),
            ("data.prompt_column/completion_column", (config.prompt_column, config.completion_column), _pair),
        ]
        self.named = {
            key: RowShape(tuple(_plain(str(column)) for column in columns), read)
            for key, columns, read in keys
            if None not in columns
        }
        self._detect = lru_cache(maxsize=256)(self._find)

    def _find(self, columns: tuple[str, ...]) -> RowShape | None:
        present = set(map(_plain, columns))
        return next((shape for shape in (*self.named.values(), *_SHAPES) if present.issuperset(shape.columns)), None)

    def is_header(self, cells: Sequence[str]) -> bool:
        return self._find(tuple(cells)) is not None

    def record(self, place: str, row: Any) -> Record:
        if isinstance(row, Iterator):
            return Record(place, "plain text", Document(row))
        if isinstance(row, str):
            row = {"text": row}
        if not isinstance(row, dict):
            raise UserError(f'{place}: the row is {reprlib.repr(row)}. It must be an object, as in {{"text": "..."}}.')
        if (shape := self._detect(tuple(row))) is None:
            raise UserError(
                f"{place}: the columns {reprlib.repr(list(row))} are in no known shape. Add `text` or `messages`, or "
                "name yours with data.text_column, data.messages_column, or data.prompt_column and "
                "data.completion_column."
            )
        # Of `Text` and `text` in one row, the exact spelling wins.
        row = {_plain(column): value for column, value in row.items()} | row
        if any(isinstance(row[column], str) and len(row[column]) > MAX_ROW_CHARACTERS for column in shape.columns):
            raise too_long(place)
        try:
            return Record(place, "/".join(shape.columns), shape.read(row, *shape.columns))
        except BadRow as error:
            raise UserError(f"{place}: {error}") from None
