"""Distil a teacher into a student. With no arguments, the demo."""

import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nemo_kd.commands.shell import command, end_chain
from nemo_kd.config.command_line import Invocation, read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.sweep import remember
from nemo_kd.errors import UserError
from nemo_kd.files.paths import user_path
from nemo_kd.planning.checks import check_here, starts_ranks
from nemo_kd.processes.ranks import Ranks
from nemo_kd.processes.team import Team, lead_or_follow
from nemo_kd.report.comparing import Runs, free_page

if TYPE_CHECKING:
    from nemo_kd.jobs.train.plan import TrainingPlan

log = logging.getLogger(__name__)


@command
def main(argv: list[str]) -> int:
    requests = read_command_line(argv, "train", __doc__, RunConfig)
    return lead_or_follow(functools.partial(_train, requests), starts_ranks=starts_ranks(requests))


def plan_here(request: Invocation[RunConfig], team: Team | None) -> tuple["TrainingPlan", Ranks]:
    ranks, problems = check_here(request.config, request.mistakes, team, trains=True)
    from nemo_kd.jobs.train.plan import plan_training

    return plan_training(request.config, problems), ranks


def _train(requests: list[Invocation[RunConfig]], team: Team | None) -> int:
    if not requests:  # the config was only to be printed
        return 0
    checked = [plan_here(each, team) for each in requests]  # all, before any of them runs
    from nemo_kd.jobs.train import supervise
    from nemo_kd.jobs.train.ahead import dry_run

    begin_sweep(requests)
    for number, (plan, ranks) in enumerate(checked, 1):
        announce_job(requests, number)
        if plan.config.dry_run:
            dry_run(plan, ranks.placement.world_size)
            continue
        ending = supervise(plan, ranks)
        if left := len(checked) - number if ending.signal or not ending.finished else 0:
            log.info("The sweep stops here, with %d job(s) not started.", left)
        if left or not ending.finished:
            return 128 + ending.signal if ending.signal else 0
    conclude_sweep(requests)
    end_chain(0)
    return 0


def begin_sweep(requests: Sequence[Invocation[Any]]) -> None:
    try:
        remember([each.config for each in requests if each.swept is not None and not each.config.dry_run])
    except OSError as error:
        raise UserError(f"The sweep's out_dir can't be written: {error}. Choose another.") from error


def announce_job(requests: Sequence[Invocation[Any]], number: int) -> None:
    """Jobs count from 1."""
    if swept := requests[number - 1].swept:
        log.info("\nJob %d of %d, in %s: %s", number, len(requests), requests[number - 1].config.out_dir, swept)


def conclude_sweep(requests: Sequence[Invocation[Any]]) -> None:
    folders = [user_path(each.config.out_dir) for each in requests if each.swept and not each.config.dry_run]
    if folders:
        runs = Runs(folders)
        print(f"\n{runs.table()}\n\nThe curves are in {runs.write_page(free_page(folders[0].parent))}")
