"""Measuring a model on some data, alone or against a teacher."""

import math
from collections.abc import Collection, Sequence
from functools import partial

from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, UserError
from nemo_kd.jobs.starting import run_job
from nemo_kd.planning.inputs import Inputs, checked_data, files_for_ranks, prepare, tokenize
from nemo_kd.planning.plan import Plan, Planner
from nemo_kd.processes.ranks import Ranks


def plan_evaluation(config: RunConfig, problems: Sequence[Problem] = ()) -> Plan:
    planner = Planner(config, problems)
    teacher, student = planner.open("teacher", config.teacher.backend), planner.open("student", "auto")
    planner.fit(teacher=teacher.architecture if teacher else None, student=student.architecture if student else None)
    return planner.finish(student, teacher)


def evaluate(plan: Plan, ranks: Ranks, inherited: Collection[str], speed: bool) -> dict[str, float]:
    """The `inherited` keys are those of the model's run, and need not have an effect on this data."""
    ranks.warm_up()
    data = checked_data(plan, tokenize(plan, optional=inherited))
    if speed and not data.has_answers:
        raise UserError("--speed reads the data's text, and this data holds prompts alone. Give text or answers.")
    inputs = prepare(plan, data, files_for_ranks(plan.student, plan.config))
    anew = partial(_anew, plan.config, inherited)
    result = run_job(ranks, "nemo_kd.jobs.evaluate.rank:evaluate", inputs, speed, anew=anew)
    if "loss" not in result:  # prompts alone have none
        return result
    perplexity = math.exp(min(result["loss"], 700))
    return {"tokens": result["tokens"], "loss": result["loss"], "perplexity": perplexity} | result


def _anew(config: RunConfig, inherited: Collection[str]) -> Inputs:
    plan = plan_evaluation(config)
    return prepare(plan, tokenize(plan, optional=inherited), files_for_ranks(plan.student, config))
