"""Everything that can be found wrong with a job before it starts."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_kd.config.command_line import Job
from nemo_kd.config.layout import layout_problems
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError, refuse
from nemo_kd.portable.versions import check_versions
from nemo_kd.runs.folder import RunFolder
from nemo_kd.runs.placement import Placement, find_placement

if TYPE_CHECKING:
    from nemo_kd.runs.plan import Plan


def place(job: Job) -> tuple[Placement, list[str]]:
    """The job's ranks, and what keeps this machine from running them."""
    config, problems = job.config, list[str]()
    wanted = (config.trainer.devices, config.trainer.num_nodes, config.parallel.fewest_ranks)
    placement = Placement.planned(*wanted)
    try:
        check_versions()
        if not config.dry_run:  # which may be planning for another machine
            placement = find_placement(*wanted)
    except UserError as error:
        problems += error.problems
    if not job.problems and not config.dry_run:
        from nemo_kd.runs.devices import device_problems

        problems += device_problems(config, placement.devices)
    return placement, problems


def starts_ranks(jobs: list[Job]) -> bool:
    """False where the command line alone shows that the first task has no need of the others."""
    return any(not job.config.dry_run for job in jobs) and not any(job.problems for job in jobs)


def check_job(job: Job, world_size: int | None, more_problems: list[str]) -> "Plan":
    """With no `world_size`, only as far as `prepare` needs."""
    if job.problems:  # a typing slip is answered at once: opening the models takes seconds, and may download them
        refuse([*job.problems, *more_problems, *problems_without_models(job, world_size, more_problems)])

    from nemo_kd.runs.plan import make_plan

    return make_plan(job.config, [*more_problems, *_training_problems(job.config, world_size, more_problems)])


def problems_without_models(job: Job, world_size: int | None, known: list[str]) -> list[str]:
    return [*_training_problems(job.config, world_size, [*job.problems, *known]), *_missing_files(job)]


def _training_problems(config: RunConfig, world_size: int | None, known: list[str]) -> Iterator[str]:
    if world_size is not None:
        yield from (problem for problem in config.training_problems() if not _mentioned(problem, known))
        yield from layout_problems(config, world_size)
        yield from RunFolder(config.out_dir).problems() if config.out_dir else ()


def _mentioned(problem: str, problems: list[str]) -> bool:
    key = problem.split()[0]
    return any(other.startswith(f"{key}=") or f"Did you mean {key}?" in other for other in problems)


def _missing_files(job: Job) -> list[str]:
    from nemo_kd.data import source_problems
    from nemo_kd.runs.demo_text import NAME

    config = job.config
    try:
        problems = [] if config.data.path == NAME else list(source_problems(config.data))
    except UserError as error:
        problems = list(error.problems)
    for key, name in (("teacher.path", config.teacher.path), ("student.path", config.student.path)):
        could_be_hub_id = name and ("://" in name or (name.count("/") <= 1 and name[0] not in "./~"))
        if name and not could_be_hub_id and not Path(name).expanduser().exists():
            problems.append(f"{key}: {name} doesn't exist. Check the path.")
    return problems
