"""Run the teacher once over the data, and store its predictions at `teacher.logits`. Takes the keys of `train`."""

import functools
import sys

from nemo_kd.cli import command
from nemo_kd.config.command_line import Job, read_command_line
from nemo_kd.config.schema import NO_STUDENT, RunConfig
from nemo_kd.errors import refuse
from nemo_kd.runs.checks import place, starts_ranks
from nemo_kd.runs.team import Team, lead_or_follow


@command
def main(argv: list[str]) -> int:
    jobs = [
        Job(job.config, [problem for problem in job.problems if problem != NO_STUDENT])
        for job in read_command_line(argv, "record", __doc__, RunConfig)
    ]
    return lead_or_follow(functools.partial(_record, jobs), starts_ranks=starts_ranks(jobs))


def _record(jobs: list[Job[RunConfig]], team: Team | None) -> None:
    for job in jobs:
        config, problems = job.config, list(job.problems)
        placement, more = place(job)
        if not config.teacher.logits:
            problems.append("teacher.logits is not set. Name a folder for the recording.")
        elif not config.teacher.path:
            problems.append("teacher.path is not set. Name the teacher to record.")
        refuse(problems + more)

        from nemo_kd.runs.forward_only import record

        record(config, placement, team)


if __name__ == "__main__":
    sys.exit(main())
