"""The shapes of row that come down to a conversation."""

import re
import reprlib
from typing import Any

from nemo_kd.config.data import RESERVED_SETTINGS
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.cells import as_flag, as_list, as_object, as_string, is_empty, parsed, taken_out, texts_of
from nemo_kd.data.rows.columns import SYSTEM_COLUMNS, Columns
from nemo_kd.data.rows.content import (
    IS_CUT,
    IS_PREFILL,
    REASONING_FIELDS,
    REPLY,
    BadRow,
    Conversation,
    Message,
    Reply,
    as_context,
    as_prefill,
    inline_reasoning,
    is_blank,
    reasoning_field,
    without,
)
from nemo_kd.data.rows.turns import has_known_role, is_turn

_LABEL = re.compile(r"[A-Za-z][a-z/_-]*|N/?A|NULL|NONE|TRUE|FALSE")  # as in `"reasoning": "on"`
_AS_PYTHON_PRINTS = re.compile(r"\[?\{'(role|content|from|value)': ")
_A_REPLY = re.compile(r'\s*\[\s*\{[^{}]*"role":\s*"assistant"')
_ID = re.compile(r"[A-Za-z_-]*\d[\w-]*", re.ASCII)
_SHORTEST_ECHO = 12  # characters; an answer may well begin with a prompt such as "Hello"


def read_messages(row: Columns, column: str) -> Conversation:
    if isinstance(mask := row.peek("mask"), str) and "assistant" in mask.lower():  # NeMo's name for who is masked
        raise BadRow(f"mask is {mask!r}, but only the assistant's turns can count. Set it to User.")
    messages = row.turns(as_list(row.take(column), column))
    if messages and row.reading.prefills and as_flag(row.take("continue_final_message")):
        messages[-1] = as_prefill(messages[-1])
    if (reply := row.peek(REPLY)) and reply.is_sent:
        messages = _continued_by(messages, row.take(REPLY), row)
    elif messages and (messages[-1]["role"] != "assistant" or IS_PREFILL in messages[-1]):
        answers = (name for name in ("chosen", "completion", "response", "output") if not is_empty(row.peek(name)))
        if answer := next(answers, None):
            messages = _joined(row, messages, _side(row, answer, "assistant"))
    return conversation_of(row, messages, is_rated=True)


def read_pair(row: Columns, prompt: str, answer: str = "") -> Conversation:
    """A row of a prompt alone has no column for an `answer`."""
    has_turns = not isinstance(parsed(given := row.peek(prompt)), str)
    asked = _side(row, prompt, "user")
    answered = _side(row, answer, "assistant", after_turns=has_turns) if answer else []
    if asked and row.reading.prefills and [turn["role"] for turn in answered[:1]] in ([], ["assistant"]):
        asked[-1] = as_prefill(asked[-1])
        if isinstance(given, str) and not row.is_from_table and answered and _would_glue(asked[-1], answered[0]):
            asked = [{"role": "user", "content": given}]  # a transcript, which the answer is about
    if len(asked) == 1:
        for column in ("input", "context") if prompt == "instruction" else ("context",):
            _add_context(asked[0], row, column, always=prompt == "instruction")
    question = asked[-1]["content"].strip() if asked and IS_PREFILL not in asked[-1] else ""
    if len(question) >= _SHORTEST_ECHO and len(answered) == 1 and answered[0]["content"].lstrip().startswith(question):
        row.notices.add(Notice("echo", answer))
    messages, history = _joined(row, asked, answered), _history(row)
    opening = [turn for turn in messages[:1] if turn["role"] == "system"]
    messages = messages[len(opening) :]
    history = history[:-1] if _said(history[-1:]) == _said(messages[:1]) else history
    return conversation_of(row, opening + history + messages, is_rated=answer == "completion")


def _would_glue(prefill: Message, answer: Message) -> bool:
    return IS_PREFILL in prefill and bool(re.fullmatch(r"[\w.!?]\w", prefill["content"][-1:] + answer["content"][:1]))


