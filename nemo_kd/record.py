"""Run the teacher once over the data, and store its predictions at `teacher.logits`. Takes the keys of `train`."""

import functools
import sys

from nemo_kd.cli import command
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, missing
from nemo_kd.planning.checks import check_here, starts_ranks
from nemo_kd.processes.team import Team, lead_or_follow


@command
def main(argv: list[str]) -> int:
    jobs = read_command_line(argv, "record", __doc__, RunConfig)
    for config, mistakes in jobs:
        mistakes[:] = [each for each in mistakes if (each.key, each.kind) != ("student.path", "missing")]
        if not config.teacher.logits:
            mistakes.append(missing("teacher.logits", "Name a folder for the recording."))
        elif not config.teacher.path:
            mistakes.append(missing("teacher.path", "Name the teacher to record."))
    return lead_or_follow(functools.partial(_record, jobs), starts_ranks=starts_ranks(jobs))


def _record(jobs: list[tuple[RunConfig, list[Problem]]], team: Team | None) -> None:
    for job in jobs:
        spec, placement = check_here("record", *job)

        from nemo_kd.jobs.record import record

        record(spec, placement, team)


if __name__ == "__main__":
    sys.exit(main())
