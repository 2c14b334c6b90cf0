"""What can be found wrong before a job waits in the queue."""

import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest import mock

from nemo_kd.config.executor import ExecutorConfig, LaunchConfig
from nemo_kd.config.layout import layout_problems
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, UserError, invalid, missing, refuse
from nemo_kd.files.hub import UnreachableError
from nemo_kd.launching.hub_access import hub_token, hub_variables, with_fixed_revisions
from nemo_kd.planning.checks import check, missing_files, run_problems
from nemo_kd.portable.versions import FOR_LAUNCHING, check_versions
from nemo_kd.processes.placement import Placement

if TYPE_CHECKING:
    from nemo_kd.planning.spec import RunSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Launch:
    config: RunConfig  # as the job will see it
    executor: ExecutorConfig
    placement: Placement
    spec: "RunSpec | None" = None  # if its files can be seen from here
    variables: dict[str, str]  # written into the job's script
    private: dict[str, str]  # written into a file that only its user can read
    secrets: dict[str, str]  # passed through the environment alone


def checked(launch: LaunchConfig, mistakes: list[Problem]) -> Launch:
    executor, config, problems = launch.executor, launch.run(), list[Problem]()
    check_versions(FOR_LAUNCHING)
    placement = Placement.planned(config.trainer.devices, config.trainer.num_nodes, config.parallel.fewest_ranks)
    variables = hub_variables(config, executor)
    if executor.name == "local" and placement.num_nodes > 1:
        problems.append(invalid("trainer.num_nodes", placement.num_nodes, "needs executor=slurm."))
    if executor.ssh_host:
        problems += [*mistakes, *config.training_problems(), *layout_problems(config, placement.world_size)]
        refuse([*problems, *_remote_problems(launch), *_unmounted(config, executor)])
        log.info("The models and data are on the cluster, so they are checked only when the job starts.")
    elif executor.name == "slurm" and not config.dry_run and not shutil.which("sbatch"):
        problems.append(missing("executor.ssh_host", "There is no sbatch here, so name a login node or use one."))

    spec, secrets = None, hub_token(executor) | executor.variables(secret=True)
    if not executor.ssh_host:
        config = config.model_copy(update={"cache_dir": str(config.cache)}).with_absolute_paths()
        problems += _unmounted(config, executor)
        # What the checks download is then in the job's own cache, for nodes that can't reach the Hub.
        hub = variables.get("HF_HUB_CACHE")
        cache = {"HF_HUB_CACHE": executor.on_host(hub)} if hub and not problems else {}
        with mock.patch.dict(os.environ, cache | secrets):
            config, spec = _with_files_checked(config, executor, placement.world_size, mistakes, problems)
    private = executor.variables(secret=False)
    if variables.keys() & private.keys():  # the others follow from the one that is given
        variables, private = {}, variables | private
    variables |= {"NEMO_KD_CACHE": config.cache_dir} if config.cache_dir else {}
    passed = {"variables": variables, "private": private, "secrets": secrets}
    return Launch(config=config, executor=executor, placement=placement, spec=spec, **passed)


def _with_files_checked(
    config: RunConfig, executor: ExecutorConfig, world_size: int, mistakes: list[Problem], problems: list[Problem]
) -> "tuple[RunConfig, RunSpec | None]":
    def on_host(config: RunConfig) -> RunConfig:
        return config.with_paths(lambda _, path: executor.on_host(path))

    problems = [*problems, *run_problems(on_host(config), world_size)]
    try:
        config = config if mistakes else with_fixed_revisions(config)
    except UnreachableError as error:
        if config.dry_run:
            refuse([*problems, *missing_files(on_host(config))])
            log.warning("%s\nThe jobs are shown all the same, with the models unchecked.", error)
            return config, None
    except UserError:  # it is reported below, with the others
        pass
    return config, check("train", on_host(config), mistakes, problems)


def _unmounted(config: RunConfig, executor: ExecutorConfig) -> Iterator[Problem]:
    for key, path in config.paths() if executor.container_image else ():
        if path.startswith("/") and not executor.is_mounted(path):
            inside = executor.in_container(path)
            way_out = f"The container sees it as {inside}." if inside else "Add its folder to executor.mounts."
            yield invalid(key, path, f"is not mounted in the container. {way_out}")


def _remote_problems(config: LaunchConfig) -> Iterator[Problem]:
    if config.executor.container_image and not config.cache_dir:
        yield missing("cache_dir", "The container's own would be lost with each job. Name a mounted folder.")
    for key, path in config.paths():
        if path.startswith((".", "~")) or (key.endswith("_dir") and not path.startswith("/")):
            yield invalid(key, path, "must be an absolute path on the cluster.")
