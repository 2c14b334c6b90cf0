"""What each job asks Slurm for: the keys' values, or defaults that fit the partition's nodes."""

import logging
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from nemo_kd.config.executor import ExecutorConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.planning.devices import uses_gpu
from nemo_kd.processes.placement import Placement

log = logging.getLogger(__name__)
_CPUS_PER_RANK, _CPUS_TO_PREPARE = 8, 32
_MB_PER_GPU = _MB_TO_PREPARE = 64 * 1024  # a rank holds its share of a checkpoint in host memory while it saves
_OF_TRAINING_ALONE = re.compile(r"gpu|gres|cpus|mem|nodes|ntasks|exclusive|signal")
_GPUS_IN_GRES = re.compile(r"\b(gpu(?::[^:,(]+)?:)(\d+)(?=[,(]|$)")


@dataclass(frozen=True)
class Node:
    cpus: int
    megabytes: int
    gpus: int


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """By the names of nemo-run's `SlurmExecutor`."""

    partition: str | None
    time: str
    nodes: int = 1
    ntasks_per_node: int = 1
    gpus_per_node: int | None = None
    cpus_per_task: int | None
    mem: str | None
    additional_parameters: dict[str, str]

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpus_per_node) or _names_gpus(self.additional_parameters)


def for_training(config: RunConfig, executor: ExecutorConfig, placement: Placement, rank_bytes: float) -> Allocation:
    """`rank_bytes` is the plan's estimate, which a rank on a CPU needs in host memory."""
    sbatch, ranks = _spelled_alike(executor.sbatch), placement.devices
    nodes = _nodes(executor, sbatch.get("partition", executor.partition))
    gpus = _gpus(config, executor, nodes, ranks)
    asked_otherwise = _names_gpus(sbatch)
    megabytes = ranks * (_MB_PER_GPU if gpus or asked_otherwise else max(int(2 * rank_bytes / 2**20), 2**13) + 2**13)
    # No more of a node than the job's share of its GPUs, so that the others can still be used.
    shares = [(node, gpus / node.gpus if gpus else 1) for node in nodes if node.gpus >= gpus]
    cpus, mem = _fitted(_CPUS_PER_RANK, megabytes, ranks, shares, sbatch)
    return Allocation(
        partition=executor.partition,
        time=executor.time,
        nodes=placement.num_nodes,
        ntasks_per_node=ranks,
        gpus_per_node=executor.gpus_per_node or None if asked_otherwise else gpus or None,
        cpus_per_task=executor.cpus_per_task or cpus,
        mem=executor.mem or mem,
        additional_parameters=sbatch,
    )


def for_preparing(executor: ExecutorConfig) -> Allocation:
    own = executor.prepare
    shared = _spelled_alike(executor.sbatch)
    partition = own.partition or shared.get("partition", executor.partition)
    sbatch = {key: value for key, value in shared.items() if not _OF_TRAINING_ALONE.search(key) and key != "partition"}
    sbatch |= _spelled_alike(own.sbatch)
    shares = [(node, 1 / 2 if node.gpus else 1) for node in _nodes(executor, partition)]
    cpus, mem = _fitted(_CPUS_TO_PREPARE, _MB_TO_PREPARE, 1, shares, sbatch)
    time, cpus, mem = own.time or executor.time, own.cpus or cpus, own.mem or mem
    return Allocation(partition=partition, time=time, cpus_per_task=cpus, mem=mem, additional_parameters=sbatch)


def for_pruning(config: RunConfig, executor: ExecutorConfig) -> Allocation:
    """One GPU of the kind that training asks for."""
    given = _spelled_alike(executor.sbatch)
    sbatch = {key: value for key, value in given.items() if not _OF_TRAINING_ALONE.search(key)}
    sbatch |= {key: re.sub(r"\b\d+$", "1", value) for key, value in given.items() if key.startswith("gpus")}
    sbatch |= {"gres": _GPUS_IN_GRES.sub(r"\g<1>1", given["gres"])} if "gres" in given else {}
    own, gpus = executor.prepare, 0 if executor.gpus_per_node == 0 else None
    changes = {"sbatch": sbatch, "gpus_per_node": gpus, "mem": own.mem, "time": own.time or executor.time}
    alone = executor.model_copy(update=changes)
    return for_training(config, alone, Placement.alone(1), rank_bytes=0)


def _names_gpus(sbatch: dict[str, str]) -> bool:
    return any("gpu" in f"{key}{value}" for key, value in sbatch.items() if key.startswith(("gpus", "gres")))


def _spelled_alike(options: dict[str, str]) -> dict[str, str]:
    return {key.replace("-", "_"): value for key, value in options.items()}


def _gpus(config: RunConfig, executor: ExecutorConfig, nodes: list[Node], ranks: int) -> int:
    trainer = config.trainer
    if executor.gpus_per_node is not None or trainer.accelerator == "cpu":
        return executor.gpus_per_node or 0
    if trainer.accelerator == "gpu" or trainer.device_memory_gb:
        return ranks
    if any(node.gpus for node in nodes) if nodes else executor.ssh_host or uses_gpu(config):
        return ranks
    log.warning("No GPU was found in the partition, so the job asks for none. For GPUs, add trainer.accelerator=gpu.")
    return 0


def _fitted(
    cpus: int, megabytes: int, tasks: int, shares: list[tuple[Node, float]], sbatch: dict[str, str]
) -> tuple[int | None, str | None]:
    """CPUs for each task and memory for each node, cut to the smallest node. `sbatch` may have settled either."""
    cpus = max(min([cpus, *(int(node.cpus * share / tasks) for node, share in shares)]), 1)
    megabytes = min([megabytes, *(int(0.9 * node.megabytes * share) for node, share in shares)])
    # A site that doesn't count memory gives its nodes 1 MB.
    has_memory = megabytes > 0 and not any(key.startswith("mem") and key != "mem_bind" for key in sbatch)
    return None if any(key.startswith("cpus") for key in sbatch) else cpus, f"{megabytes}M" if has_memory else None


def _nodes(executor: ExecutorConfig, partition: str | None) -> list[Node]:
    """Each kind of node in the partition; none if Slurm can't be asked from here."""
    if executor.ssh_host or not shutil.which("sinfo"):
        return []
    partition = partition or os.environ.get("SBATCH_PARTITION")
    query = ["sinfo", "--noheader", "--exact", "--format=%P|%c|%m|%G", *[f"--partition={partition}"] * bool(partition)]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except subprocess.SubprocessError:
        return []
    return [
        Node(int(cpus), int(megabytes), sum(int(count) for _, count in _GPUS_IN_GRES.findall(resources)))
        for name, cpus, megabytes, resources in re.findall(r"^(\S+)\|(\d+)\+?\|(\d+)\+?\|(\S*)", answer, re.M)
        if partition or name.endswith("*")
    ]
