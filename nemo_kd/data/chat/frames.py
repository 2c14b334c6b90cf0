"""Turns whose text has been through a chat template before."""

import re
from typing import Any

from nemo_kd.data.chat.calls import in_form
from nemo_kd.data.chat.dialect import Dialect
from nemo_kd.data.corpus.notices import Notice
from nemo_kd.data.rows import Message

_FRAME = re.compile(
    r"<\|(?:im_start|start_header_id|user|assistant|start)\|>|\[INST\]|<start_of_turn>|<\uff5cUser\uff5c>"
)
_SHORTEST_HEADER = 7  # characters, as in [/INST]; an ordinary prompt may well end with "A:"
_RESULT = re.compile(r"\s*<tool_response>(.*?)</tool_response>\s*", re.DOTALL)


def without_frame(turn: Message, dialect: Dialect, notices: set[Notice]) -> Message:
    """Take off what this very template has put around a prompt or an answer before, and notice any other frame."""
    text, stop = turn["content"], dialect.stop_token
    if turn["role"] == "assistant" and stop in dialect.own_tokens and text.rstrip().endswith(stop):
        text = text.rstrip().removesuffix(stop)
    before, after = dialect.headers
    if turn["role"] == "user" and len(after.strip()) >= _SHORTEST_HEADER and text.rstrip().endswith(after.rstrip()):
        inside = (
            text.rstrip().removesuffix(after.rstrip()).removeprefix(dialect.template.variables.get("bos_token") or "")
        )
        if before and inside.startswith(before):
            text = inside.removeprefix(before)
        else:
            notices.add(Notice("framed", after.strip().splitlines()[-1]))
    if turn["role"] == "tool" and "<tool_response>" in dialect.template.source and (result := _RESULT.fullmatch(text)):
        text = result[1].strip() if "<tool_response>" not in result[1] else text
    token = next((token for token in sorted(dialect.own_tokens) if token in text), None)
    token = token or ((match := _FRAME.search(text)) and match[0])
    if token and not any(notice.kind == "framed" for notice in notices):  # one for each row is enough
        notices.add(Notice("framed", token))
    return turn | {"content": text}


def lists_the_tools(turn: Message, tools: list[Any]) -> bool:
    """Whether a system prompt already defines them all."""
    names = [in_form(tool, flat=True).get("name") for tool in tools if isinstance(tool, dict)]
    is_system = turn["role"] == "system" and "parameters" in turn["content"]
    return is_system and bool(names) and all(str(name) in turn["content"] for name in names)
