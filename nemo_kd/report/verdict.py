"""Whether the student is good enough to ship, in the words that the terminal, the report and the card share."""

import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nemo_kd.config.score import BUILT_IN
from nemo_kd.runs.reading import Run, read_run
from nemo_kd.runs.scores import ScoreFiles
from nemo_kd.scoring.scores import Estimate, Scores

_WIDEST = 0.2  # an interval of the share that still tells a good student from a poor one
_MANY_CUT_OFF = 0.1
_LEAST_GAP = 0.05  # nats a token; below this, both losses are too small for their ratio to matter
_UNSCORED = (
    "Losses and agreement measure each token after a correct beginning. They can't show whether whole answers are "
    "right: a student can agree with its teacher on nearly every token, and still get most answers wrong."
)


class Miss(NamedTuple):
    """An example on which the teacher scores higher than the student."""

    prompt: str
    answers: dict[str, str]  # by label


@dataclass(frozen=True)
class Verdict:
    """Only the `misses` hold any text of the user's."""

    headline: str
    basis: str
    warnings: list[str]
    misses: list[Miss]

    @property
    def sentences(self) -> list[str]:
        return [self.headline, self.basis, *self.warnings]


def verdict_of(run: Run, out_dir: Path) -> Verdict:
    step = run.result_step
    scores = ScoreFiles(out_dir).read(step) if step in run.val.get("val_score", {}) else None
    if not scores:
        has_function = run.setting("score.function")
        headline = f"The scores of step {step:,} are missing." if has_function else "No answer was scored."
        way_out = "To measure that, use `nemo-kd evaluate --score` on this run, and score.function in the next."
        return Verdict(headline, f"{_UNSCORED} {way_out}", [*_memorized(run), *_cut_off(_rollouts_cut(run))], [])
    cut = statistics.fmean(each.student.truncated for each in scores.examples)
    warnings = [*_too_few(scores), *_unscored(run, scores), *_memorized(run), *_cut_off(cut, scores)]
    return Verdict(_headline(run, scores), _basis(run, scores), warnings, list(_misses(scores)))


def verdict_text(out_dir: Path) -> str:
    return "\n".join(verdict_of(read_run(out_dir), out_dir).sentences)


def _headline(run: Run, scores: Scores) -> str:
    if share := scores.share:
        result = f"keeps {_shown(share, '.0%')} of the teacher's score"
    else:
        result = f"scores {_shown(scores.student)}" + (
            f" to the teacher's {_shown(own)}" if (own := scores.teacher) else ""
        )
    costs = []
    if {"teacher", "student"} <= run.sizes.keys():
        costs.append(
            f"with {run.sizes['student']['parameters'] / run.sizes['teacher']['parameters']:.0%} of its parameters"
        )
    if scores.tokens_per_second and scores.teacher_tokens_per_second:
        costs.append(
            f"at {scores.tokens_per_second / scores.teacher_tokens_per_second:.1f} times its speed of generating"
        )
    return ", ".join([f"The student {result}", *costs]) + "."


def _basis(run: Run, scores: Scores) -> str:
    name = run.setting("score.function")
    function = f"the score `{name}`" if name in BUILT_IN else "the run's own function"
    kind = "prompts of the training data itself" if run.scored.get("is_trained_on") else "held-out prompts"
    means = "" if scores.teacher else " For a teacher's score beside it, use `nemo-kd evaluate --teacher --score`."
    if scores.share and scores.teacher:
        means = f" The student scores {_shown(scores.student)}, and the teacher {_shown(scores.teacher)}."
    for suffix, own in list(scores.by_suffix().items())[1:]:
        theirs = f", and that teacher {_shown(own.teacher)}" if own.teacher else ""
        means += f" On the {len(own.counted):,} prompts of `{suffix[1:]}`, it scores {_shown(own.student)}{theirs}."
    text = f"This is by {function}, on greedy answers to {len(scores.counted):,} {kind} at step {run.result_step:,}."
    chosen = " That step was chosen on the same prompts, which flatters it a little." * bool(run.best_step)
    return f"{text}{means} Brackets hold 95% intervals.{chosen}"


