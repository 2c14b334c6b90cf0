"""A row that has both ids and their text is read as the text if the ids are another tokenizer's."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nemo_kd.data.batching.samples import UNCOUNTED
from nemo_kd.data.chat.parsing import THINKING
from nemo_kd.data.chat.template import Example, any_of
from nemo_kd.data.rows import Continuation, Conversation, Record, Tokenized
from nemo_kd.errors import UserError

if TYPE_CHECKING:
    from nemo_kd.data.corpus.encoding import Encoder

_OPENING = 24  # characters of a turn; the ids may have lost its end


def ids_or_text(record: Record, encoder: "Encoder") -> Record:
    if not isinstance(record.content, Tokenized):
        return record
    is_foreign = bool(record.vocabulary) and record.vocabulary != encoder.vocabulary
    if isinstance(text := record.text, Record) and (turns := record.conversation):
        record.notices.update(notice for notice in text.notices if notice.kind == "stop")
        ids = [token for each, _ in record.content.examples for token in each.tolist()]
        fits = _spell if record.vocabulary is None else _follow_the_template
        return _before_its_marks(text, turns) if is_foreign or not fits(ids, turns, encoder) else record
    if is_foreign and isinstance(text, Continuation):
        return replace(record, content=_tokenized(record.place, text, encoder))
    if is_foreign:
        raise UserError(
            f"{record.place}: the input_ids are another tokenizer's, and their text is gone. Generate again."
        )
    return record


def _before_its_marks(record: Record, turns: Conversation) -> Record:
    """Half of a call has no meaning under another template, and an answer that was cut off may as well end sooner."""
    if not (turns.truncated and record.marks):
        return record
    *earlier, answer = turns.messages
    thinking = match[0] if (match := THINKING.match(answer["content"])) else ""  # where a mark is only mentioned
    answer = answer | {"content": thinking + re.split(any_of(record.marks), answer["content"][len(thinking) :])[0]}
    return replace(record, content=replace(turns, messages=[*earlier, answer]), marks=())


def _spell(ids: list[int], turns: Conversation, encoder: "Encoder") -> bool:
    """Another tool's ids may have come through any template."""
    text = "".join(encoder.decode(ids).split())
    openings = [opening for turn in turns.messages if (opening := "".join(turn["content"].split())[:_OPENING])]
    return not openings or any(opening in text for opening in openings)


def _follow_the_template(ids: list[int], turns: Conversation, encoder: "Encoder") -> bool:
    """Those from `generate` stand among rows of text, which go through this run's template."""
    try:
        prompt = encoder.prompt("", replace(turns, messages=turns.messages[:-1], truncated=False), set())
    except UserError:  # then there is no other way to read the row
        return _spell(ids, turns, encoder)
    return ids[: len(prompt)] == prompt


def _tokenized(place: str, text: Continuation, encoder: "Encoder") -> Tokenized:
    whole = text.prompt + (text.answer.rstrip("\ufffd") if text.truncated else text.answer)
    ids, labels = encoder.example(place, Example(whole, [(len(text.prompt), len(whole))]))
    own = encoder.tokenizer.get_added_vocab().get(text.stop_token) if text.stop_token else None
    start, end = encoder.start, [] if text.truncated else encoder.end if own is None else [own]
    framed = [*start, *ids, *end], [*[UNCOUNTED] * len(start), *labels, *end]
    return Tokenized([(np.array(framed[0], np.int32), np.array(framed[1], np.int32))])
