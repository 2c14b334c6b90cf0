"""Which of a job's ranks this process starts, and how they find the others."""

import math
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from nemo_kd.errors import UserError

END_CHAIN = "NEMO_KD_END_CHAIN"
"""A variable that names a file. A job creates it to have the jobs that are queued behind it cancelled."""

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Task:
    """This process, as one of several that `torchrun` or `srun` has started."""

    launcher: str
    index: int
    count: int
    nodes: int | None  # if the launcher says
    host: str  # where they meet
    port: int

    def ranks(self, world_size: int) -> range:
        each = world_size // self.count
        return range(self.index * each, (self.index + 1) * each)


@dataclass(frozen=True, kw_only=True)
class Placement:
    devices: int  # ranks on each node
    num_nodes: int = 1
    ranks: range  # those that this process starts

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

    def environment(self, rank: int) -> dict[str, str]:
        """What `torchrun` would set."""
        node, local_rank = divmod(rank, self.devices)
        numbers = {"RANK": rank, "WORLD_SIZE": self.world_size, "GROUP_RANK": node}
        numbers |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": self.devices}
        return {name: str(number) for name, number in numbers.items()}


def find_task() -> Task | None:
    """`None` if this process is the whole job."""
    env = os.environ
    in_step = (env.get("SLURM_PROCID"), env.get("SLURM_STEP_NUM_TASKS"))
    index, count = (env["RANK"], env["WORLD_SIZE"]) if "RANK" in env and "WORLD_SIZE" in env else in_step
    if index is None or count is None or int(count) == 1:
        return None
    # Pyxis copies Slurm's numbers into RANK and WORLD_SIZE, but only torchrun sets LOCAL_WORLD_SIZE.
    if "LOCAL_WORLD_SIZE" in env:
        launcher, nodes = "torchrun", int(count) // int(env["LOCAL_WORLD_SIZE"])
    elif (index, count) == in_step:
        launcher, nodes = "srun", int(env["SLURM_STEP_NUM_NODES"])
    else:
        launcher, nodes = "The launcher", None
    if not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")) and "SLURM_JOB_ID" not in env:
        raise UserError("RANK and WORLD_SIZE are set, but MASTER_ADDR and MASTER_PORT are not. Set all or none.")
    host = LOOPBACK if (launcher, nodes) == ("srun", 1) else env.get("MASTER_ADDR") or _first_slurm_node()
    port = int(env.get("MASTER_PORT") or 15000 + int(env["SLURM_JOB_ID"]) % 10000)
    return Task(launcher=launcher, index=int(index), count=int(count), nodes=nodes, host=host, port=port)


def _first_slurm_node() -> str:
    """The first of "gpu[03-07,09],other", read here because containers have no scontrol."""
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])+", os.environ.get("SLURM_STEP_NODELIST", ""))
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0]) if first else LOOPBACK


def find_placement(devices: int | None, num_nodes: int | None, least: int) -> Placement:
    """From `trainer.devices` and `trainer.num_nodes`, and from the launcher if one started this process."""
    if (task := find_task()) is None:
        if (num_nodes or 1) > 1:
            raise UserError(f"trainer.num_nodes={num_nodes} needs a launcher: use `nemo-kd launch`, srun or torchrun.")
        return Placement.alone(devices or least)
    nodes = task.nodes or num_nodes or task.count // (devices or task.count) or task.count
    devices = devices or max(task.count // nodes, 1)
    if (num_nodes or nodes) != nodes or task.count not in (nodes, nodes * devices):
        raise UserError(
            f"{task.launcher} started {task.count} task(s) on {nodes} node(s), but "
            f"trainer.num_nodes={num_nodes or nodes} and trainer.devices={devices}. Start one task for each device or "
            "for each node, or leave these keys out."
        )
    return Placement(devices=devices, num_nodes=nodes, ranks=task.ranks(nodes * devices))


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
