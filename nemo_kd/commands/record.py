"""Run the teacher once over the data, and store its predictions at `teacher.logits`. Takes the keys of `train`."""

import functools
import logging
from collections.abc import Iterator

from nemo_kd.commands.shell import command
from nemo_kd.config.command_line import Invocation, read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, missing, unused
from nemo_kd.jobs.sweep import announce
from nemo_kd.planning.checks import check_here, starts_ranks
from nemo_kd.processes.team import Team, lead_or_follow

log = logging.getLogger("nemo_kd")
_FOR_TRAINING = (
    *("optim.", "checkpoint.", "log.", "export.", "balancer", "pairs", "trainer.val_check_interval"),
    *("parallel.recompute", "parallel.overlap_", "parallel.bucket_size", "data.global_batch_size"),
    *("student.prune.", "student.lora.", "student.architecture", "student.quantize", "student.calibration_"),
    *("student.router_", "student.hidden_", "student.attention_"),
)


@command
def main(argv: list[str]) -> int:
    requests = read_command_line(argv, "record", __doc__, RunConfig)
    for request in requests:
        kept = [each for each in request.mistakes if (each.key, each.kind) != ("student.path", "missing")]
        request.mistakes[:] = [*kept, *_problems(request)]
    return lead_or_follow(functools.partial(_record, requests), starts_ranks=starts_ranks(requests))


def _problems(request: Invocation[RunConfig]) -> Iterator[Problem]:
    config = request.config
    if not config.teacher.logits:
        yield missing("teacher.logits", "Name a folder for the recording.")
    elif not config.teacher.path:
        yield missing("teacher.path", "Name the teacher to record.")
    # With these, the same arguments are meant for `train` too, where its keys have their effect.
    if not (config.out_dir or config.trainer.max_steps or config.trainer.max_epochs):
        keys = (key for key in request.typed if key.startswith(_FOR_TRAINING))
        refused = (key for key in keys if key.startswith("student.") or not config.student.path)
        yield from (unused(key, "on `record`. Give it to `train`.") for key in refused)


def _record(requests: list[Invocation[RunConfig]], team: Team | None) -> None:
    for number, request in enumerate(requests, 1):
        spec, placement = check_here("record", request.config, request.mistakes)

        from nemo_kd.jobs.record import record

        announce(requests, number)
        if keys := [key for key in request.typed if key.startswith((*_FOR_TRAINING, "trainer.max_", "out_dir"))]:
            log.info("All the data is recorded. These keys are left to `train`: %s.", ", ".join(keys))
        record(spec, placement, team)
