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
        count, first, by_teacher = inputs.config.log.samples, len(inputs.data.train.by_id), inputs.data.teacher_of
        numbers = range(first, len(inputs.data.sequences), max(len(inputs.data.val) // count, 1))
        of_sequences = ([(prompt, by_teacher(number)) for prompt in data.prompts(number)] for number in numbers)
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*of_sequences))
        self._prompts: list[tuple[Prompt, str]] = list(itertools.islice(filter(None, in_turns), count))
        self._requests = [request_for(prompt, inputs)._replace(teacher=name) for prompt, name in self._prompts]

    def generate(self) -> list[SampleAnswers]:
        """All ranks call this together, and each replica generates the same."""
        written, data = [], self._inputs.data
        answers = zip(self._teachers_answers, self._student.answer(self._requests, GREEDY), strict=True)
        for request, (theirs, ours) in zip(self._requests, answers, strict=True):
            translation = (side := data.sides.get(request.teacher)) and side.translation
            their_tokenizer = translation.teacher.folder if translation else data.tokenizer_dir
            written.append(
                SampleAnswers(
                    prompt=_text(data.tokenizer_dir, request.prompt),
                    teacher=theirs and _text(their_tokenizer, theirs.content),
                    student=_text(data.tokenizer_dir, ours.content),
                    teacher_truncated=bool(theirs and theirs.truncated),
                    student_truncated=ours.truncated,
                )
            )
        return written

    @cached_property
    def _teachers_answers(self) -> list[Answer] | list[None]:
        if not self._teacher:
            return [None] * len(self._requests)
        asked = zip(self._prompts, self._requests, strict=True)
        return self._teacher.answer([self._for_the_teacher(prompt, each) for (prompt, _), each in asked], GREEDY)

    def _for_the_teacher(self, prompt: Prompt, request: Request) -> Request:
        if not (side := self._inputs.data.sides.get(request.teacher)):
            return request
        ids = side.prompt(prompt)[-(side.positions or 0) :].tolist()
        room = side.positions + 1 - len(ids) if side.positions else request.limit
        return request._replace(prompt=ids, limit=min(request.limit, room))


@cache
def _tokenizer(folder: Path) -> Any:
    return load_tokenizer(folder, for_encoding=False)


def _text(folder: Path | None, ids: list[int]) -> str:
    return _tokenizer(folder).decode(ids, clean_up_tokenization_spaces=False) if folder else " ".join(map(str, ids))
