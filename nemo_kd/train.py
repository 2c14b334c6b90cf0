"""Distil a teacher into a student. With no arguments, the demo."""

import functools
import logging
import sys

from nemo_kd.cli import command
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem
from nemo_kd.planning.checks import check_here, starts_ranks
from nemo_kd.processes.team import Team, lead_or_follow

log = logging.getLogger("nemo_kd")


@command
def main(argv: list[str]) -> int:
    jobs = read_command_line(argv, "train", __doc__, RunConfig)
    return lead_or_follow(functools.partial(_train, jobs), starts_ranks=starts_ranks(jobs))


def _train(jobs: list[tuple[RunConfig, list[Problem]]], team: Team | None) -> int:
    checked = [check_here("train", *job) for job in jobs]  # all of a sweep, before any of it runs
    for number, (spec, placement) in enumerate(checked, 1):
        from nemo_kd.jobs.dry_run import dry_run
        from nemo_kd.jobs.train import supervise

        if len(checked) > 1:
            log.info("\nJob %d of %d, in %s", number, len(checked), spec.config.out_dir)
        if spec.config.dry_run:
            dry_run(spec, placement.world_size)
            continue
        ending = supervise(spec, placement, team)
        if left := len(checked) - number if ending.signal or not ending.finished else 0:
            log.info("The sweep stops here, with %d job(s) not started.", left)
        if left or not ending.finished:
            return 128 + ending.signal if ending.signal else 0
    return 0


if __name__ == "__main__":
    sys.exit(main())
