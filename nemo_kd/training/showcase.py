"""The few held-out prompts whose answers the user reads at each validation."""

import itertools
from functools import cached_property
from typing import Any

from nemo_kd.data.tokenizer import load_tokenizer
from nemo_kd.generation import GREEDY, Answer, Writer
from nemo_kd.planning.spec import RunSpec
from nemo_kd.runs.samples import Written
from nemo_kd.training.data_module import PreparedDataModule
from nemo_kd.training.rollouts import request_for


class Showcase:
    """The answers are greedy, so that only training makes one differ from the last."""

    def __init__(self, student: Writer, teacher: Writer | None, data: PreparedDataModule, spec: RunSpec) -> None:
        self._student, self._teacher, self._spec = student, teacher, spec
        count, first = spec.config.log.samples, len(spec.data.train.by_id)
        numbers = range(first, len(spec.data.sequences), max(len(spec.data.val) // count, 1))
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*map(data.prompts, numbers)))
        self._requests = [request_for(prompt, spec) for prompt in itertools.islice(filter(None, in_turns), count)]

    def write(self) -> list[Written]:
        """All ranks call this together, and each replica writes the same."""
        written = []
        answers = zip(self._teachers_answers, self._student.answer(self._requests, GREEDY), strict=True)
        for request, (theirs, ours) in zip(self._requests, answers, strict=True):
            written.append(
                Written(
                    prompt=self._text(request.prompt),
                    teacher=theirs and self._text(theirs.content),
                    student=self._text(ours.content),
                    teacher_truncated=bool(theirs and theirs.truncated),
                    student_truncated=ours.truncated,
                )
            )
        return written

    @cached_property
    def _teachers_answers(self) -> list[Answer] | list[None]:
        return self._teacher.answer(self._requests, GREEDY) if self._teacher else [None] * len(self._requests)

    @cached_property
    def _tokenizer(self) -> Any:
        folder = self._spec.data.tokenizer_dir
        return folder and load_tokenizer(folder, for_encoding=False)

    def _text(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
