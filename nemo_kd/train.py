"""Distil a teacher into a student. With no arguments, the demo."""

import logging
import sys

from nemo_kd.cli import command
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.runs.checks import check_job, place

log = logging.getLogger("nemo_kd")


@command
def main(argv: list[str]) -> int:
    checked = []  # all of a sweep, before any of it runs
    for job in read_command_line(argv, "train", __doc__, RunConfig):
        placement, problems = place(job)
        checked.append((check_job(job, placement.world_size, problems), placement))

    for index, (plan, placement) in enumerate(checked):
        from nemo_kd.runs.dry_run import dry_run
        from nemo_kd.runs.supervisor import supervise

        if len(checked) > 1:
            log.info("\nJob %d of %d, in %s", index + 1, len(checked), plan.config.out_dir)
        if not placement.leads:
            log.setLevel(logging.WARNING)
        if plan.config.dry_run:
            dry_run(plan, placement.world_size)
        elif status := supervise(plan, placement):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
