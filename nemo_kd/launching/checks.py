"""What can be found wrong before a job waits in the queue."""

import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest import mock

from nemo_kd.config.command_line import Job
from nemo_kd.config.executor import ExecutorConfig, LaunchConfig
from nemo_kd.config.layout import layout_problems
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError, refuse
from nemo_kd.launching.hub_access import hub_token, hub_variables, with_fixed_revisions
from nemo_kd.portable.versions import FOR_LAUNCHING, check_versions
from nemo_kd.runs.checks import check_job, problems_without_models
from nemo_kd.runs.placement import Placement

if TYPE_CHECKING:
    from nemo_kd.runs.plan import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Launch:
    config: RunConfig  # as the job will see it
    executor: ExecutorConfig
    placement: Placement
    plan: "Plan | None" = None  # if its files can be seen from here
    variables: dict[str, str]  # written into the job's script
    secrets: dict[str, str]  # passed through the environment alone


def checked(job: Job[LaunchConfig]) -> Launch:
    executor, config, problems = job.config.executor, job.config.run(), []
    check_versions(FOR_LAUNCHING)
    placement = Placement.planned(config.trainer.devices, config.trainer.num_nodes, config.parallel.fewest_ranks)
    variables = hub_variables(config, executor)
    if executor.name == "local" and placement.num_nodes > 1:
        problems.append(f"trainer.num_nodes={placement.num_nodes} needs executor=slurm.")
    if executor.ssh_host:
        problems += [*job.problems, *config.training_problems(), *layout_problems(config, placement.world_size)]
        refuse([*problems, *_remote_problems(job.config), *_unmounted(config, executor)])
        log.info("The models and data are on the cluster, so they are checked only when the job starts.")
    elif executor.name == "slurm" and not config.dry_run and not shutil.which("sbatch"):
        problems.append("There is no sbatch here. Launch from a login node, or set executor.ssh_host.")

    plan, secrets = None, hub_token(executor) | executor.variables(secret=True)
    if not executor.ssh_host:
        config = config.model_copy(update={"cache_dir": str(config.cache)}).with_absolute_paths()
        problems += _unmounted(config, executor)
        # What the checks download is then in the job's own cache, for nodes that can't reach the Hub.
        hub = variables.get("HF_HUB_CACHE")
        cache = {"HF_HUB_CACHE": executor.on_host(hub)} if hub and not problems else {}
        with mock.patch.dict(os.environ, cache | secrets):
            config, plan = _with_files_checked(Job(config, job.problems), executor, placement.world_size, problems)
    variables |= {"NEMO_KD_CACHE": config.cache_dir} if config.cache_dir else {}
    variables |= executor.variables(secret=False)
    return Launch(
        config=config, executor=executor, placement=placement, plan=plan, variables=variables, secrets=secrets
    )


def _with_files_checked(
    job: Job[RunConfig], executor: ExecutorConfig, world_size: int, problems: list[str]
) -> "tuple[RunConfig, Plan | None]":
    def on_host(config: RunConfig) -> Job[RunConfig]:
        return Job(config.with_paths(lambda _, path: executor.on_host(path)), job.problems)

    config = job.config
    if not job.problems:
        from nemo_kd.checkpoints.hub import UnreachableError

        try:
            config = with_fixed_revisions(config)
        except UnreachableError as error:
            if config.dry_run:
                refuse([*problems, *problems_without_models(on_host(config), world_size, problems)])
                log.warning("%s\nThe jobs are shown all the same, with the models unchecked.", error)
                return config, None
        except UserError:  # it is reported below, with the others
            pass
    return config, check_job(on_host(config), world_size, problems)


def _unmounted(config: RunConfig, executor: ExecutorConfig) -> Iterator[str]:
    for key, path in config.paths() if executor.container_image else ():
        if path.startswith("/") and not executor.is_mounted(path):
            inside = executor.in_container(path)
            way_out = f"The container sees it as {inside}." if inside else "Add its folder to executor.mounts."
            yield f"{key}={path} is not mounted in the container. {way_out}"


def _remote_problems(config: LaunchConfig) -> Iterator[str]:
    if config.executor.container_image and not config.cache_dir:
        yield "cache_dir is not set, and the container's own would be lost with each job. Name a mounted folder."
    for key, path in config.paths():
        if path.startswith((".", "~")) or (key.endswith("_dir") and not path.startswith("/")):
            yield f"{key}={path} must be an absolute path on the cluster."
