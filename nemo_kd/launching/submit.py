"""One nemo-run experiment for a run."""

import dataclasses
import getpass
import logging
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import Any

import nemo_run as run
from invoke.exceptions import UnexpectedExit
from nemo_run.config import get_nemorun_home

from nemo_kd.config.executor import PLAIN, ExecutorConfig, PrepareConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import RunError, UserError
from nemo_kd.files.privacy import OWNER, restrict
from nemo_kd.jobs.train.memory import rank_bytes
from nemo_kd.launching.bundle import PREPARE, script, setup_lines, write_bundle
from nemo_kd.launching.checks import Launch
from nemo_kd.launching.resources import Allocation, for_preparing, for_pruning, for_training

log = logging.getLogger(__name__)
_TITLE, _PRUNING = "nemo_kd", f"{PREPARE}_on_a_gpu"
_SEE_PARTITION = " See executor.prepare.partition."
_POLLS = "poll_estimated_start_time"  # nemo-run does from release 0.9 on, unless it is told not to


class _RefusedAheadError(UserError):
    """Slurm has refused a job that comes before training. Nothing of the chain is left in the queue."""

    def __init__(self, message: str, job: str) -> None:
        super().__init__(message)
        self.job = job


class _PrivatePackager(run.PatternPackager):
    def package(self, path: Path, job_dir: str, name: str) -> str:
        """The bundle holds the config and the variables, so the experiment's folder is closed before it arrives."""
        restrict(Path(job_dir).parent, OWNER)
        restrict(Path(archive := super().package(path, job_dir, name)), OWNER)
        return archive


def submit(launch: Launch) -> None:
    """Wait for a local run; leave a chain of Slurm jobs in the queue. A dry run prints the scripts."""
    executor, placement, dry_run = launch.executor, launch.placement, launch.config.dry_run
    os.environ.update(launch.secrets)  # the job inherits them, through sbatch too
    trainer: dict[str, Any] = {"devices": placement.devices, "num_nodes": placement.num_nodes}
    requests = {}
    if executor.name == "slurm":
        estimate = rank_bytes(launch.plan, placement.world_size) if launch.plan else 0
        training = for_training(launch.config, executor, placement, estimate)
        requests = {f"train_{number}": training for number in range(1, executor.jobs + 1)}
        if training.has_gpus and launch.config.trainer.accelerator == "auto":
            trainer["accelerator"] = "gpu"
    config = launch.config.model_copy(
        update={"trainer": launch.config.trainer.model_copy(update=trainer), "dry_run": False}
    )

    with tempfile.TemporaryDirectory() as bundle:
        write_bundle(Path(bundle), config, launch)
        if requests:
            _queue_chain(launch, config, requests, bundle)
        elif not dry_run:
            _run_here(executor, bundle)
    if dry_run:
        for command in [PREPARE] * (bool(requests) and executor.prepare.enabled) + ["train"]:
            print(f"# {command}.sh\n{script(command, launch)}")
        print("Nothing was submitted.")


def _experiment(executor: ExecutorConfig) -> Any:
    quiet = {"log_level": "WARNING", "clean_mode": True, "enable_goodbye_message": False}
    return run.Experiment(_TITLE, base_dir=_home(executor), skip_status_at_exit=True, **quiet)


def _home(executor: ExecutorConfig) -> str:
    home = str(Path(executor.job_dir).absolute()) if executor.job_dir and not executor.ssh_host else get_nemorun_home()
    if not re.match(PLAIN, home):
        raise UserError(f"nemo-run can't work in {home}. Set NEMORUN_HOME to a path with no spaces or quotes.")
    return home


def _run_here(executor: ExecutorConfig, bundle: str) -> None:
    with _experiment(executor) as experiment:
        experiment.add(run.Script(f"{bundle}/train.sh"), run.LocalExecutor(), name="train", tail_logs=True)
        experiment.run()
        print(f"Started {experiment.jobs[0].handle}. Its log is under {experiment.jobs[0].executor.job_dir}")
    if experiment.jobs[0].state.name != "SUCCEEDED":
        raise RunError(f"The run did not finish. Its log is under {experiment.jobs[0].executor.job_dir}")


def _queue_chain(launch: Launch, config: RunConfig, training: dict[str, Allocation], bundle: str) -> None:
    """A site may take no job with fewer GPUs than a node has. The next job then does that one's work too."""
    prepare = launch.executor.prepare
    ahead = {PREPARE: for_preparing(launch.executor)} if prepare.enabled else {}
    will_prune = prepare.enabled and config.student.prune.requested and not (launch.plan and launch.plan.saved.step)
    if will_prune and config.trainer.accelerator == "gpu" and launch.placement.world_size > 1:
        ahead[_PRUNING] = for_pruning(config, launch.executor)
    while True:
        try:
            _queue(launch, ahead | training, bundle)
            break
        except _RefusedAheadError as error:
            if error.job == PREPARE and prepare != PrepareConfig():
                raise
            del ahead[error.job]
            log.warning("%s\nThe next job will prepare instead.%s", error, _SEE_PARTITION * (error.job == PREPARE))
    if PREPARE in ahead and prepare == PrepareConfig() and training["train_1"].has_gpus:
        log.info(
            "The preparing job asks for no GPU. If this partition leaves such jobs pending, cancel the chain, "
            "and set executor.prepare.partition or executor.prepare.enabled=false."
        )


