"""What can be found wrong before a job waits in the queue."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from nemo_kd.config.command_line import Job
from nemo_kd.config.executor import LaunchConfig
from nemo_kd.config.layout import layout_problems
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import refuse
from nemo_kd.runs.checks import check_job
from nemo_kd.runs.placement import Placement

if TYPE_CHECKING:
    from nemo_kd.runs.plan import Plan

log = logging.getLogger(__name__)


def checked(job: Job[LaunchConfig], placement: Placement) -> "tuple[RunConfig, Plan | None]":
    """The run as the job will see it, and its plan if its files can be seen from here."""
    executor, config, problems = job.config.executor, job.config.run(), []
    if executor.name == "local" and placement.num_nodes > 1:
        problems.append(f"trainer.num_nodes={placement.num_nodes} needs executor=slurm.")
    if executor.ssh_host:
        problems += [*job.problems, *config.training_problems(), *layout_problems(config, placement.world_size)]
        refuse([*problems, *_remote_problems(job.config), *_unmounted(config, job.config)])
        log.info("The models and data are on the cluster, so they are checked only when the job starts.")
        return config, None

    if executor.name == "slurm" and not config.dry_run and not shutil.which("sbatch"):
        problems.append("There is no sbatch here. Launch from a login node, or set executor.ssh_host.")
    config = config.model_copy(update={"cache_dir": str(config.cache)}).with_absolute_paths()
    problems += _unmounted(config, job.config)
    on_host = config.with_paths(lambda _, path: _moved(path, executor.mount_points) or path)
    return config, check_job(Job(on_host, job.problems), placement.world_size, problems)


def _moved(path: str, folders: dict[str, str]) -> str | None:
    """The path with the innermost of the folders that holds it replaced."""
    for old in sorted(folders, key=len, reverse=True):
        if PurePosixPath(path).is_relative_to(old):
            return str(folders[old] / PurePosixPath(path).relative_to(old))
    return None


def _unmounted(config: RunConfig, launch: LaunchConfig) -> Iterator[str]:
    mounts = launch.executor.mount_points
    for key, path in config.paths() if launch.executor.container_image else ():
        if path.startswith("/") and not _moved(path, mounts):
            inside = _moved(path, {host: container for container, host in mounts.items()})
            way_out = f"The container sees it as {inside}." if inside else "Add its folder to executor.mounts."
            yield f"{key}={path} is not mounted in the container. {way_out}"


def _remote_problems(config: LaunchConfig) -> Iterator[str]:
    if config.executor.container_image and not config.cache_dir:
        yield "cache_dir is not set, and the container's own would be lost with each job. Name a mounted folder."
    for key, path in config.paths():
        if path.startswith((".", "~")) or (key.endswith("_dir") and not path.startswith("/")):
            yield f"{key}={path} must be an absolute path on the cluster."
