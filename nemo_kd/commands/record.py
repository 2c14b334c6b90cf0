"""Run the teacher once over the data, and store its predictions at `teacher.logits`. Takes the keys of `train`."""

import functools
import logging
from collections.abc import Iterator

from nemo_kd.commands.shell import command
from nemo_kd.commands.train import announce_job
from nemo_kd.config.command_line import Invocation, read_command_line
from nemo_kd.config.keys import has_effect
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import for_teacher
from nemo_kd.errors import Problem, missing, unused
from nemo_kd.planning.checks import check_here, starts_ranks
from nemo_kd.processes.team import Team, lead_or_follow

log = logging.getLogger("nemo_kd")


@command
def main(argv: list[str]) -> int:
    requests = read_command_line(argv, "record", __doc__, RunConfig)
    for request in requests:
        kept = [each for each in request.mistakes if (each.key, each.kind) != ("student.path", "missing")]
        request.mistakes[:] = [*kept, *_problems(request)]
    return lead_or_follow(functools.partial(_record, requests), starts_ranks=starts_ranks(requests))


def _problems(request: Invocation[RunConfig]) -> Iterator[Problem]:
    config = request.config
    recorded = {name: own.teacher for name, own in config.by_teacher.items() if own.teacher.logits}
    if not recorded:
        yield missing(for_teacher("NAME" * bool(config.teachers), "teacher.logits"), "Name a folder for the recording.")
    elif not any(keys.path or keys.url for keys in recorded.values()):
        yield missing(for_teacher(min(recorded), "teacher.path"), "Name the teacher to record.")
    if (
        "record.kind" in request.typed
        and config.record.kind == "sampled"
        and any(keys.url for keys in recorded.values())
    ):
        yield config.invalid("record.kind", "needs whole distributions, and a server gives its top entries. Remove it.")
    asked = {own.served_k for own in config.by_teacher.values() if own.teacher.url and own.teacher.logits}
    if "record.k" in request.typed and asked - {config.record.k}:
        yield config.invalid("record.k", "is not what the server is asked for. Set teacher.top_k in its place.")
    # With these, the same arguments are meant for `train` too, where its keys have their effect.
    if not (config.out_dir or config.trainer.max_steps or config.trainer.max_epochs):
        refused = (key for key in _for_training(request) if key.startswith("student.") or not config.student.path)
        yield from (unused(key, "on `record`. Give it to `train`.") for key in refused)


def _for_training(request: Invocation[RunConfig]) -> list[str]:
    is_slip = any(each.kind == "unknown" for each in request.mistakes)  # which has a message of its own
    return [key for key in request.typed if not (is_slip or has_effect(RunConfig, key, "record"))]


def _record(requests: list[Invocation[RunConfig]], team: Team | None) -> None:
    for number, request in enumerate(requests, 1):
        ranks, problems = check_here(request.config, request.mistakes, team)
        from nemo_kd.jobs.record import plan_recording, record

        plan = plan_recording(request.config, problems)
        announce_job(requests, number)
        if keys := _for_training(request):
            log.info("All the data is recorded. These keys are left to `train`: %s.", ", ".join(keys))
        record(plan, ranks)
