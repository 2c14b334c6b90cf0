"""Rows as the teacher reads them: through its own tokenizer and template, after the text that only it sees."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from nemo_kd.config.data import DataConfig
from nemo_kd.data.batching.samples import UNCOUNTED
from nemo_kd.data.corpus.encoding import Encoder
from nemo_kd.data.corpus.ids_or_text import ids_or_text
from nemo_kd.data.corpus.storage import PREFIX
from nemo_kd.data.rows import BadRow, Conversation, Record, Tokenized
from nemo_kd.data.rows.teacher_only import CONTEXT, PROMPT
from nemo_kd.files.hashing import digest
from nemo_kd.files.privacy import EVERYONE, OWNER

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_GAP = "\n\n"
_PROBE = "probe_system"


class TeacherEncoder(Encoder):
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        config: DataConfig,
        system_prompt: str | None,
        student: Encoder | None,
    ) -> None:
        """The `student`'s decides whether a row is read as its ids or as its text."""
        super().__init__(tokenizer, config)
        self._system_prompt, self._student = system_prompt or "", student
        self.key = digest(self.key, "teacher", self._system_prompt, student and student.key)
        self.mode = OWNER if system_prompt else EVERYONE

    def as_read(self, record: Record) -> Record:
        """Of a row that came tokenized, it stores only what goes in front."""
        record = ids_or_text(record, self._student) if self._student else record
        if isinstance(content := record.content, Conversation):
            return replace(record, content=self.told(content, record.teacher_only))
        assert isinstance(content, Tokenized)
        ids = np.array(self.prefix(record.teacher_only.get(CONTEXT, "")), np.int32)
        labels = np.full_like(ids, UNCOUNTED)
        labels[:1] = PREFIX
        return replace(record, content=Tokenized([(ids, labels)] * len(content.examples)))

    def told(self, conversation: Conversation, only: Mapping[str, str]) -> Conversation:
        """The text opens the system turn, or the first turn of all if the template has no place for one."""
        messages = conversation.messages
        last = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=None)
        if PROMPT in only and last is not None:
            messages = [*messages[:last], messages[last] | {"content": only[PROMPT]}, *messages[last + 1 :]]
            conversation = replace(conversation, messages=messages)
        if not messages or not (text := self._private(only.get(CONTEXT, ""))):
            return conversation
        if self._shows_a_system_turn and messages[0]["role"] not in ("system", "developer"):
            return replace(conversation, messages=[{"role": "system", "content": text}, *messages])
        first = messages[0] | {"content": _GAP.join(filter(None, [text, messages[0]["content"]]))}
        return replace(conversation, messages=[first, *messages[1:]])

    def prefix(self, context: str = "") -> list[int]:
        """What takes the place of the start token before plain text, or nothing if the teacher is told nothing."""
        return [*self.start, *self.ids(text + _GAP)] if (text := self._private(context)) else []

    def prefixed(self, ids: Sequence[int], context: str) -> list[int]:
        opening = len(self.start) if list(ids[: len(self.start)]) == self.start else 0
        return [*prefix, *ids[opening:]] if (prefix := self.prefix(context)) else list(ids)

    def _private(self, context: str) -> str:
        return _GAP.join(filter(None, [self._system_prompt.strip(), context.strip()]))

    @cached_property
    def _shows_a_system_turn(self) -> bool:
        turns = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "?"}]
        try:
            return _PROBE in self.format.examples(Conversation(turns), set(), as_prompt=True)[-1].text
        except BadRow:
            return False
