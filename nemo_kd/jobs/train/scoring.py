"""The scores of each validation. All ranks generate, and the first one scores."""

from collections.abc import Callable
from typing import Any

import torch

from nemo_kd.backends.sampling import Generator
from nemo_kd.errors import UserError
from nemo_kd.files.hashing import digest
from nemo_kd.jobs.train.inputs import TrainingInputs
from nemo_kd.processes.children import Rank
from nemo_kd.runs.scores import ScoreFiles
from nemo_kd.scoring.scorer import Scorer
from nemo_kd.scoring.scores import Generated
from nemo_kd.training.rollouts import answer_scored, scored_requests, teachers_answers


class Scoring:
    def __init__(self, rank: Rank, student: Generator, teacher: Generator | None, inputs: TrainingInputs) -> None:
        self._rank, self._student, self._teacher, self._inputs = rank, student, teacher, inputs
        self._files = ScoreFiles(inputs.folder.path, inputs.mode)
        self._scorer = Scorer(inputs.config, inputs.data) if rank.index == 0 else None
        self._teachers_answers: Generated | None = None

    def measure(self, step: int) -> dict[str, float]:
        """The same on every rank, and empty if the function has failed."""
        ours = answer_scored(self._student, scored_requests(self._inputs))
        if self._teacher and not self._teachers_answers:
            self._teachers_answers = self._stored_or_generated(self._teacher)
        return self._on_the_first_rank(lambda: self._score(step, ours))

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()

    def _stored_or_generated(self, teacher: Generator) -> Generated:
        requests, settings = scored_requests(self._inputs, of_the_teacher=True), self._inputs.start.settings
        teachers = {key: value for key, value in settings.items() if key.startswith("teacher")}
        asked = digest(teachers, settings["trainer.precision"], self._inputs.stop_tokens, requests)
        config, device = self._inputs.config, torch.cuda.is_available() and torch.cuda.get_device_name()
        setup = digest(device, self._rank.placement.world_size, config.parallel, config.on_policy.batch_size)
        if not (generated := self._on_the_first_rank(lambda: self._files.read_teacher(asked, setup))):
            generated = teachers_answers(teacher, self._inputs)
            self._on_the_first_rank(lambda: self._files.write_teacher(asked, setup, generated))
        return generated

    def _score(self, step: int, ours: Generated) -> dict[str, float]:
        assert self._scorer
        try:
            scores = self._scorer.scores(ours, self._teachers_answers)
        except UserError as error:
            if not step:  # nothing is lost yet
                raise
            self._rank.report(UserWarning(f"Step {step:,} has no score, and training goes on: {error}"))
            return {}
        self._files.write(step, scores)
        return {
            name + suffix: estimate.value
            for suffix, own in scores.by_suffix().items()
            for name, estimate in {"val_score": own.student, "teacher_score": own.teacher}.items()
            if estimate
        }

    def _on_the_first_rank(self, work: Callable[[], Any]) -> Any:
        result = [work() if self._rank.index == 0 else None]
        torch.distributed.broadcast_object_list(result, 0)
        return result[0]