def _queue(launch: Launch, requests: dict[str, Allocation], bundle: str) -> None:
    executor = launch.executor
    logs = f"{executor.on_host(launch.config.out_dir or '')}/logs"
    with _experiment(executor) as experiment:
        previous: list[str] = []
        for name, request in requests.items():
            slurm, command = _slurm(launch, request, bundle, name == PREPARE), name.partition("_")[0]
            if launch.config.dry_run:  # a real one has its dependency on sbatch's command line
                slurm.dependencies = [f"slurm://{_TITLE}/ID_OF_{job}" for job in previous]
            previous = [experiment.add(run.Script(f"{command}.sh"), slurm, name=name, dependencies=previous)]
            added = experiment.jobs[-1].executor  # a copy, which knows its folder
            added.setup_lines = setup_lines(added, executor, name, logs)
        if launch.config.dry_run:
            experiment.dryrun(log=False, delete_exp_dir=False)
            for job in experiment.jobs:
                text = Path(job.executor.experiment_dir, f"{job.id}_sbatch.sh").read_text(encoding="utf-8")
                print(f"# The job {job.id}. Its log would be {logs}/{job.id}_ID.log\n{text}\n")
        else:
            _send(experiment, logs)


def _send(experiment: Any, logs: str) -> None:
    tunnel, is_withdrawn = experiment.jobs[0].executor.tunnel, False
    try:
        experiment.run(detach=True)
    except UnexpectedExit as error:
        refused = next(job.id for job in experiment.jobs if not job.launched)
        message = f"The job {refused} was not submitted: {error.result.stderr.strip()}"
        if not refused.startswith(PREPARE):
            raise UserError(message) from error
        for number in _queued(experiment).values():
            tunnel.run(f"scancel {number}")
        is_withdrawn = True
        raise _RefusedAheadError(message, refused) from error
    except OSError as error:
        raise UserError(f"The job was not submitted, through {tunnel.key}: {error}") from error
    finally:
        if not is_withdrawn:
            _announce(_queued(experiment), logs)


def _queued(experiment: Any) -> dict[str, str]:
    return {job.id: job.handle.partition("://")[2].split("/")[1] for job in experiment.jobs if job.launched}


def _announce(numbers: dict[str, str], logs: str) -> None:
    for name, number in numbers.items():
        kind = {PREPARE: "the preparing job", _PRUNING: "the pruning job"}.get(name, "job")
        print(f"Submitted {kind} {number}. Its log is {logs}/{name}_{number}.log")
    if numbers:  # from the last, so that none starts when the one before it ends
        print(f"To stop the chain: scancel {' '.join(reversed(numbers.values()))}")


def _slurm(launch: Launch, request: Allocation, bundle: str, prepares: bool) -> Any:
    executor = launch.executor
    # Else NVIDIA's image asks Enroot for a driver, which the node may lack, and the job might take another's GPU.
    no_driver = {"NVIDIA_VISIBLE_DEVICES": "void"} if prepares else {}
    cpus = request.cpus_per_task or request.additional_parameters.get("cpus_per_task")
    polling = {_POLLS: False} if hasattr(run.SlurmExecutor, _POLLS) else {}
    return run.SlurmExecutor(
        **dataclasses.asdict(request),
        account=executor.account,
        job_name_prefix=f"{_run_name(launch.config.out_dir or '')}.",
        signal="USR1@60" if prepares and not re.fullmatch(r"0+:0[0-4]:\d\d", request.time) else None,
        # nemo-run joins these into a command line as they are.
        container_image=executor.container_image and shlex.quote(executor.container_image),
        container_mounts=[shlex.quote(mount if ":" in mount else f"{mount}:{mount}") for mount in executor.mounts],
        container_env=list(dict.fromkeys([*executor.env, *launch.secrets, *no_driver])),
        env_vars=no_driver,
        # The first task may outlast the others by over a minute. Some releases of srun don't inherit the CPUs.
        srun_args=["--wait=0", *[f"--cpus-per-task={cpus}"] * bool(cpus)],
        dependency_type="afterany",  # a job that was pre-empted or timed out is continued too
        packager=_PrivatePackager(include_pattern=f"{bundle}/*", relative_path=bundle),
        tunnel=_tunnel(executor),
        **polling,
    )


def _run_name(out_dir: str) -> str:
    """A sweep's jobs lie in folders that are only numbered."""
    path = Path(out_dir)
    name = f"{path.parent.name}.{path.name}" if path.name.isdecimal() else path.name
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:64]


def _tunnel(executor: ExecutorConfig) -> Any:
    if not executor.ssh_host:
        return run.LocalTunnel(job_dir=f"{_home(executor)}/experiments")
    return run.SSHTunnel(
        host=executor.ssh_host,
        user=executor.ssh_user or getpass.getuser(),
        port=executor.ssh_port,
        identity=executor.ssh_identity,
        job_dir=executor.job_dir,
    )
