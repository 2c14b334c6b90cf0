"""The columns with text that only the teacher sees."""

import json
import re
from typing import Any

from nemo_kd.config.data import plain_name
from nemo_kd.data.rows.cells import as_flag, as_string, is_empty, parsed, texts_of
from nemo_kd.data.rows.columns import Row
from nemo_kd.data.rows.content import BadRow, Content, Conversation, Document
from nemo_kd.data.rows.turns import is_turn, read_turns

CONTEXT, PROMPT = "teacher_context", "teacher_prompt"
_IN_ADDITION = re.compile(
    r"(teacher_)?privileged(_(context|info|information|hints?|prompt|text|input|knowledge))?"
    r"|teacher_?(only(_context|_text)?|contexts?|system(_prompt|_message)?|hints?)"
)
_OWN_PROMPT = re.compile(r"teacher_?(prompt|messages|conversations?|input|question|query|instructions?)")


def teacher_only(row: Row, content: Content) -> dict[str, str]:
    """`CONTEXT` goes before the turns, and `PROMPT` takes the place of the last question."""
    found: dict[str, list[str]] = {CONTEXT: [], PROMPT: []}
    if not is_empty(value := row.take(CONTEXT)):
        passages = texts_of(value, row.is_from_table)
        found[CONTEXT].append(as_string(value if passages is None else "\n\n".join(passages), CONTEXT))
    for column in () if row.reads_as_0_1 else row.filled_columns():
        name, value = plain_name(column), row.peek(column)
        if _IN_ADDITION.fullmatch(name) and not is_empty(value) and (name != "privileged" or as_flag(value) is None):
            found[CONTEXT].append(as_string(_as_text(row.take(column), row), column))
        elif _OWN_PROMPT.fullmatch(name) and isinstance(content, Conversation):
            _add_own_prompt(row, column, content, found)
    texts = {name: text for name, parts in found.items() if (text := "\n\n".join(parts).strip())}
    if texts and isinstance(content, Document):
        raise BadRow(
            "teacher_context needs a prompt and an answer, as plain text runs on from one row into the next. Name the "
            "text `completion`, beside a `prompt`, or leave the column out with data.rename.teacher_context=null."
        )
    return texts


def _as_text(value: Any, row: Row) -> str:
    if isinstance(turns := parsed(value), list) and all(map(is_turn, turns)):
        return "\n\n".join(turn["content"] for turn in read_turns(turns, row))
    passages = texts_of(value, row.is_from_table)
    return json.dumps(value, ensure_ascii=False, default=str) if passages is None else "\n\n".join(passages)


def _add_own_prompt(row: Row, column: str, conversation: Conversation, found: dict[str, list[str]]) -> None:
    """Tools differ on whether such a column is the teacher's whole prompt. One that holds the question is."""
    name, value = plain_name(column), row.peek(column)
    if isinstance(turns := parsed(value), list) and turns and all(map(is_turn, turns)):
        turns = read_turns(turns, row)
    elif isinstance(value, str):
        turns = [{"role": "user", "content": as_string(value, column)}]
    else:
        return
    row.take(column)
    shared = [(turn["role"], turn["content"].strip()) for turn in conversation.messages]
    question = next((text for role, text in reversed(shared) if role == "user"), "")
    rules = next((text for role, text in shared[:1] if role == "system"), "")
    for turn in (turn for turn in turns if (turn["role"], turn["content"].strip()) not in shared):
        if turn["role"] == "system" and rules in turn["content"]:
            found[CONTEXT].append(turn["content"].replace(rules, "", 1).strip())
        elif turn["role"] == "user" and question in turn["content"] and not found[PROMPT]:
            found[PROMPT].append(turn["content"])
        else:
            way = f"data.rename.{name}=teacher_context" if turn["content"] == value else "A column teacher_context"
            raise BadRow(
                f"{column} doesn't hold the row's own prompt, so it isn't clear how the teacher is to see it. {way} "
                f"puts text before that prompt, for the teacher alone, and data.rename.{name}=null leaves this out."
            )
