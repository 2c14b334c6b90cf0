"""Measuring a model on some data, alone or against a teacher."""

import contextlib
import json
import math
import os
import statistics
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nemo_kd.config.schema import RunConfig
from nemo_kd.data import PreparedData
from nemo_kd.errors import Problem, UserError, refuse
from nemo_kd.files.atomic import write_bytes
from nemo_kd.jobs.starting import run_job
from nemo_kd.planning.inputs import Inputs, checked_data, files_for_ranks, prepare, text_mode, tokenize
from nemo_kd.planning.plan import Plan, Planner
from nemo_kd.processes.ranks import Ranks
from nemo_kd.scoring.scorer import Scorer, try_out_score
from nemo_kd.scoring.scores import VERSION, ScoredExample, Scores


def plan_evaluation(config: RunConfig, problems: Sequence[Problem] = ()) -> Plan:
    planner = Planner(config, problems)
    planner.open_teachers()
    student = planner.open_student("auto")
    planner.fit(student.architecture if student else None)
    return planner.finish(student)


def evaluate(
    plan: Plan, ranks: Ranks, inherited: Collection[str], speed: bool, answers: Path | None = None
) -> dict[str, float]:
    """The `inherited` keys are those of the model's run, and need not have an effect on this data."""
    ranks.warm_up()
    config, data = plan.config, checked_data(plan, _tokenized(plan, inherited))
    if speed and not data.has_answers and not data.scored:
        raise UserError("--speed reads the data's text, and this data holds prompts alone. Give text or answers.")
    if answers and answers.exists() and any(map(answers.samefile, data.files)):
        raise UserError(f"--answers {answers} is also read as --data. Choose another name.")
    try_out_score(config, data)
    inputs, anew = prepare(plan, data, files_for_ranks(plan.student, config)), partial(_anew, config, inherited)
    result, ours, theirs = run_job(ranks, "nemo_kd.jobs.evaluate.rank:evaluate", inputs, speed, anew=anew)
    if "loss" in result:  # prompts alone have none
        perplexity = math.exp(min(result["loss"], 700))
        result = {"tokens": result["tokens"], "loss": result["loss"], "perplexity": perplexity} | result
    if not ours:
        return result
    with contextlib.closing(Scorer(config, data)) as scorer:
        scores = scorer.scores(ours, theirs)
    if answers:
        _write_answers(answers, scores, text_mode(config, data, answers))
    for suffix, own in scores.by_suffix().items():
        result |= {name + suffix: value for name, value in _figures(own, speed and not suffix).items()}
    return result


def _tokenized(plan: Plan, inherited: Collection[str]) -> PreparedData:
    return tokenize(plan, optional=inherited, keeps_prompts=bool(plan.config.score.function))


def _anew(config: RunConfig, inherited: Collection[str]) -> Inputs:
    plan = plan_evaluation(config)
    return prepare(plan, _tokenized(plan, inherited), files_for_ranks(plan.student, config))


def _figures(scores: Scores, speed: bool) -> dict[str, float]:
    """An end of an interval is left out if it is infinite, which JSON can't say."""
    figures: dict[str, float | None] = {"scored_examples": len(scores.counted)}
    figures["unscored_examples"] = len(scores.examples) - len(scores.counted)
    for name, estimate in {
        "score": scores.student,
        "teacher_score": scores.teacher,
        "score_share": scores.share,
    }.items():
        figures |= dict(zip([name, f"{name}_low", f"{name}_high"], estimate or (), strict=False))
    figures["scored_truncated_share"] = statistics.fmean(each.student.truncated for each in scores.examples)
    if speed:
        figures["generated_tokens_per_second"] = scores.tokens_per_second
        figures["teacher_generated_tokens_per_second"] = scores.teacher_tokens_per_second
    return {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}


def answers_problems(file: Path) -> Iterator[str]:
    """Only an earlier file of answers is replaced."""
    if file.suffix.lower() != ".jsonl":
        yield f"--answers {file} must end in .jsonl, as the rows are JSON lines. Change its name."
    elif os.path.lexists(file) and not _holds_answers(file):
        yield f"--answers {file} exists, and holds something else than scored answers. Choose another name."
    elif not (folder := next(filter(Path.exists, file.absolute().parents))).is_dir() or not os.access(folder, os.W_OK):
        yield f"--answers {file} can't be written: {folder} is not a writable folder. Choose another."


def _holds_answers(file: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError), file.open("rb") as lines:
        return all(row == _stored(ScoredExample.from_row(row)) for row in map(json.loads, lines))
    return False


def _stored(example: ScoredExample) -> dict[str, Any]:
    return {"version": VERSION} | example.row()


def _write_answers(file: Path, scores: Scores, mode: int) -> None:
    refuse(answers_problems(file))
    lines = (json.dumps(_stored(each), ensure_ascii=False, default=str) + "\n" for each in scores.examples)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(file, "".join(lines).encode(errors="backslashreplace"), mode)
    except OSError as error:
        raise UserError(f"--answers {file} can't be written: {error.strerror}.") from error
