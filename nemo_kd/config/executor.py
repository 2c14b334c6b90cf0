"""The `executor.*` keys, which `launch` takes beside those of a run."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr, field_validator

from nemo_kd.config.schema import RunConfig
from nemo_kd.config.section import Section

# nemo-run puts these into shell commands unquoted.
PLAIN = r"^[\w./:,+@=-]+$"
Word = Annotated[str, Field(pattern=PLAIN)]
_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH|PAT)(_|$)", re.IGNORECASE)
_SSH_KEYS = ("ssh_user", "ssh_port", "ssh_identity")


class ExecutorConfig(Section):
    name: Literal["local", "slurm"] = "local"
    """Where the run goes; `executor=NAME` sets it."""
    env: dict[str, SecretStr | None] = Field(default_factory=dict)
    """Variables for the job: `executor.env.NAME=VALUE`. With `null`, the value is the submitting shell's."""
    account: Word | None = None
    """The Slurm account."""
    partition: Word | None = None
    """The Slurm partition."""
    time: str = "04:00:00"
    """Each job's time limit, as `[DAYS-]HH:MM:SS`."""
    jobs: PositiveInt = 1
    """Jobs to chain, each resuming where the one before stopped."""
    gpus_per_node: NonNegativeInt | None = None
    """Default: one for each device, but none when submitting locally from a machine that has no GPU."""
    sbatch: dict[Word, Word] = Field(default_factory=dict)
    """Further options for sbatch: `executor.sbatch.qos=high`."""
    container_image: str | None = None
    """An image for Pyxis. Default: no container."""
    mounts: list[str] = Field(default_factory=list)
    """Folders for the container, each `PATH` or `HOST_PATH:CONTAINER_PATH`."""
    python: str | None = None
    """The job's interpreter. Default: this one, or `python` in a container or over SSH."""
    job_dir: Word | None = None
    """A folder that all nodes see, for the code, the script and the logs. Default: `$NEMORUN_HOME`."""
    ssh_host: Word | None = None
    """Submit through SSH to this login node. Default: run sbatch here."""
    ssh_user: Word | None = None
    """Default: your user name."""
    ssh_port: PositiveInt | None = None
    """Default: 22."""
    ssh_identity: Word | None = None
    """A private key's file."""

    @field_validator("env", mode="before")
    @classmethod
    def _as_text(cls, env: Any) -> Any:
        if not isinstance(env, dict):
            return env
        return {name: str(value) if isinstance(value, int | float) else value for name, value in env.items()}

    @field_validator("mounts", mode="before")
    @classmethod
    def _one_or_several(cls, mounts: Any) -> Any:
        return [mounts] if isinstance(mounts, str) else mounts

    def variables(self, *, secret: bool) -> dict[str, str]:
        """Those given with a value. A token is known by its name, and is never written to a file."""
        given = {name: value.get_secret_value() for name, value in self.env.items() if value is not None}
        return {name: value for name, value in given.items() if bool(_SECRET.search(name)) == secret}

    @property
    def mount_points(self) -> dict[str, str]:
        """The host's path for each of the container's."""
        parts = (mount.split(":") for mount in self.mounts)
        return {mount[min(1, len(mount) - 1)]: mount[0] for mount in parts}

    def problems(self) -> Iterator[str]:
        changed = [key for key in self.model_dump(exclude_defaults=True) if key not in ("name", "env")]
        if self.name == "local":
            yield from (f"executor.{key} has no effect with executor=local. Use executor=slurm." for key in changed)
        if not re.fullmatch(r"(\d+-)?\d+:[0-5]\d:[0-5]\d", self.time):
            yield f"executor.time={self.time} is not [DAYS-]HH:MM:SS. In a YAML file, put it in quotes."
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                yield f"executor.env has {name!r}, which is not the name of a variable."
        if self.mounts and not self.container_image:
            yield "executor.mounts has no effect without executor.container_image. Remove it, or name an image."
        for mount in self.mounts:
            if "," in mount or not all(path.startswith("/") for path in mount.split(":")[:2]):
                yield f"executor.mounts has {mount}. Pyxis takes absolute paths with no comma."
        if not self.ssh_host:
            yield from (f"executor.{key} needs executor.ssh_host." for key in _SSH_KEYS if key in changed)
            return
        if not (self.job_dir or "").startswith("/"):
            yield "executor.ssh_host needs executor.job_dir: the absolute path of a folder on the cluster."
        for name in self.variables(secret=True):
            yield f"executor.env.{name} can't cross SSH unsaved. Export it in the cluster's shell, and give null here."


class LaunchConfig(RunConfig):
    executor: ExecutorConfig = ExecutorConfig()

    def run(self) -> RunConfig:
        return RunConfig.model_validate(self.model_dump(by_alias=True, exclude={"executor"}))
