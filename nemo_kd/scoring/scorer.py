"""From the tokens that a model generated to its answers, as a server would return them, and their scores."""

import contextlib
from collections.abc import Sequence
from typing import Any

from nemo_kd.config.schema import RunConfig
from nemo_kd.data import PreparedData, load_tokenizer
from nemo_kd.data.answered import answer_turn
from nemo_kd.data.chat.parsing import split_thinking
from nemo_kd.data.corpus.encoding import Encoder
from nemo_kd.data.rows.content import Message, answer_of, inline_reasoning
from nemo_kd.data.rows.turns import is_turn
from nemo_kd.data.scored import ScoredPrompt
from nemo_kd.errors import UserError
from nemo_kd.scoring import built_in
from nemo_kd.scoring.own_function import OwnFunction
from nemo_kd.scoring.scores import Generated, ScoredAnswer, ScoredExample, Scores

_TRIED = 4  # examples that a user's function gets before any model is loaded


class Scorer:
    """Close it, to end the process of a user's function."""

    def __init__(self, config: RunConfig, data: PreparedData) -> None:
        assert data.tokenizer_dir and config.score.function
        self._name, self._prompts = config.score.function, data.scored
        own = config.score.users_function
        self._own = OwnFunction(own, config.trainer.timeout_minutes * 60 / 4) if own else None
        self._student = Encoder(load_tokenizer(data.tokenizer_dir), config.data)
        across = {name: side.translation.teacher.folder for name, side in data.sides.items() if side.translation}
        self._teachers = {name: Encoder(load_tokenizer(folder), config.data) for name, folder in across.items()}
        self._teachers_answers: list[ScoredAnswer] = []

    def scores(self, student: Generated, teacher: Generated | None) -> Scores:
        """The teacher's answers are the same at each call, and are scored once."""
        if teacher and not self._teachers_answers:
            asked = [(each.teachers, self._teachers.get(each.teacher_name, self._student)) for each in self._prompts]
            self._teachers_answers = self._scored(teacher, asked)
        ours = self._scored(student, [(each.tokens, self._student) for each in self._prompts])
        theirs: Sequence[ScoredAnswer | None] = self._teachers_answers or [None for _ in ours]
        examples = [
            ScoredExample(each.place, each.prompt, each.reference, own, other, each.teacher_name)
            for each, own, other in zip(self._prompts, ours, theirs, strict=True)
        ]
        scores = Scores(examples, student.tokens_per_second, teacher.tokens_per_second if teacher else None)
        if not scores.counted:
            raise UserError(f"score.function={self._name} left out every example. Check the references.")
        return scores

    def try_out(self) -> None:
        """On the references, as if a model had answered with those."""
        prompts = self._prompts[:_TRIED] if self._own else self._prompts
        texts = [_reference_text(each.reference) for each in prompts]
        texts = [text if isinstance(text, str) else "An answer." for text in texts]
        turns = [{"role": "assistant", "content": text} for text in texts]
        scores = self._call(prompts, turns, list(map(self._student.ids, texts)))
        if not self._own and all(score is None for score in scores):
            first = next((each for each in prompts if each.reference is not None), None)
            cause = f"can't read any reference, such as that of {first.place}" if first else "needs references"
            raise UserError(
                f"score.function={self._name} {cause}. Give the held-out rows answers, name a column with "
                "score.reference_column, or choose another function."
            )

    def close(self) -> None:
        if self._own:
            self._own.close()

    def _scored(self, generated: Generated, asked: list[tuple[list[int], Encoder]]) -> list[ScoredAnswer]:
        """`asked` has each prompt as the model read it."""
        answers = generated.answers
        turns = [_turn(each, *read, *own) for each, read, own in zip(self._prompts, asked, answers, strict=True)]
        scores = self._call(self._prompts, turns, [tokens for tokens, _ in answers])
        cuts = (truncated for _, truncated in answers)
        return list(map(ScoredAnswer, map(answer_of, turns), cuts, scores))

    def _call(self, prompts: Sequence[ScoredPrompt], turns: list[Message], ids: list[list[int]]) -> list[float | None]:
        if not self._own:
            pairs = zip(map(answer_of, turns), (_reference_text(each.reference) for each in prompts), strict=True)
            compare = getattr(built_in, self._name)
            verdicts = (None if wanted is None else compare(*map(_final, (text, wanted))) for text, wanted in pairs)
            return [None if each is None else float(each) for each in verdicts]
        names = dict.fromkeys(name for each in self._prompts for name in each.columns)
        arguments: dict[str, list[Any]] = {name: [each.columns.get(name) for each in prompts] for name in names}
        arguments["prompts"] = [each.prompt for each in prompts]
        arguments["completions"] = [
            answer_of(turn) if isinstance(each.prompt, str) else [turn]
            for each, turn in zip(prompts, turns, strict=True)
        ]
        return self._own(arguments | {"completion_ids": ids, "reference": [each.reference for each in prompts]})


def try_out_score(config: RunConfig, data: PreparedData) -> None:
    """Raises what is wrong with the function or the references, before any model is loaded."""
    if data.scored:
        with contextlib.closing(Scorer(config, data)) as scorer:
            scorer.try_out()


def _turn(prompt: ScoredPrompt, asked: list[int], encoder: Encoder, tokens: list[int], truncated: bool) -> Message:
    if prompt.turns is None:
        return {"role": "assistant", "content": encoder.plain_text(tokens if truncated else tokens[:-1])}
    turn = answer_turn(prompt.turns, asked, tokens, truncated, encoder)
    return turn | {"content": encoder.without_special_tokens(turn["content"])}


def _reference_text(reference: Any) -> Any:
    """A column may hold the answer as turns."""
    *_, last = None, *(reference if isinstance(reference, list) else [reference])
    is_an_answer = is_turn(last) and last.get("role") == "assistant" and isinstance(last.get("content") or "", str)
    return answer_of(last) if is_an_answer else reference


def _final(answer: Any) -> Any:
    """What follows any reasoning. Reasoning that was cut off is followed by nothing."""
    if not isinstance(answer, str):
        return answer
    parts = inline_reasoning({"role": "assistant", "content": answer})
    return (parts or split_thinking(answer))[1]
