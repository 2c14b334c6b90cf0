"""The few held-out prompts whose answers the user reads at each validation."""

import itertools
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from nemo_kd.backends.sampling import GREEDY, Answer, Generator, Request
from nemo_kd.data import Prompt
from nemo_kd.data.tokenizer import load_tokenizer
from nemo_kd.jobs.train.inputs import TrainingInputs
from nemo_kd.runs.samples import SampleAnswers
from nemo_kd.training.rollouts import request_for
from nemo_kd.training.trainer import PreparedDataModule


class SampleGenerator:
    """The answers are greedy, so that only training makes one differ from the last."""

    def __init__(
        self, student: Generator, teacher: Generator | None, data: PreparedDataModule, inputs: TrainingInputs
    ) -> None:
        self._student, self._teacher, self._inputs = student, teacher, inputs
        count, first = inputs.config.log.samples, len(inputs.data.train.by_id)
        numbers = range(first, len(inputs.data.sequences), max(len(inputs.data.val) // count, 1))
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*map(data.prompts, numbers)))
        self._prompts = list(itertools.islice(filter(None, in_turns), count))
        self._requests = [request_for(prompt, inputs) for prompt in self._prompts]
        side = inputs.data.teacher_side
        self._ours = inputs.data.tokenizer_dir
        self._theirs = side.translation.teacher.folder if side and side.translation else self._ours

    def generate(self) -> list[SampleAnswers]:
        """All ranks call this together, and each replica generates the same."""
        written = []
        answers = zip(self._teachers_answers, self._student.answer(self._requests, GREEDY), strict=True)
        for request, (theirs, ours) in zip(self._requests, answers, strict=True):
            written.append(
                SampleAnswers(
                    prompt=_text(self._ours, request.prompt),
                    teacher=theirs and _text(self._theirs, theirs.content),
                    student=_text(self._ours, ours.content),
                    teacher_truncated=bool(theirs and theirs.truncated),
                    student_truncated=ours.truncated,
                )
            )
        return written

    @cached_property
    def _teachers_answers(self) -> list[Answer] | list[None]:
        if not self._teacher:
            return [None] * len(self._requests)
        return self._teacher.answer(list(map(self._for_the_teacher, self._prompts, self._requests)), GREEDY)

    def _for_the_teacher(self, prompt: Prompt, request: Request) -> Request:
        if not (side := self._inputs.data.teacher_side):
            return request
        ids = side.prompt(prompt)[-(side.positions or 0) :].tolist()
        room = side.positions + 1 - len(ids) if side.positions else request.limit
        return Request(ids, min(request.limit, room))


@cache
def _tokenizer(folder: Path) -> Any:
    return load_tokenizer(folder, for_encoding=False)


def _text(folder: Path | None, ids: list[int]) -> str:
    return _tokenizer(folder).decode(ids, clean_up_tokenization_spaces=False) if folder else " ".join(map(str, ids))
