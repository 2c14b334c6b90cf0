"""One nemo-run experiment for a run."""

import getpass
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import nemo_run as run
from invoke.exceptions import UnexpectedExit
from nemo_run.config import get_nemorun_home

from nemo_kd.config.executor import PLAIN, ExecutorConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import RunError, UserError
from nemo_kd.launching.bundle import SCRIPT, script, write_bundle
from nemo_kd.runs.placement import Placement
from nemo_kd.runs.plan import uses_gpu

log = logging.getLogger(__name__)
_TITLE = "nemo_kd"


def submit(config: RunConfig, executor: ExecutorConfig, placement: Placement) -> None:
    """Wait for a local run; leave a Slurm job in the queue. A dry run prints the scripts."""
    home = str(Path(executor.job_dir).absolute()) if executor.job_dir and not executor.ssh_host else get_nemorun_home()
    if not re.match(PLAIN, home):
        raise UserError(f"nemo-run can't work in {home}. Set NEMORUN_HOME to a path with no spaces or quotes.")
    gpus = _gpus(config, executor, placement) if executor.name == "slurm" else None
    trainer = {"devices": placement.devices, "num_nodes": placement.num_nodes}
    trainer |= {"accelerator": "gpu"} if gpus and config.trainer.accelerator == "auto" else {}  # type: ignore[dict-item]
    job = config.model_copy(update={"trainer": config.trainer.model_copy(update=trainer), "dry_run": False})
    os.environ.update(executor.variables(secret=True))  # the job inherits them, through sbatch too

    with tempfile.TemporaryDirectory() as bundle:
        write_bundle(Path(bundle), job, executor)
        quiet = {"log_level": "WARNING", "clean_mode": True, "enable_goodbye_message": False}
        with run.Experiment(_TITLE, base_dir=home, skip_status_at_exit=True, **quiet) as experiment:
            if executor.name == "slurm":
                _queue(experiment, _slurm(executor, placement, gpus, bundle, home), executor.jobs, config.dry_run)
            elif not config.dry_run:
                experiment.add(run.Script(f"{bundle}/{SCRIPT}"), run.LocalExecutor(), name="train", tail_logs=True)
                experiment.run()
                print(f"Started {experiment.jobs[0].handle}. Its log is under {experiment.jobs[0].executor.job_dir}")
    if config.dry_run:
        print(f"# {SCRIPT}\n{script(executor)}\nNothing was submitted.")
    elif executor.name == "local" and experiment.jobs[0].state.name != "SUCCEEDED":
        raise RunError(f"The run did not finish. Its log is under {experiment.jobs[0].executor.job_dir}")


def _gpus(config: RunConfig, executor: ExecutorConfig, placement: Placement) -> int | None:
    if executor.gpus_per_node is not None:
        return executor.gpus_per_node or None
    accelerator = config.trainer.accelerator
    if accelerator == "gpu" or uses_gpu(config) or (accelerator == "auto" and executor.ssh_host):
        return placement.devices
    if accelerator == "auto":
        log.warning("This machine has no GPU, so the job asks for none. For GPUs, add trainer.accelerator=gpu.")
    return None


def _slurm(executor: ExecutorConfig, placement: Placement, gpus: int | None, bundle: str, home: str) -> Any:
    tunnel = run.LocalTunnel(job_dir=f"{home}/experiments")
    if executor.ssh_host:
        tunnel = run.SSHTunnel(
            host=executor.ssh_host,
            user=executor.ssh_user or getpass.getuser(),
            port=executor.ssh_port,
            identity=executor.ssh_identity,
            job_dir=executor.job_dir,
        )
    return run.SlurmExecutor(
        account=executor.account,
        partition=executor.partition,
        time=executor.time,
        job_name_prefix=f"{_TITLE}.",
        nodes=placement.num_nodes,
        ntasks_per_node=placement.devices,
        gpus_per_node=gpus,
        additional_parameters={key.replace("-", "_"): value for key, value in executor.sbatch.items()},
        container_image=executor.container_image,
        container_mounts=[mount if ":" in mount else f"{mount}:{mount}" for mount in executor.mounts],
        container_env=list(executor.env),
        srun_args=["--wait=0"],  # the first task exports after the others have ended, and may take over a minute
        dependency_type="afterany",  # a job that was pre-empted or timed out is continued too
        poll_estimated_start_time=False,
        packager=run.PatternPackager(include_pattern=f"{bundle}/*", relative_path=bundle),
        tunnel=tunnel,
    )


def _queue(experiment: Any, slurm: Any, jobs: int, dry_run: bool) -> None:
    previous: list[str] = []
    for index in range(jobs):
        previous = [experiment.add(run.Script(SCRIPT), slurm, name=f"train_{index + 1}", dependencies=previous)]
    if dry_run:
        experiment.dryrun(log=False, delete_exp_dir=False)
        first = experiment.jobs[0].executor
        print(Path(first.experiment_dir, f"{first.job_name}_sbatch.sh").read_text(encoding="utf-8"), end="\n\n")
        return
    try:
        experiment.run(detach=True)
    except UnexpectedExit as error:
        raise UserError(f"The job was not submitted: {error.result.stderr.strip()}") from error
    except OSError as error:
        raise UserError(f"The job was not submitted, through {slurm.tunnel.key}: {error}") from error
    finally:
        for job in (job for job in experiment.jobs if job.launched):
            number = job.handle.partition("://")[2].split("/")[1]
            folder = f"{job.executor.tunnel.job_dir}/{job.id}"
            print(f"Submitted job {number}. Its log is {folder}/log-{_TITLE}.{job.id}_{number}_0.out")
