"""What lets Transformer Engine's layers load a checkpoint that torch's layers have saved."""

import re
from typing import Any

from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import nested_values

_UNFUSED_NORM = re.compile(r"(.*\.(final|q|k)_(layer)?norm)\.weight")


def norm_extra_states(sharded_state: dict[str, Any]) -> dict[str, ShardedObject]:
    """An empty `_extra_state` for each norm that lacks one. Stock NeMo refuses a checkpoint without the engine's."""
    shards = list(nested_values(sharded_state))
    present = {shard.key for shard in shards if isinstance(shard, ShardedObject)}
    states = []
    for shard in (shard for shard in shards if isinstance(shard, ShardedTensor)):
        if (norm := _UNFUSED_NORM.fullmatch(shard.key)) and (key := f"{norm[1]}._extra_state") not in present:
            layers = slice(shard.prepend_axis_num)
            shape, offset = shard.global_shape[layers] or (1,), shard.global_offset[layers] or (0,)
            states.append(ShardedObject(key, None, shape, offset, shard.replica_id))
    return {state.unique_key: state for state in states}
