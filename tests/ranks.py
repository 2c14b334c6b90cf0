"""Runs a test's function on real ranks: on NCCL if there are enough GPUs, else on gloo."""

import tempfile
from pathlib import Path

import torch

from nemo_kd.planning.devices import PRELOAD
from nemo_kd.portable.startup import start_writer_queue
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.ranks import Ranks


def run_ranks(function, world_size, *args, join=True, on_gpu=True):
    """Each rank's `function(*args)`. With `join`, the process group is ready, and Megatron's are left to the test."""
    with tempfile.TemporaryDirectory() as logs:
        ranks = Ranks(
            Placement.alone(world_size),
            Path(logs),
            on_gpu=on_gpu and torch.cuda.device_count() >= world_size,
            preload=PRELOAD,
        )
        return ranks.run(_on_rank, function, args, join)


def _on_rank(rank, function, args, join):
    from nemo_kd import portable

    portable.install()
    start_writer_queue()
    store = rank.store()
    if not join:
        return function(store, *args)
    torch.cuda.set_device(rank.index)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank.index, world_size=rank.placement.world_size)
    return function(*args)
