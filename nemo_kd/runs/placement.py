"""Which of a job's ranks this process starts, and how they find the others."""

import math
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field

from nemo_kd.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Placement:
    devices: int  # ranks on each node
    num_nodes: int = 1
    ranks: range  # those that this process starts
    address: dict[str, str] = field(default_factory=dict)  # empty if it starts them all

    @classmethod
    def alone(cls, devices: int) -> "Placement":
        return cls(devices=devices, ranks=range(devices))

    @classmethod
    def planned(cls, devices: int | None, num_nodes: int | None, least: int) -> "Placement":
        """The job that the config describes, with at least `least` ranks unless it says otherwise."""
        devices = devices or math.ceil(least / (num_nodes or 1))
        return cls(devices=devices, num_nodes=num_nodes or 1, ranks=range(devices))

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes to the run's folder."""
        return 0 in self.ranks

    def environment(self, rank: int) -> dict[str, str]:
        """What `torchrun` would set."""
        node, local_rank = divmod(rank, self.devices)
        numbers = {"RANK": rank, "WORLD_SIZE": self.world_size, "GROUP_RANK": node}
        numbers |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": self.devices}
        return {name: str(number) for name, number in numbers.items()} | self.address


def find_placement(devices: int | None, num_nodes: int | None, least: int) -> Placement:
    """From `trainer.devices` and `trainer.num_nodes`, and from `torchrun` or `srun` if one started this process."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        launcher, task, tasks = "torchrun", int(env["RANK"]), int(env["WORLD_SIZE"])
        nodes = tasks // int(env.get("LOCAL_WORLD_SIZE", devices or tasks))
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        launcher, task, tasks = "srun", int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        nodes = int(env["SLURM_STEP_NUM_NODES"])
    elif (num_nodes or 1) > 1:
        raise UserError(f"trainer.num_nodes={num_nodes} needs a launcher: use `nemo-kd launch`, srun or torchrun.")
    else:
        return Placement.alone(devices or least)

    devices = devices or tasks // nodes
    if (num_nodes or nodes) != nodes or tasks not in (nodes, nodes * devices):
        raise UserError(
            f"{launcher} started {tasks} task(s) on {nodes} node(s), but trainer.num_nodes={num_nodes or nodes} and "
            f"trainer.devices={devices}. Start one task for each device or for each node, or leave these keys out."
        )
    each = nodes * devices // tasks
    address = {} if "MASTER_ADDR" in env and "MASTER_PORT" in env else _slurm_address(nodes)
    address = {name: env.get(name) or address[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    return Placement(devices=devices, num_nodes=nodes, ranks=range(task * each, (task + 1) * each), address=address)


def _slurm_address(nodes: int) -> dict[str, str]:
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("RANK and WORLD_SIZE are set, but MASTER_ADDR and MASTER_PORT are not. Set all or none.")
    # The first of "gpu[03-07,09],other", read here because containers have no scontrol.
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])+", os.environ.get("SLURM_STEP_NODELIST", "localhost"))
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0]) if first and nodes > 1 else "127.0.0.1"
    return {"MASTER_ADDR": host, "MASTER_PORT": str(15000 + int(os.environ["SLURM_JOB_ID"]) % 10000)}


def slurm_time_limit() -> tuple[float, float] | None:
    """When the Slurm job around this process started and when it ends, or `None` if there is no limit."""
    env = os.environ
    if "SLURM_JOB_START_TIME" in env and "SLURM_JOB_END_TIME" in env:
        return float(env["SLURM_JOB_START_TIME"]), float(env["SLURM_JOB_END_TIME"])
    if "SLURM_JOB_ID" not in env or not shutil.which("squeue"):
        return None
    # Slurm before 23.02 doesn't set those.
    query = ["squeue", "--noheader", "--jobs", env["SLURM_JOB_ID"], "--format", "%S %e"]
    answer = subprocess.run(query, capture_output=True, text=True, env=env | {"SLURM_TIME_FORMAT": "%s"}, check=False)
    times = answer.stdout.split()
    return (float(times[0]), float(times[1])) if len(times) == 2 and all(map(str.isdigit, times)) else None
