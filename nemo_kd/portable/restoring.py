"""Loading weights and optimizer states, on any device and with either kind of layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedObject
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.optimizer import DistributedOptimizer
from nemo.lightning.io.pl import MegatronCheckpointIO
from nemo.lightning.megatron_parallel import MegatronParallel
from torch.distributed.checkpoint import FileSystemReader


def install() -> None:
    # In fp32 the master weights are views of the parameters, and resuming writes to them under autograd's eyes.
    DistributedOptimizer.load_state_dict = torch.no_grad()(DistributedOptimizer.load_state_dict)
    MegatronParallel.init_ddp = _synchronized(MegatronParallel.init_ddp)
    MegatronCheckpointIO.load_checkpoint = _without_absent_extra_states(MegatronCheckpointIO.load_checkpoint)


def _synchronized(init_ddp: Callable[[Any], None]) -> Callable[[Any], None]:
    """NeMo copies the weights into Megatron's buffers on a side stream, and neither stream waits for the other.

    So the copy could overtake the loading of the weights, and the optimizer's master weights could overtake the copy.
    """

    @functools.wraps(init_ddp)
    def run(self: Any) -> None:
        torch.cuda.synchronize()
        init_ddp(self)
        torch.cuda.synchronize()

    return run


def _without_absent_extra_states(load: Callable[..., Any]) -> Callable[..., Any]:
    """Which modules have an `_extra_state` depends on the layers. One that was never saved has nothing to restore."""

    def is_extra_state(shard: object) -> bool:
        return isinstance(shard, ShardedObject) and shard.key.endswith("_extra_state")

    @functools.wraps(load)
    def run(self: Any, path: Any, sharded_state_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = self._preprocess_checkpoint_load_path(path)
        if any(map(is_extra_state, nested_values(sharded_state_dict or {}))) and (folder / ".metadata").is_file():
            stored = FileSystemReader(folder).read_metadata().state_dict_metadata
            _, sharded_state_dict = extract_matching_values(
                sharded_state_dict, lambda shard: is_extra_state(shard) and shard.unique_key not in stored
            )
        return load(self, path, sharded_state_dict, *args, **kwargs)

    return run
