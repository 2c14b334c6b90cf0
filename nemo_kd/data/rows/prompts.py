"""Telling a prompt that awaits its answer from an example that has one."""

from dataclasses import replace

from nemo_kd.data.batching.samples import UNCOUNTED
from nemo_kd.data.rows.content import Content, Conversation, Tokenized
from nemo_kd.data.rows.turns import IS_PREFILL, is_blank


def without_blank_answer(conversation: Conversation) -> Conversation:
    """An answer's column that is empty gives a last turn with nothing in it."""
    messages = conversation.messages
    if messages and messages[-1]["role"] == "assistant" and is_blank(messages[-1]):
        return replace(conversation, messages=messages[:-1])
    return conversation


def is_prompt_alone(content: Content) -> bool:
    if isinstance(content, Tokenized):
        return bool(content.examples) and all((labels == UNCOUNTED).all() for _, labels in content.examples)
    if not isinstance(content, Conversation):
        return False
    messages = without_blank_answer(content).messages
    if all(map(is_blank, messages)):
        return False
    return messages[-1]["role"] in ("user", "tool", "ipython") or IS_PREFILL in messages[-1]
