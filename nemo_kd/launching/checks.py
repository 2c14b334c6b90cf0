"""What is checked and settled before a job waits in the queue: its files, and its access to the Hub."""

import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

from nemo_kd.config.data import weighted_paths
from nemo_kd.config.executor import ExecutorConfig, LaunchConfig
from nemo_kd.config.keys import Trait, has_trait
from nemo_kd.config.layout import layout_problems
from nemo_kd.config.schema import ROLES, RunConfig
from nemo_kd.config.teachers import KEY_VARIABLE
from nemo_kd.data.sources.finding import HubDataset, find_sources
from nemo_kd.errors import Problem, UserError, invalid, missing, refuse
from nemo_kd.files import hub
from nemo_kd.planning.checks import missing_files, refuse_mistakes, run_problems
from nemo_kd.portable.versions import FOR_LAUNCHING, check_versions
from nemo_kd.processes.placement import Placement

if TYPE_CHECKING:
    from nemo_kd.jobs.train.plan import TrainingPlan

log = logging.getLogger(__name__)
_CACHES = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets"}


@dataclass(frozen=True, kw_only=True)
class Launch:
    config: RunConfig  # as the job will see it
    executor: ExecutorConfig
    placement: Placement
    plan: "TrainingPlan | None" = None  # if its files can be seen from here
    variables: dict[str, str]  # written into the job's script
    private: dict[str, str]  # written into a file that only its user can read
    secrets: dict[str, str]  # passed through the environment alone


def checked(launch: LaunchConfig, mistakes: list[Problem]) -> Launch:
    executor, config, problems = launch.executor, launch.run(), list[Problem]()
    check_versions(FOR_LAUNCHING)
    placement = Placement.planned(config.trainer.devices, config.trainer.num_nodes, config.parallel.fewest_ranks)
    variables = _hub_variables(config, executor)
    if executor.name == "local" and placement.num_nodes > 1:
        problems.append(invalid("trainer.num_nodes", placement.num_nodes, "needs executor=slurm."))
    if executor.ssh_host:
        problems += [*mistakes, *config.training_problems(), *layout_problems(config, placement.world_size)]
        refuse([*problems, *_remote_problems(launch), *_unmounted(config, executor)])
        log.info("The models and data are on the cluster, so they are checked only when the job starts.")
    elif executor.name == "slurm" and not config.dry_run and not shutil.which("sbatch"):
        problems.append(missing("executor.ssh_host", "There is no sbatch here, so name a login node or use one."))

    plan, secrets = None, _hub_token(executor) | _teachers_keys(config, executor) | executor.variables(secret=True)
    if not executor.ssh_host:
        config = config.model_copy(update={"cache_dir": str(config.cache)}).with_absolute_paths()
        problems += _unmounted(config, executor)
        # What the checks download is then in the job's own cache, for nodes that can't reach the Hub.
        jobs_cache = variables.get("HF_HUB_CACHE")
        cache = {"HF_HUB_CACHE": executor.on_host(jobs_cache)} if jobs_cache and not problems else {}
        with mock.patch.dict(os.environ, cache | secrets):
            config, plan = _with_files_checked(config, executor, placement.world_size, mistakes, problems)
    private = executor.variables(secret=False)
    if variables.keys() & private.keys():  # the others follow from the one that is given
        variables, private = {}, variables | private
    variables |= {"NEMO_KD_CACHE": config.cache_dir} if config.cache_dir else {}
    passed = {"variables": variables, "private": private, "secrets": secrets}
    return Launch(config=config, executor=executor, placement=placement, plan=plan, **passed)


def _with_files_checked(
    config: RunConfig, executor: ExecutorConfig, world_size: int, mistakes: list[Problem], problems: list[Problem]
) -> "tuple[RunConfig, TrainingPlan | None]":
    def on_host(config: RunConfig) -> RunConfig:
        return config.with_paths(lambda _, path: executor.on_host(path))

    problems = [*problems, *run_problems(on_host(config), world_size)]
    try:
        config = config if mistakes else with_fixed_revisions(config)
    except hub.UnreachableError as error:
        if config.dry_run:
            refuse([*problems, *missing_files(on_host(config))])
            log.warning("%s\nThe jobs are shown all the same, with the models unchecked.", error)
            return config, None
    except UserError:  # it is reported below, with the others
        pass
    refuse_mistakes(on_host(config), mistakes, problems)
    from nemo_kd.jobs.train.inputs import training_data
    from nemo_kd.jobs.train.plan import plan_training

    plan = plan_training(on_host(config), problems)
    if config.trainer.max_epochs and (
        config.optim.warmup_steps or config.on_policy.start_step * config.on_policy.ramp_steps > 1
    ):
        training_data(plan)  # which counts the steps, and warns if they are too few for these
    return config, plan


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


def _hub_variables(config: RunConfig, executor: ExecutorConfig) -> dict[str, str]:
    """Where a Slurm job, which may see no home folder, keeps its downloads. Empty if what it inherits will do."""
    given, ours = executor.variables(secret=False), {} if executor.ssh_host else os.environ
    usual = "" if executor.ssh_host else str(Path(ours.get("XDG_CACHE_HOME") or "~/.cache", "huggingface").expanduser())
    if executor.name != "slurm":
        return {}
    if not executor.container_image:  # the job's script turns to `cache_dir` if its node doesn't see this
        return {"HF_HOME": usual} if usual and not {"HF_HOME", *_CACHES} & {*ours, *executor.env} else {}

    def chosen(name: str, default: str) -> str:
        return given.get(name) or executor.in_container(ours.get(name, "")) or default

    home = chosen("HF_HOME", executor.in_container(usual) or str(config.cache / "huggingface"))
    return {"HF_HOME": home} | {name: chosen(name, f"{home}/{folder}") for name, folder in _CACHES.items()}


def _hub_token(executor: ExecutorConfig) -> dict[str, str]:
    """The token of `hf auth login`, which lies in the home folder."""
    from huggingface_hub import get_token

    token = get_token() if executor.name == "slurm" and not executor.ssh_host else None
    return {"HF_TOKEN": token} if token else {}


def _teachers_keys(config: RunConfig, executor: ExecutorConfig) -> dict[str, str]:
    """A container gets only the variables that are named to it."""
    is_needed = not executor.ssh_host and any(own.teacher.url for own in config.by_teacher.values())
    return {name: value for name, value in os.environ.items() if is_needed and name.startswith(KEY_VARIABLE)}


def with_fixed_revisions(config: RunConfig) -> RunConfig:
    """Each Hub id with its commit of today, so that all of a chain's jobs get the same files."""
    datasets = {
        source.name
        for key, paths in config.data.named_paths().items()
        for _, name in weighted_paths(key, paths)
        if hub.hub_id(name)
        for source in find_sources(key, name)
        if isinstance(source, HubDataset)
    }

    def fixed(key: str, name: str) -> str:
        if key in config.data.named_paths() or key.endswith(".data"):
            return _fixed_dataset(name) if name in datasets else name
        is_role = has_trait(RunConfig, key, Trait.OR_ROLE) and name.lower() in ROLES
        if is_role or not has_trait(RunConfig, key, Trait.HUB_INPUT) or not hub.hub_id(name.removeprefix("hf://")):
            return name
        return hub.at_revision_of(name, hub.download(name, ["config.json", "tokenizer_config.json"], key))

    return config.with_paths(fixed)


def _fixed_dataset(name: str) -> str:
    try:
        return hub.with_dataset_commit(name)
    except OSError:  # with no Hub to ask, the jobs read the cache, which stays as it is
        return name
