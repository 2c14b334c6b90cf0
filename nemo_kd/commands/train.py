"""Distil a teacher into a student. With no arguments, the demo."""

import functools
import logging

from nemo_kd.commands.shell import command, end_chain
from nemo_kd.config.command_line import Invocation, read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.jobs.sweep import announce, begin, conclude
from nemo_kd.planning.checks import check_here, starts_ranks
from nemo_kd.processes.team import Team, lead_or_follow

log = logging.getLogger("nemo_kd")


@command
def main(argv: list[str]) -> int:
    requests = read_command_line(argv, "train", __doc__, RunConfig)
    return lead_or_follow(functools.partial(_train, requests), starts_ranks=starts_ranks(requests))


def _train(requests: list[Invocation[RunConfig]], team: Team | None) -> int:
    checked = [check_here("train", each.config, each.mistakes) for each in requests]  # all, before any of them runs
    begin(requests)
    for number, (spec, placement) in enumerate(checked, 1):
        from nemo_kd.jobs.dry_run import dry_run
        from nemo_kd.jobs.train import supervise

        announce(requests, number)
        if spec.config.dry_run:
            dry_run(spec, placement.world_size)
            continue
        ending = supervise(spec, placement, team)
        if left := len(checked) - number if ending.signal or not ending.finished else 0:
            log.info("The sweep stops here, with %d job(s) not started.", left)
        if left or not ending.finished:
            return 128 + ending.signal if ending.signal else 0
    conclude(requests)
    end_chain(0)
    return 0
