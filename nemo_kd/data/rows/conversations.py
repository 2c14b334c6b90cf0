"""The shapes of row that come down to a conversation."""

import reprlib
from typing import Any

from nemo_kd.config.data import RESERVED_SETTINGS
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.cells import as_list, as_object, as_string, is_empty, parsed
from nemo_kd.data.rows.columns import SYSTEM_COLUMNS, Row
from nemo_kd.data.rows.content import BadRow, Conversation, Message
from nemo_kd.data.rows.turns import (
    REASONING_FIELDS,
    as_context,
    inline_reasoning,
    is_turn,
    read_turns,
    reasoning_field,
)

_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")  # as in `"reasoning": "on"`
_SHORTEST_ECHO = 12  # characters; an answer may well begin with a prompt such as "Hello"


def read_messages(row: Row, column: str) -> Conversation:
    if isinstance(mask := row.peek("mask"), str) and "assistant" in mask.lower():  # NeMo's name for who isn't counted
        raise BadRow(f"mask is {mask!r}, but only the assistant's turns can count. Set it to User.")
    messages = read_turns(as_list(row.take(column), column), row)
    if messages and messages[-1]["role"] != "assistant":
        answers = (name for name in ("chosen", "completion", "response", "output") if not is_empty(row.peek(name)))
        if answer := next(answers, None):
            messages = _joined(messages, _side(row, answer, "assistant"))
    return _conversation(row, messages)


def read_pair(row: Row, prompt: str, answer: str) -> Conversation:
    asked, answered = _side(row, prompt, "user"), _side(row, answer, "assistant")
    if len(asked) == 1:
        for column in ("input", "context") if prompt == "instruction" else ("context",):
            _add_context(asked[0], row, column, always=prompt == "instruction")
    question = asked[-1]["content"].strip() if asked else ""
    if len(question) >= _SHORTEST_ECHO and len(answered) == 1 and answered[0]["content"].lstrip().startswith(question):
        row.notices.add(Notice("echo", answer))
    messages = _joined(asked, answered)
    opening = [turn for turn in messages[:1] if turn["role"] == "system"]
    return _conversation(row, opening + _history(row) + messages[len(opening) :])


def read_chosen(row: Row, column: str) -> Conversation:
    """A preference row whose two sides each begin with the prompt."""
    messages = _side(row, column, "assistant")
    asked = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=None)
    if asked is None:
        raise BadRow(f"{column} has no prompt. Name one with data.prompt_column, or set data.text_column={column}.")
    return _conversation(row, as_context(messages[:asked]) + messages[asked:])


def _side(row: Row, column: str, role: str) -> list[Message]:
    """A prompt or an answer: text, one turn, or several."""
    value = row.take(column)
    turns = parsed(value)
    turns = turns if isinstance(turns, list) else [turns]
    # Text may be JSON that merely looks like turns. Only a table has no other way to hold them.
    if isinstance(value, list | dict) or (row.is_from_table and turns and all(map(is_turn, turns))):
        return read_turns(turns, row)
    return [{"role": role, "content": as_string(value, column)}]


def _add_context(turn: Message, row: Row, column: str, always: bool) -> None:
    value = row.peek(column)
    passages = value if isinstance(value, list) else [value]
    if not any(isinstance(passage, dict | list | bool) for passage in passages):
        row.take(column)
        texts = [as_string(passage, column) for passage in passages]
        if texts := [text for text in texts if text.strip() and (always or text.strip() not in turn["content"])]:
            turn["content"] = "\n\n".join(filter(str.strip, [turn["content"], *texts]))


def _history(row: Row) -> list[Message]:
    if not isinstance(parsed(row.peek("history")), list):
        return []
    messages = []
    for entry in map(parsed, as_list(row.take("history"), "history")):
        if is_turn(entry):
            messages += read_turns([entry], row)
        elif isinstance(entry, list) and len(entry) == 2:
            for role, text in zip(("user", "assistant"), entry, strict=True):
                messages.append({"role": role, "content": as_string(text, "history")})
        else:
            raise BadRow(f"history holds {reprlib.repr(entry)}. Each entry must be a turn, or [prompt, answer].")
    return messages


def _joined(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """An answer's column often holds the whole conversation, with the prompt again."""

    def said(turns: list[Message]) -> list[tuple[str, str]]:
        return [(turn["role"], turn["content"].strip()) for turn in turns]

    asked, whole = said(prompt), said(answer)
    for skipped in range(len(asked)):  # the copy may lack the prompt's first turns
        for end in range(len(asked) - skipped, len(whole)):
            start = end - len(asked) + skipped
            if whole[start:end] == asked[skipped:] and not (skipped and start):
                return as_context(prompt[:skipped] + answer[:end]) + answer[end:]
    return as_context(prompt) + answer


def _conversation(row: Row, messages: list[Message]) -> Conversation:
    """Add the columns that go with any conversation."""
    system = next((column for column in SYSTEM_COLUMNS if not is_empty(row.peek(column))), None)
    if system and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": as_string(row.take(system), system)}, *messages]
    if messages and messages[-1]["role"] == "assistant":
        _add_reasoning(messages[-1], row)
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in messages):
        row.notices.add(Notice("empty_prompt"))
    for column in ("label", "kto_tag"):  # KTO's rows say whether their answer is a good one
        if str(row.peek(column)).lower() == "false" and row.take(column) is not None:
            row.notices.add(Notice("undesirable", column))
            messages = as_context(messages)
    settings = as_object(row.take("chat_template_kwargs"), "chat_template_kwargs")
    attachments = _attachments(row, settings)
    if reserved := sorted(settings.keys() & RESERVED_SETTINGS):
        raise BadRow(f"chat_template_kwargs holds {reserved[0]}, which isn't the row's to set. Remove it.")
    return Conversation(messages, attachments, settings)


def _add_reasoning(answer: Message, row: Row) -> None:
    for column in REASONING_FIELDS:
        text = row.peek(column)
        is_reasoning = isinstance(text, str) and text.strip().lower() not in ("", *_MODES)
        if is_reasoning and not (reasoning_field(answer) or inline_reasoning(answer) or text in answer["content"]):
            answer[column] = as_string(row.take(column), column)


def _attachments(row: Row, settings: dict[str, Any]) -> dict[str, Any]:
    found = {"tools": as_list(row.take("tools"), "tools") + as_list(settings.pop("tools", None), "tools")}
    found["documents"] = as_list(settings.pop("documents", None), "documents")
    for column in ("documents", "functions"):  # in other data, these names may mean something else
        items = parsed(row.peek(column))
        if isinstance(items, list) and all(isinstance(parsed(item), dict) for item in items):
            row.take(column)
            if column == "functions":
                found["tools"] += [{"type": "function", "function": parsed(item)} for item in items]
            else:
                found[column] += items
    return {name: [parsed(item) for item in items] for name, items in found.items() if items}