def _continued_by(messages: list[Message], reply: Reply, row: Columns) -> list[Message]:
    """The turns that were sent, and the reply. Loggers often add it to them."""
    answer = row.turns(reply.turns)
    if answer and _said(messages[-len(answer) :]) == _said(answer) and not is_blank(messages[-1]):
        messages = messages[: -len(answer)]
    elif messages and reply.continues:
        messages = [*messages[:-1], as_prefill(messages[-1])]
    if answer and reply.is_cut and answer[-1]["role"] == "assistant":
        answer[-1] = _up_to_its_cut(answer[-1], ends_in_a_call=True) | {IS_CUT: True}
    return as_context(messages) + answer


def _up_to_its_cut(answer: Message, *, ends_in_a_call: bool = False) -> Message:
    """Without half of a character or of a call. An API may close the arguments that it has cut off."""
    calls = answer.get("tool_calls", [])
    if calls and (ends_in_a_call or isinstance(parsed(taken_out(calls[-1], ("function", "arguments"))[0]), str)):
        calls = calls[:-1]
    rest = without(answer, "tool_calls") | {"content": answer["content"].rstrip("\ufffd")}
    return rest | {"tool_calls": calls} if calls else rest


def _with_reply(messages: list[Message], reply: Reply, row: Columns) -> list[Message]:
    """An answer that the row has of its own is kept, and shares the reply's end if it is the reply's last words."""
    if not messages or messages[-1]["role"] != "assistant" or IS_PREFILL in messages[-1]:
        return _continued_by(messages, reply, row)
    if is_blank(messages[-1]):
        return _continued_by(messages[:-1], reply, row)
    replied = "".join(turn["content"] for turn in row.turns(reply.turns))
    if reply.is_cut and replied.rstrip().endswith(messages[-1]["content"].strip()):
        messages[-1][IS_CUT] = True
    return messages


def read_chosen(row: Columns, column: str) -> Conversation:
    """A preference row whose two sides each begin with the prompt."""
    messages = _side(row, column, "assistant")
    if not any(turn["role"] == "user" for turn in messages):
        raise BadRow(f"{column} has no prompt. Name one with data.prompt_column, or set data.text_column={column}.")
    return conversation_of(row, _only_the_last_reply(messages))


def _side(row: Columns, column: str, role: str, *, after_turns: bool = True) -> list[Message]:
    """A prompt or an answer: text, one turn, or several."""
    value = row.take(column)
    # A model may be asked in words to write JSON that looks like turns. Only a table has no other way to hold them.
    is_a_reply = isinstance(value, str) and _A_REPLY.match(value)
    may_be_json = row.is_from_table or ((role == "user" or after_turns or is_a_reply) and row.reading.turns_as_json)
    if may_be_json and isinstance(value, str) and _AS_PYTHON_PRINTS.match(value):
        raise BadRow(f"{column} holds turns as Python prints them. Write them as JSON, or save the rows as JSON lines.")
    items = parsed(value) if may_be_json else value
    turns = items if isinstance(items, list) else [items]
    are_turns = turns and all(
        is_turn(turn) and (row.is_from_table or items is value or has_known_role(turn)) for turn in turns
    )
    if isinstance(value, list) or are_turns:
        return row.turns(turns)
    return [{"role": role, "content": as_string(value, column)}]


def _add_context(turn: Message, row: Columns, column: str, *, always: bool) -> None:
    """`always` for an instruction's own columns. In other data, `context` may hold an id or token ids."""
    value = row.peek(column)
    passages = texts_of(value, is_from_table=row.is_from_table and not always)
    if always and not isinstance(value, dict | list | bool):
        passages = [as_string(value, column)]
    if passages is not None and (always or not all(map(_ID.fullmatch, passages))):
        row.take(column)
        if texts := [text for text in passages if text.strip() and (always or text.strip() not in turn["content"])]:
            turn["content"] = as_string("\n\n".join(filter(str.strip, [turn["content"], *texts])), column)


def _history(row: Columns) -> list[Message]:
    if not isinstance(parsed(row.peek("history")), list):
        return []
    messages = []
    for entry in map(parsed, as_list(row.take("history"), "history")):
        if is_turn(entry):
            messages += row.turns([entry])
        elif isinstance(entry, list) and len(entry) == 2:
            for role, text in zip(("user", "assistant"), entry, strict=True):
                messages.append({"role": role, "content": as_string(text, "history")})
        else:
            raise BadRow(f"history holds {reprlib.repr(entry)}. Each entry must be a turn, or [prompt, answer].")
    return messages


