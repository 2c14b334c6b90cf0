"""The `executor.*` keys, which `launch` takes beside those of a run."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr, field_validator

from nemo_kd.config.keys import ONE_OR_MORE, Section
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, invalid, unused

# nemo-run puts these into shell commands unquoted.
PLAIN = r"^[\w./:,+@=-]+$"
Word = Annotated[str, Field(pattern=PLAIN)]
MemorySize = Annotated[str, Field(pattern=r"^\d+[KMGTkmgt]?[Bb]?$")]
_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH|PAT)(_|$)", re.IGNORECASE)
_SSH_KEYS = ("ssh_user", "ssh_port", "ssh_identity")


class PrepareConfig(Section):
    enabled: bool = True
    """Begin with a CPU job that downloads, tokenizes and converts, and one with a single GPU that prunes."""
    partition: Word | None = None
    """The CPU job's partition. Default: `executor.partition`."""
    time: str | None = None
    """Either job's time limit. Default: `executor.time`."""
    cpus: PositiveInt | None = None
    """The CPU job's CPUs. Default: 32, or what a node can spare."""
    mem: MemorySize | None = None
    """Either job's memory. Default: 64G, or what a node can spare."""
    sbatch: dict[Word, Word] = Field(default_factory=dict)
    """The CPU job's options for sbatch, over those of `executor.sbatch` that don't concern GPUs or size."""

    def problems(self) -> Iterator[Problem]:
        for key in self.model_dump(exclude_defaults=True, exclude={"enabled"}) if not self.enabled else ():
            yield unused(f"executor.prepare.{key}", "with executor.prepare.enabled=false. Remove one.")


class ExecutorConfig(Section):
    name: Literal["local", "slurm"] = "local"
    """Where the run goes; `executor=NAME` sets it."""
    env: dict[str, SecretStr | None] = Field(default_factory=dict)
    """Variables for the job, never shown: `executor.env.NAME=VALUE`. With `null`, the submitting shell gives it."""
    account: Word | None = None
    """The Slurm account."""
    partition: Word | None = None
    """The Slurm partition."""
    time: str = "04:00:00"
    """Each job's time limit, as `[DAYS-]HH:MM:SS`."""
    jobs: PositiveInt = 1
    """Jobs to chain, each resuming where the one before stopped."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs on each node. Default: one for each device, if the partition has any or the run is meant for GPUs."""
    cpus_per_task: PositiveInt | None = None
    """CPUs for each device. Default: 8, or the device's share of a node if that is less."""
    mem: MemorySize | None = None
    """Host memory on each node, such as `500G`. Default: 64G for each GPU, or their share of a node if that is less."""
    prepare: PrepareConfig = PrepareConfig()
    sbatch: dict[Word, Word] = Field(default_factory=dict)
    """Further options for sbatch: `executor.sbatch.qos=high`."""
    container_image: str | None = None
    """An image for Pyxis. Default: no container."""
    mounts: Annotated[list[str], ONE_OR_MORE] = Field(default_factory=list)
    """Folders for the container, each `PATH` or `HOST_PATH:CONTAINER_PATH`."""
    python: str | None = None
    """The job's interpreter. Default: this one, or `python` in a container or over SSH."""
    job_dir: Word | None = None
    """A folder that all nodes see, for the code, the script and the logs. Default: `$NEMORUN_HOME`."""
    ssh_host: Word | None = None
    """Submit through SSH to this login node. Default: run sbatch here."""
    ssh_user: Word | None = None
    """The user on that node. Default: your user name."""
    ssh_port: PositiveInt | None = None
    """The port of that node. Default: 22."""
    ssh_identity: Word | None = None
    """A private key's file."""

    @field_validator("env", mode="before")
    @classmethod
    def _as_text(cls, env: Any) -> Any:
        if not isinstance(env, dict):
            return env
        return {name: str(value) if isinstance(value, int | float) else value for name, value in env.items()}

    def variables(self, *, secret: bool) -> dict[str, str]:
        """Those given with a value. Any may hold a password, and one that is named like a token goes into no file."""
        given = {name: value.get_secret_value() for name, value in self.env.items() if value is not None}
        return {name: value for name, value in given.items() if bool(_SECRET.search(name)) == secret}

    def is_mounted(self, path: str) -> bool:
        return _moved(path, self._mount_points) is not None

    def on_host(self, path: str) -> str:
        """Where a path of the job's lies outside its container."""
        return _moved(path, self._mount_points) or path

    def in_container(self, path: str) -> str | None:
        return _moved(path, {host: container for container, host in self._mount_points.items()})

    @property
    def _mount_points(self) -> dict[str, str]:
        """The host's path for each of the container's."""
        parts = (mount.split(":") for mount in self.mounts)
        return {mount[min(1, len(mount) - 1)]: mount[0] for mount in parts}

    def problems(self) -> Iterator[Problem]:
        changed = [key for key in self.model_dump(exclude_defaults=True) if key not in ("name", "env")]
        if self.name == "local":
            yield from (unused(f"executor.{key}", "with executor=local. Use executor=slurm.") for key in changed)
        for key, time in (("time", self.time), ("prepare.time", self.prepare.time)):
            if time is not None and not re.fullmatch(r"(\d+-)?\d+:[0-5]\d:[0-5]\d", time):
                yield invalid(f"executor.{key}", time, "is not [DAYS-]HH:MM:SS. In a YAML file, put it in quotes.")
        for key, start in (("cpus_per_task", "cpus"), ("mem", "mem")):
            if getattr(self, key) and (other := next((name for name in self.sbatch if name.startswith(start)), None)):
                yield self.invalid(f"executor.{key}", f"and executor.sbatch.{other} ask for the same thing.")
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                yield invalid("executor.env", name, "is not the name of a variable.")
        if self.mounts and not self.container_image:
            yield unused("executor.mounts", "without executor.container_image. Remove it, or name an image.")
        for mount in self.mounts:
            if "," in mount or not all(path.startswith("/") for path in mount.split(":")[:2]):
                yield invalid("executor.mounts", mount, "won't do: Pyxis takes absolute paths with no comma.")
        if not self.ssh_host:
            yield from (unused(f"executor.{key}", "without executor.ssh_host.") for key in _SSH_KEYS if key in changed)
            return
        if not (self.job_dir or "").startswith("/"):
            yield self.invalid("executor.ssh_host", "needs executor.job_dir: an absolute path on the cluster.")
        for name in self.variables(secret=True):
            text = f"executor.env.{name} can't cross SSH unsaved. Export it in the cluster's shell, and give null here."
            yield Problem("executor.env", "invalid", text)


def _moved(path: str, folders: dict[str, str]) -> str | None:
    """The path with the innermost of the folders that holds it replaced."""
    for old in sorted(folders, key=len, reverse=True):
        if PurePosixPath(path).is_relative_to(old):
            return str(folders[old] / PurePosixPath(path).relative_to(old))
    return None


class LaunchConfig(RunConfig):
    executor: ExecutorConfig = ExecutorConfig()

    def run(self) -> RunConfig:
        return RunConfig.model_validate(self.model_dump(by_alias=True, exclude={"executor"}))
