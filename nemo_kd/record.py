"""Run the teacher once over the data, and store its predictions at `teacher.logits`. Takes the keys of `train`."""

import sys

from nemo_kd.cli import command
from nemo_kd.config.command_line import Job, read_command_line
from nemo_kd.config.schema import NO_STUDENT, RunConfig
from nemo_kd.errors import refuse
from nemo_kd.runs.checks import place


@command
def main(argv: list[str]) -> None:
    for job in read_command_line(argv, "record", __doc__, RunConfig):
        config = job.config
        problems = [problem for problem in job.problems if problem != NO_STUDENT]
        placement, more = place(Job(config, problems))
        if not config.teacher.logits:
            problems.append("teacher.logits is not set. Name a folder for the recording.")
        elif not config.teacher.path:
            problems.append("teacher.path is not set. Name the teacher to record.")
        refuse(problems + more)

        from nemo_kd.runs.forward_only import record

        record(config, placement)


if __name__ == "__main__":
    sys.exit(main())