def _said(turns: list[Message]) -> list[tuple[str, str]]:
    return [(turn["role"], turn["content"].strip()) for turn in turns]


def _only_the_last_reply(messages: list[Message]) -> list[Message]:
    asked = max(index for index, turn in enumerate(messages) if turn["role"] == "user")
    return as_context(messages[:asked]) + messages[asked:]


def _joined(row: Columns, prompt: list[Message], answer: list[Message]) -> list[Message]:
    """An answer's column often holds the whole conversation, with the prompt again."""
    roles = [turn["role"] for turn in answer]
    if prompt and IS_PREFILL in prompt[-1] and roles[:1] == ["assistant"]:
        given, whole_text = prompt[-1]["content"], answer[0]["content"]
        if given.strip() == whole_text.strip():
            prompt = prompt[:-1]
        elif len(given) >= _SHORTEST_ECHO:
            answer = [answer[0] | {"content": whole_text.removeprefix(given)}, *answer[1:]]
    if roles[:1] not in (["user"], ["system"]) or "user" not in roles or not prompt or prompt[-1]["role"] != "user":
        return as_context(prompt) + answer
    asked, whole = _said(prompt), _said(answer)
    for start in range(len(asked)):  # the copy may lack the prompt's first turns
        if whole[: (end := len(asked) - start)] == asked[start:]:
            return as_context(prompt[:start] + answer[:end]) + answer[end:]
    rules = [turn for turn in prompt[:1] if turn["role"] == "system" and "system" not in roles]
    if not all(any(text in other for _, other in whole) for _, text in asked[len(rules) :]):
        row.notices.add(Notice("other_prompt"))
    return rules + _only_the_last_reply(answer)


def conversation_of(row: Columns, messages: list[Message], *, is_rated: bool = False) -> Conversation:
    """Add the columns that go with any conversation. In a shape that `is_rated`, `label` is KTO's verdict."""
    if reply := row.take(REPLY):
        messages = _with_reply(messages, reply, row)
    system = next((column for column in SYSTEM_COLUMNS if not is_empty(row.peek(column))), None)
    if system and messages and messages[0]["role"] != "system":
        messages = row.turns([{"role": "system", "content": row.take(system)}]) + messages
    if messages and messages[-1]["role"] == "assistant":
        _add_reasoning(messages[-1], row)
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in messages):
        row.notices.add(Notice("empty_prompt"))
    for column in ("kto_tag", "label") if is_rated else ("kto_tag",):
        if as_flag(row.peek(column)) is False:
            is_certain = str(row.take(column)).lower() == "false" or column == "kto_tag"  # 0 may be a class
            row.notices.add(Notice("undesirable" if is_certain else "zero_label", column))
            messages = as_context(messages) if is_certain else messages
    settings = as_object(row.take("chat_template_kwargs"), "chat_template_kwargs")
    attachments = _attachments(row, settings)
    if reserved := sorted(settings.keys() & RESERVED_SETTINGS):
        raise BadRow(f"chat_template_kwargs holds {reserved[0]}, which isn't the row's to set. Remove it.")
    if not messages or messages[-1]["role"] != "assistant":
        return Conversation(messages, attachments, settings)
    truncated = row.take_truncated() | messages[-1].pop(IS_CUT, False)
    if not row.reading.endings:
        return Conversation(messages, attachments, settings, truncated)
    if truncated:
        messages[-1] = _up_to_its_cut(messages[-1])
    return Conversation(messages, attachments, settings, truncated, row.take_stop_token())


def _add_reasoning(answer: Message, row: Columns) -> None:
    for column in REASONING_FIELDS:
        text = "\n\n".join(row.texts(row.peek(column)) or ())
        is_reasoning = text.strip() and not _LABEL.fullmatch(text.strip()) and text not in answer["content"]
        if is_reasoning and not reasoning_field(answer) and not inline_reasoning(answer):
            row.take(column)
            answer[column] = as_string(text, column)


def _attachments(row: Columns, settings: dict[str, Any]) -> dict[str, Any]:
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
