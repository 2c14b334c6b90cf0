"""From a prompt and a model's answer to a row of training data, for a student with this tokenizer or any other."""

from dataclasses import replace
from typing import Any

import numpy as np

from nemo_kd.data.batching.samples import IGNORE_INDEX
from nemo_kd.data.corpus.encoding import Encoder
from nemo_kd.data.prompts import Question, beside
from nemo_kd.data.rows.content import IS_CALL, IS_CUT, IS_PREFILL, KEPT, Conversation, Message, counts, without
from nemo_kd.errors import UserError

_PLACE = "An answered row"
_AS_WRITTEN: dict[str, Message] = {
    IS_CALL: {"role": "function_call"},
    IS_CUT: {"truncated": True},
    IS_PREFILL: {"prefix": True},
}


def answer_text(encoder: Encoder, tokens: list[int], truncated: bool) -> str:
    """Without the stop token. Other special tokens are spelled out, so that they are read back as themselves."""
    return encoder.decode(tokens if truncated else tokens[:-1])


def answered_row(
    question: Question, tokens: list[int], truncated: bool, encoder: Encoder | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """`settings` are the command's own variables for the template, which the row takes along."""
    prompt, asked, teacher_only = question
    row: dict[str, Any] = {**teacher_only, "truncated": truncated}
    labels = [IGNORE_INDEX] * len(prompt)
    if encoder is None:
        return {"input_ids": prompt + tokens, "labels": labels + tokens} | row
    if asked is None:
        text = _continuation(encoder, prompt, tokens, truncated)
        row |= {"prompt_text": encoder.decode(encoder.without_start(prompt)), "completion_text": text}
        row |= {} if truncated or tokens[-1:] == encoder.end else {"stop_token": encoder.decode(tokens[-1:])}
        row |= _marks(encoder, row["prompt_text"] + text)
    else:
        turn = answer_turn(asked, prompt, tokens, truncated, encoder)
        whole = replace(asked, messages=[*asked.messages, turn], truncated=truncated)
        row = conversation_row(whole, row, settings)
        trained = _trained_on(whole, encoder)
        if not truncated and len(trained[0]) and trained[0][-1] != tokens[-1]:
            row["stop_token"] = encoder.decode(tokens[-1:])
            trained = _trained_on(replace(whole, stop_token=row["stop_token"]), encoder)
        said = (text for text in whole.messages[-1].values() if isinstance(text, str))
        row |= _marks(encoder, "\n".join(said), row.get("stop_token"))
        if _is_as_generated(*trained, prompt, tokens, encoder) and not (truncated and "special_tokens" in row):
            return row
        labels = _last_example(asked, encoder, as_prompt=True)[1].tolist()  # earlier answers are trained on too
    return row | {"input_ids": prompt + tokens, "labels": labels + tokens, "vocabulary_hash": encoder.vocabulary}


def conversation_row(whole: Conversation, columns: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    row = {"messages": list(map(_as_written, whole.messages)), **whole.attachments} | columns
    return row | ({"chat_template_kwargs": settings | whole.settings} if settings or whole.settings else {})


def with_kept_columns(row: dict[str, Any], kept: dict[str, Any]) -> dict[str, Any]:
    """The list of their names keeps training from reading them, as a `label` or `reasoning` of the new answer."""
    whole = beside(kept, row)
    return whole | {KEPT: [name for name in whole if name not in row]} if kept else row


def _continuation(encoder: Encoder, prompt: list[int], tokens: list[int], truncated: bool) -> str:
    """By itself, its text would lose the space that SentencePiece takes for the start of a text."""
    before, whole = encoder.decode(prompt[-8:]), answer_text(encoder, prompt[-8:] + tokens, truncated)
    return whole[len(before) :] if whole.startswith(before) else answer_text(encoder, tokens, truncated)


def answer_turn(
    asked: Conversation, prompt: list[int], tokens: list[int], truncated: bool, encoder: Encoder
) -> Message:
    if is_prefilled := IS_PREFILL in asked.messages[-1]:
        ending, text = "", _continuation(encoder, prompt, tokens, truncated)
    else:
        ending, text = encoder.decode(prompt[-32:]), answer_text(encoder, tokens, truncated)
    turn = encoder.format.turn(asked, ending, text, is_cut=truncated)
    if is_prefilled and "tool_calls" not in turn:  # no part of the turn's frame is left to take off
        return {"role": "assistant", "content": text}
    return turn


def _marks(encoder: Encoder, text: str, stop: str | None = None) -> dict[str, list[str]]:
    """Those that are left in the text, for a run whose tokenizer lacks them. Then the stop token's meaning is open."""
    found = [mark for mark in encoder.marks if mark in text]
    return {"special_tokens": [*found, stop] if stop else found} if found else {}


def _as_written(turn: Message) -> Message:
    written = without(turn, *_AS_WRITTEN)
    for flag in turn.keys() & _AS_WRITTEN:
        written |= _AS_WRITTEN[flag]
    return written


def _last_example(turns: Conversation, encoder: Encoder, *, as_prompt: bool = False) -> tuple[np.ndarray, np.ndarray]:
    return next(encoder.tokenize(encoder.conversation_segments(_PLACE, turns, set(), as_prompt=as_prompt)[-1:]))


def _trained_on(whole: Conversation, encoder: Encoder) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the labels that training makes of the turns, up to the last label."""
    try:
        ids, labels = _last_example(whole, encoder)
    except UserError:  # a template may refuse what the model generated
        return np.empty(0, np.int32), np.empty(0, np.int32)
    counted = [
        at for at in np.flatnonzero(labels != IGNORE_INDEX)[-4:] if whole.truncated or encoder.decode([ids[at]]).strip()
    ]
    end = max(counted, default=-1) + 1 if counts(whole.messages[-1]) else 0
    return ids[:end], labels[:end]


def _is_as_generated(
    ids: np.ndarray, labels: np.ndarray, prompt: list[int], tokens: list[int], encoder: Encoder
) -> bool:
    """Whether they are the prompt's ids, and then the answer's text to its very end. A broken character is no text."""
    learned, written = labels[len(prompt) :], encoder.decode(prompt[-1:] + tokens)
    if ids[: len(prompt)].tolist() != prompt or (learned == IGNORE_INDEX).any() or "\ufffd" in written:
        return False
    return encoder.decode(prompt[-1:] + learned.tolist()) == written
