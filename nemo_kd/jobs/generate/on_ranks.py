"""Answers by a model that this job runs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nemo_kd.backends import ModelFiles, has_fingerprint
from nemo_kd.config.data import DataConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data.answered import answer_text, answered_row
from nemo_kd.data.prompts import Question, Questions, one_question, read_questions
from nemo_kd.data.sources.finding import Source
from nemo_kd.errors import Problem, refuse
from nemo_kd.jobs.generate.answerer import Answerer, Save, Written
from nemo_kd.jobs.generate.journal import Saved
from nemo_kd.jobs.starting import run_job
from nemo_kd.planning.devices import run_dtype
from nemo_kd.planning.inputs import stop_tokens, teacher_files
from nemo_kd.planning.plan import Plan, Planner
from nemo_kd.processes.ranks import Ranks
from nemo_kd.runs import migrate


def plan_generating(config: RunConfig, problems: Sequence[Problem] = ()) -> Plan:
    """The model is `student.path`, and as it generates a teacher's answers, `teacher.*` says how it is run."""
    planner = Planner(config, problems)
    model = planner.open_student(config.teacher.backend)
    planner.fit(model.architecture if model else None, length_is_a_limit=True)
    return planner.finish(model)


class OnRanks(Answerer):
    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        self.config, self._plan, self._ranks = plan.config, plan, ranks
        self._stop_tokens, self._is_of_0_1 = list[int](), False

    def questions(self, data: DataConfig, sources: Sequence[Source]) -> Questions:
        config, tokenizer = self.config, self._plan.student.tokenizer_dir
        return self._checked(read_questions(data, sources, tokenizer, config.cache, config.teacher.system_prompt))

    def one_question(self, text: str, folder: Path) -> Questions:
        config, tokenizer = self.config, self._plan.student.tokenizer_dir
        return self._checked(
            one_question(config.data, text, tokenizer, config.cache, folder, config.teacher.system_prompt)
        )

    def _checked(self, questions: Questions) -> Questions:
        refuse(questions.problems(self.config.data.seq_length, self._plan.vocab_size))
        self._stop_tokens = sorted({*stop_tokens(self._plan), *questions.stop_tokens})
        return questions

    def settings(self, questions: Questions, earlier: dict[str, Any]) -> dict[str, Any]:
        """The layout and the batch size decide nothing."""
        config, model, stored = self.config, self._plan.student, earlier.get("model", [None])[0]
        fingerprint = stored if stored and has_fingerprint(model, stored, config.cache) else model.identity.fingerprint
        if migrate.is_first_journal(earlier):  # that release knew fewer of a template's stop tokens
            self._stop_tokens, self._is_of_0_1 = earlier["model"][1], True
        return {
            "model": [fingerprint, self._stop_tokens],
            "data.seq_length": config.data.seq_length,
            "trainer.precision": {2: "bf16", 4: "fp32"}[run_dtype(config).itemsize],
            "teacher.real_quant_cfg": config.teacher.real_quant_cfg,
        }

    def answer(self, questions: Questions, first: int, save: Save) -> None:
        self._ranks.warm_up()
        files, work = teacher_files(self._plan.student, self.config), "nemo_kd.jobs.generate.rank:answer"
        arguments = (files, self.config, self._plan.vocab_size, questions.prompts, first, self._stop_tokens)
        run_job(self._ranks, work, *arguments, anew=partial(_anew, self.config), on_message=save)

    def written(self, questions: Questions, question: Question, saved: Saved) -> Written:
        encoder = None if self._is_of_0_1 and not question.conversation else questions.encoder  # which wrote ids alone
        return Written(answered_row(question, *saved, encoder, self.config.data.chat_template_kwargs), len(saved[0]))

    def text(self, questions: Questions, saved: Saved) -> str:
        assert questions.encoder
        return answer_text(questions.encoder, *saved)


def _anew(config: RunConfig) -> ModelFiles:
    return teacher_files(plan_generating(config).student, config)
