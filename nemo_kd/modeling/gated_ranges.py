"""The quantization ranges of a gated MLP, in checkpoints.

A rank holds [gate; up] rows. ModelOpt means to store the two halves apart, as Megatron does the weight, but its
pattern never matches. Its ranges then belong to the wrong rows at any other tensor-parallel size.
"""

import re
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory

from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import Files
from nemo_kd.errors import UserError

_RANGES = re.compile(r"(.*linear_fc1\.weight)_quantizer\.(\d+\.)?_amax")


def with_halves_apart(shards: dict[str, Any], config: Any) -> dict[str, Any]:
    def by_row(key: str, shard: Any) -> bool:
        # An odd number is one range for all rows, or blocks of rows that only a single rank can have.
        return bool(_RANGES.fullmatch(key)) and isinstance(shard, ShardedTensor) and shard.local_shape[0] % 2 == 0

    apart = [key for key, shard in shards.items() if config.gated_linear_unit and by_row(key, shard)]
    return shards | {key: apply_swiglu_sharded_factory(shards[key], ()) for key in apart}


def has_halves_apart(weights: Path, config: Any) -> bool:
    """False for what ModelOpt itself saved from as many ranks as there are now, which loads as it was saved."""
    tensors, _ = read_chunked(Files.of(weights))
    for key, ranges in tensors.items():
        if config.gated_linear_unit and (match := _RANGES.fullmatch(key)) and ranges.shape[0] > 1:
            ranks = len(tensors[match[1]].chunks) // 2
            if ranks > 1 and len(ranges.chunks) == ranks:
                if ranks != config.tensor_model_parallel_size:
                    raise UserError(f"ModelOpt saved {weights.parent} so that it loads only at parallel.tp={ranks}.")
                return False
    return True
