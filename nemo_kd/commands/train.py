"""Distil a teacher into a student. With no arguments, the demo."""

import functools
import logging
from typing import TYPE_CHECKING

from nemo_kd.commands.shell import command, end_chain
from nemo_kd.commands.sweep import announce, begin, conclude
from nemo_kd.config.command_line import Invocation, read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem
from nemo_kd.planning.checks import check_here, starts_ranks
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.team import Team, lead_or_follow

if TYPE_CHECKING:
    from nemo_kd.jobs.train.plan import TrainingPlan

log = logging.getLogger("nemo_kd")


@command
def main(argv: list[str]) -> int:
    requests = read_command_line(argv, "train", __doc__, RunConfig)
    return lead_or_follow(functools.partial(_train, requests), starts_ranks=starts_ranks(requests))


def plan_here(config: RunConfig, mistakes: list[Problem]) -> tuple["TrainingPlan", Placement]:
    placement, problems = check_here(config, mistakes, trains=True)
    from nemo_kd.jobs.train.plan import plan_training

    return plan_training(config, problems), placement


def _train(requests: list[Invocation[RunConfig]], team: Team | None) -> int:
    if not requests:  # the config was only to be printed
        return 0
    checked = [plan_here(each.config, each.mistakes) for each in requests]  # all, before any of them runs
    from nemo_kd.jobs.train import supervise
    from nemo_kd.jobs.train.ahead import dry_run

    begin(requests)
    for number, (plan, placement) in enumerate(checked, 1):
        announce(requests, number)
        if plan.config.dry_run:
            dry_run(plan, placement.world_size)
            continue
        ending = supervise(plan, placement, team)
        if left := len(checked) - number if ending.signal or not ending.finished else 0:
            log.info("The sweep stops here, with %d job(s) not started.", left)
        if left or not ending.finished:
            return 128 + ending.signal if ending.signal else 0
    conclude(requests)
    end_chain(0)
    return 0
