"""Distil a teacher into a student. With no arguments, the demo."""

import logging
import sys
from typing import TYPE_CHECKING

from nemo_kd.cli import command
from nemo_kd.config.command_line import Job, read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError
from nemo_kd.portable.versions import check_versions
from nemo_kd.runs.checks import check_job
from nemo_kd.runs.placement import Placement, find_placement

if TYPE_CHECKING:
    from nemo_kd.runs.plan import Plan

log = logging.getLogger("nemo_kd")


@command
def main(argv: list[str]) -> int:
    jobs = read_command_line(argv, "train", __doc__, RunConfig)
    checked = [_check(job) for job in jobs]  # all of a sweep, before any of it runs
    for index, (plan, placement) in enumerate(checked):
        from nemo_kd.runs.dry_run import dry_run
        from nemo_kd.runs.supervisor import supervise

        if len(jobs) > 1:
            log.info("\nJob %d of %d, in %s", index + 1, len(jobs), plan.config.out_dir)
        if not placement.leads:
            log.setLevel(logging.WARNING)
        if plan.config.dry_run:
            dry_run(plan, placement.world_size)
        elif status := supervise(plan, placement):
            return status
    return 0


def _check(job: Job[RunConfig]) -> "tuple[Plan, Placement]":
    config = job.config
    problems: list[str] = []
    devices, nodes = config.trainer.devices, config.trainer.num_nodes
    placement = Placement.planned(devices, nodes, config.parallel.ranks_per_replica)
    try:
        check_versions()
        if not config.dry_run:  # which may be planning for another machine
            placement = find_placement(devices, nodes, config.parallel.ranks_per_replica)
    except UserError as error:
        problems += error.problems
    if not job.problems and not config.dry_run:
        from nemo_kd.runs.plan import device_problems

        problems += device_problems(config, placement.devices)
    return check_job(job, placement.world_size, problems), placement


if __name__ == "__main__":
    sys.exit(main())
