"""From a prompt and a model's answer to a row of training data."""

import re
from dataclasses import replace
from typing import Any

from nemo_kd.data.chat.answers import overlaps
from nemo_kd.data.encoding import Encoder
from nemo_kd.data.questions import Question
from nemo_kd.data.rows import Conversation, Message
from nemo_kd.data.rows.turns import IS_CALL, counts
from nemo_kd.data.samples import UNCOUNTED
from nemo_kd.errors import UserError

_OPEN_REASONING = re.compile(r"<think>\s*\Z")
_PLACE = "An answered row"


def answer_text(encoder: Encoder, tokens: list[int], truncated: bool) -> str:
    """Without the stop token. Other special tokens are spelled out, so that they are read back as themselves."""
    return _text(encoder, tokens if truncated else tokens[:-1])


def answered_row(
    question: Question, tokens: list[int], truncated: bool, encoder: Encoder | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """`settings` are the command's own variables for the template, which the row takes along."""
    prompt, asked, context = question
    row: dict[str, Any] = {"teacher_context": context} if context else {}
    labels = [UNCOUNTED] * len(prompt)
    if asked:
        assert encoder
        text = answer_text(encoder, tokens, truncated)
        opened = _OPEN_REASONING.search(_text(encoder, prompt[-16:]))  # by the template, for the model to go on from
        turn = {"role": "assistant", "content": opened[0] + text if opened else text}
        whole = replace(asked, messages=[*asked.messages, turn], truncated=truncated)
        row = {"messages": list(map(_as_written, whole.messages)), **asked.attachments, **row}
        row |= {"chat_template_kwargs": settings | asked.settings} if settings or asked.settings else {}
        if _reads_back(whole, prompt, text, encoder):
            return row | {"truncated": truncated}
        labels = _earlier_answers(asked, encoder)  # the ids go beside the turns, and training prefers them
    return row | {"input_ids": prompt + tokens, "labels": labels + tokens, "truncated": truncated}


def _text(encoder: Encoder, ids: list[int]) -> str:
    return str(encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _as_written(turn: Message) -> Message:
    fields = {name: value for name, value in turn.items() if name != IS_CALL}
    return fields | {"role": "function_call"} if IS_CALL in turn else fields


def _reads_back(whole: Conversation, prompt: list[int], text: str, encoder: Encoder) -> bool:
    """Whether training on the turns gives the prompt's ids, then the answer's text. A template may trim that."""
    if not counts(whole.messages[-1]) or "\ufffd" in text:  # a blank teaches nothing; a broken character isn't text
        return False
    try:
        piece = encoder.conversation_pieces(_PLACE, whole, set(), as_prompt=False)[-1]
        encoding = encoder.encode([piece])[0]
    except UserError:  # a template may refuse what the model wrote
        return False
    rest = zip(encoding.ids[len(prompt) :], encoding.offsets[len(prompt) :], strict=True)
    learned = _text(encoder, [token for token, span in rest if overlaps(span, piece.answers or [])])
    return encoding.ids[: len(prompt)] == prompt and learned.lstrip().startswith(text.strip())


def _earlier_answers(asked: Conversation, encoder: Encoder) -> list[int]:
    """The labels of the prompt."""
    piece = encoder.conversation_pieces(_PLACE, asked, set(), as_prompt=True)[-1]
    encoding = encoder.encode([piece])[0]
    tokens = zip(encoding.ids, encoding.offsets, strict=True)
    return [token if overlaps(span, piece.answers or []) else UNCOUNTED for token, span in tokens]