def _shown(estimate: Estimate, form: str = ".3f") -> str:
    value, low, high = (format(each, form) for each in estimate)
    return f"{value} ({low} to {high})" if math.isfinite(estimate.high) else f"{value} ({low} or more)"


def _unscored(run: Run, scores: Scores) -> Iterator[str]:
    if left_out := len(scores.examples) - len(scores.counted):
        yield (
            f"The function gave no score for {left_out:,} of {len(scores.examples):,} prompts, which count for neither "
            "model. If those are the student's worst answers, its score is too high."
        )
    if (last := max(run.val["val_score"])) < run.validated_steps[-1]:
        yield f"The function failed at every validation after step {last:,}, so a later step may be better."


def _too_few(scores: Scores) -> Iterator[str]:
    teacher, (value, low, high) = scores.teacher, scores.share or scores.student
    if teacher and teacher.value == 0:
        yield "The teacher scores 0, so check the references and the function before you judge the student."
    elif high - low > _WIDEST * (1 if scores.share else max(abs(value), 1)):
        yield (
            f"With {len(scores.counted):,} scored example(s), the held-out set is too small to tell how good the "
            "student is. Four times as many would halve the interval: hold out more, and raise score.max_examples."
        )


def _memorized(run: Run) -> Iterator[str]:
    """By the same term on both sides: in the last steps on the data's answers, and on the held-out rows."""
    step, term = run.result_step, "kd_logits" if "kd_logits" in run.train else "lm"
    ordinary = [value for at, value in run.train.get(term, {}).items() if at <= step and at not in run.on_policy_steps]
    curve = run.val.get(f"val_{term}", {})
    passes = len(ordinary) * (run.setting("data.global_batch_size") or 0) / (run.training_sequences or math.inf)
    if passes < 2 or step not in curve or run.validates_on_training_data or "val_answer_length" in run.val:
        return
    held_out, trained = curve[step], statistics.fmean(ordinary[-math.ceil(len(ordinary) / 10) :])
    harder = max(curve.get(0, 0) / (ordinary[0] or math.inf), 1)  # as the held-out rows were before any training
    if held_out > max(2 * harder * trained, trained + _LEAST_GAP):
        yield (
            f"The student has memorized its training rows: after {passes:,.0f} passes, its "
            f"{'loss' if term == 'lm' else 'divergence'} is {trained:.3f} on them and {held_out:.3f} on held-out rows. "
            "More steps won't help, and more prompts would. `nemo-kd generate` has the teacher answer those."
        )


def _rollouts_cut(run: Run) -> float:
    return run.val.get("val_truncated_share", {}).get(run.result_step, 0)


def _cut_off(share: float, scores: Scores | None = None) -> Iterator[str]:
    theirs = [each.teacher.truncated for each in scores.examples if each.teacher] if scores else []
    key = "score.max_new_tokens" if scores else "on_policy.max_new_tokens"
    if theirs and statistics.fmean(theirs) > _MANY_CUT_OFF:
        yield (
            f"Answers don't end: {statistics.fmean(theirs):.0%} of the teacher's and {share:.0%} of the student's "
            f"were cut off, and were scored as they stood. Raise {key}."
        )
    elif share > _MANY_CUT_OFF:
        cause = "The teacher's end, so the student has not learned to stop." if theirs else f"Raise {key}, or train on."
        yield f"Answers don't end: {share:.0%} of the student's were cut off. {cause}"


def _misses(scores: Scores) -> Iterator[Miss]:
    """The worst first."""
    for each in sorted(scores.counted, key=lambda each: each.scores[0] - each.scores[-1]):
        if each.teacher and each.scores[0] < each.scores[1]:
            answers = {} if each.reference is None else {"reference": _as_text(each.reference)}
            for role, own in {"teacher": each.teacher, "student": each.student}.items():
                answers[f"{role}, scored {own.score:.3g}{', cut off' * own.truncated}"] = own.answer
            turns = [] if isinstance(each.prompt, str) else each.prompt
            yield Miss("\n".join(f"{turn['role']}: {turn['content']}" for turn in turns) or str(each.prompt), answers)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
