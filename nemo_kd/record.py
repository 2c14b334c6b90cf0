"""Run the teacher once over the data, and store its predictions at `teacher.logits`. Takes the keys of `train`."""

import functools
import logging
import sys
from collections.abc import Iterator

from nemo_kd.cli import command
from nemo_kd.config.command_line import Request, read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, missing, unused
from nemo_kd.jobs.sweep import announce
from nemo_kd.planning.checks import check_here, starts_ranks
from nemo_kd.processes.team import Team, lead_or_follow

log = logging.getLogger("nemo_kd")
_FOR_TRAINING = (
    *("optim.", "checkpoint.", "log.", "export.", "balancer", "pairs", "trainer.val_check_interval"),
    *("parallel.recompute", "parallel.overlap_", "parallel.bucket_size", "data.global_batch_size"),
)


@command
def main(argv: list[str]) -> int:
    requests = read_command_line(argv, "record", __doc__, RunConfig)
    for request in requests:
        kept = [each for each in request.mistakes if (each.key, each.kind) != ("student.path", "missing")]
        request.mistakes[:] = [*kept, *_problems(request)]
    return lead_or_follow(functools.partial(_record, requests), starts_ranks=starts_ranks(requests))


def _problems(request: Request[RunConfig]) -> Iterator[Problem]:
    config = request.config
    if not config.teacher.logits:
        yield missing("teacher.logits", "Name a folder for the recording.")
    elif not config.teacher.path:
        yield missing("teacher.path", "Name the teacher to record.")
    if not _describes_a_run(config):
        keys = (key for key in request.typed if key.startswith(_FOR_TRAINING))
        yield from (unused(key, "on `record`. Give it to `train`.") for key in keys)


def _describes_a_run(config: RunConfig) -> bool:
    """Then the same arguments are meant for `train` too, where its keys have their effect."""
    student, trainer = config.student, config.trainer
    has_student = student.path or student.prune.requested or student.from_scratch
    return bool(has_student or config.out_dir or trainer.max_steps or trainer.max_epochs)


def _record(requests: list[Request[RunConfig]], team: Team | None) -> None:
    for number, request in enumerate(requests, 1):
        spec, placement = check_here("record", request.config, request.mistakes)

        from nemo_kd.jobs.record import record

        announce(requests, number)
        if keys := [key for key in request.typed if key.startswith((*_FOR_TRAINING, "trainer.max_", "out_dir"))]:
            log.info("All the data is recorded. These keys are left to `train`: %s.", ", ".join(keys))
        record(spec, placement, team)


if __name__ == "__main__":
    sys.exit(main())
