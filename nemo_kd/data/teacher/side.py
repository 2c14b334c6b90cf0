"""The teacher's sequence for a sample of the student's, and the map between their positions.

It is made as each sample is loaded, so the student's own answers take the same way as the data's.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_kd.data.batching.samples import IGNORE_INDEX, Example, Prompt, Sample, counted_runs, make_sample
from nemo_kd.data.teacher.translation import Translated, Translation, unchanged
from nemo_kd.errors import UserError

TEACHERS = "teacher_"
"""Before the names of the columns of the teacher's sequence."""
NO_ROW = -1


@dataclass(frozen=True, kw_only=True)
class TeacherSide:
    length: int
    """Of its sequences. Across tokenizers, what goes beyond it has no prediction of the teacher's."""
    longest_example: int
    """The most tokens that it may read of one example."""
    longest_prompt: int
    """The most tokens that its prompts add to one example."""
    positions: int | None
    """The most that an example may have, for a teacher that has learned its positions."""
    start: tuple[int, ...]
    """What the student's tokenizer puts before a document."""
    prefix: np.ndarray
    """What goes before plain text."""
    translation: Translation | None
    """None if both read the same tokenizer's ids."""
    tokenizer: str | None
    """Across tokenizers, the fingerprint of the teacher's."""

    def columns(self, sample: Sample, frames: Sequence[Example | None], length: int) -> Sample:
        """The teacher's sample, padded to `length`, and `row`: its position that predicts each of the student's."""
        rows = np.full(len(sample["tokens"]), NO_ROW)
        tokens, labels, at = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
        for index, (first, ours) in enumerate(examples_in(sample)):
            if not ours.counted.any():
                continue
            theirs, places = self._read(ours, frames[index] if index < len(frames) else None)
            room = min(self.length - at, self.positions or self.length)
            places = np.where(ours.counted & (places > 0) & (places <= room), places, 0)[1:]
            if not self.translation and (places > 0).sum() < ours.counted.sum():
                raise UserError("With its own prompts, a sequence is too long for the teacher. Lower data.seq_length.")
            rows[first : first + len(places)] = np.where(places > 0, at + places - 1, NO_ROW)
            if size := min(np.flatnonzero(theirs.counted).max(initial=0), room):
                tokens.append(theirs.tokens[:size])
                labels.append(np.where(theirs.counted, theirs.tokens, IGNORE_INDEX)[1 : size + 1])
                at += size
        restarts = np.cumsum([len(each) for each in tokens])[:-1]
        own = make_sample(length, np.concatenate(tokens), np.concatenate(labels), restarts) | {"row": rows}
        return {TEACHERS + name: column for name, column in own.items()}

    def prompt(self, prompt: Prompt) -> np.ndarray:
        """What the teacher goes on from, to answer in the student's place."""
        if prompt.frame and not prompt.frame.is_prefix:
            return prompt.frame.tokens
        return self._read(Example(prompt.tokens, np.zeros(len(prompt.tokens), bool)), prompt.frame)[0].tokens

    def _read(self, ours: Example, frame: Example | None) -> tuple[Example, np.ndarray]:
        """The teacher's example, and for each of the student's tokens the teacher's that begins there, or -1."""
        parts = self._as_conversation(ours, frame) if frame and not frame.is_prefix else self._as_text(ours, frame)
        ids, counted, places, at = [], [], np.full(len(ours.tokens), -1), 0
        for context, span, (own, found, sources) in parts:
            at += len(context)
            places[span] = np.where(found < 0, -1, at + found)
            ids += [context, own]
            counted += [np.zeros(len(context), bool), np.append(ours.counted[span], False)[sources]]
            at += len(own)
        return Example(np.concatenate(ids).astype(np.int64), np.concatenate(counted)), places

    def _as_text(self, ours: Example, frame: Example | None) -> Iterator[tuple[np.ndarray, slice, Translated]]:
        """Yields what the teacher reads first, a span of the student's tokens, and the teacher's for that span."""
        prefix = frame.tokens if frame else self.prefix
        opening = len(self.start) if tuple(ours.tokens[: len(self.start)]) == self.start else 0
        if not len(prefix) and self._has_other_tokens:
            assert self.translation
            prefix = np.array(self.translation.teacher.start, np.int64)
        elif not len(prefix):
            opening = 0
        yield prefix, slice(opening, None), self._translate(ours.tokens[opening:])

    def _as_conversation(self, ours: Example, frame: Example) -> Iterator[tuple[np.ndarray, slice, Translated]]:
        """A frame with no answer in it is the prompt of one that the student has generated."""
        theirs, at = counted_runs(frame.counted) or [slice(len(frame.tokens), None)], 0
        for answer, own in zip(counted_runs(ours.counted), theirs, strict=False):  # the student's may be truncated
            context, at = frame.tokens[at : own.start], own.stop
            if self._has_other_tokens and len(ids := frame.tokens[own]):
                assert self.translation
                places = self.translation.align(ours.tokens[answer], ids)
                size = len(ids) if answer.stop < len(ours.tokens) else places.max() + 1
                yield context, answer, Translated(ids[:size], places, np.zeros(size, np.int64))
            else:
                yield context, answer, self._translate(ours.tokens[answer])

    @property
    def _has_other_tokens(self) -> bool:
        return self.translation is not None and self.translation.renumbering is None

    def _translate(self, ids: np.ndarray) -> Translated:
        return self.translation.translate(ids) if self.translation else unchanged(ids)


def examples_in(sample: Sample) -> Iterator[tuple[int, Example]]:
    """Each one's first position, and its tokens up to the last loss token, which the sample holds only as a label."""
    starts = np.flatnonzero(sample["position_ids"] == 0)
    for first, stop in itertools.pairwise([*starts, len(sample["tokens"])]):
        counted = sample["loss_mask"][first:stop] != 0
        size = np.flatnonzero(counted).max(initial=0) + 1
        ids = np.append(sample["tokens"][first : first + size], sample["labels"][first + size - 1])
        yield first, Example(ids, np.append(False, counted[:size]))
