"""Filling this rank's chunks of a model from a checkpoint."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

from nemo_kd import checkpoints
from nemo_kd.checkpoints.quantizers import modelopt_state
from nemo_kd.errors import refuse
from nemo_kd.files.cache import default_cache_dir
from nemo_kd.modeling.quantizing import has_halves_apart, restore_quantizers, with_halves_apart
from nemo_kd.modeling.spec import ModelChunk, PathLike
from nemo_kd.portable.transfers import gathered

_UNFUSED_NORM = re.compile(r"(.*\.(final|q|k)_(layer)?norm)\.weight")


@dataclass(frozen=True)
class Checked:
    """A NeMo 2 checkpoint whose pickles have been found harmless. The supervisor checks, so that no rank has to."""

    folder: Path

    @cached_property
    def is_quantized(self) -> bool:
        return bool(modelopt_state(self.folder / "weights"))

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__


def checked(name: PathLike) -> Checked:
    """A NeMo 2 checkpoint as it is, since with the user's own config it needs no context. Others are converted."""
    if isinstance(name, Checked):
        return name
    folder = Path(os.fspath(name).removeprefix("nemo://"))
    if not (folder / "weights/.metadata").is_file():
        return Checked(checkpoints.sharded_weights(checkpoints.open_model(os.fspath(name)), default_cache_dir()))
    checkpoints.check_pickles(folder / "weights")
    return Checked(folder)


def load_weights(chunks: list[ModelChunk], source: Checked, name: object, strategy: Any) -> None:
    """All chunks load together, as Megatron checks that each tensor is read whole."""
    folder = source.folder
    stored = {key for key in dist_checkpointing.load_tensors_metadata(str(folder / "weights")) if _is_weight(key)}
    prefix = next(start for start in ("module.module.", "module.", "") if all(key.startswith(start) for key in stored))
    restore_quantizers(chunks, folder / "weights", prefix)
    metadata = strategy.unwrapped_checkpoint_io.load_content_metadata(folder)
    wanted = {
        f"chunk_{index}": {
            key: shard
            for key, shard in chunk.sharded_state_dict(prefix=prefix, metadata=metadata).items()
            if not isinstance(shard, ShardedObject)  # `_extra_state`, which only some writers store
        }
        for index, chunk in enumerate(chunks)
    }
    if source.is_quantized and has_halves_apart(folder / "weights", chunks[0].config):
        wanted = {key: with_halves_apart(shards, chunks[0].config) for key, shards in wanted.items()}
    ranks = gathered({key for shards in wanted.values() for key in _stored_keys(shards)})
    needed = set().union(*ranks)
    refuse(
        [f"{name} lacks the tensor {key}, which the model needs." for key in sorted(needed - stored)]
        + [f"{name} holds the tensor {key}, which the model has no place for." for key in sorted(stored - needed)]
    )

    loaded = strategy.checkpoint_io.load_checkpoint(folder, wanted, strict=True)
    for chunk, key in zip(chunks, wanted, strict=True):
        state = {name.removeprefix(prefix): tensor for name, tensor in loaded.get(key, {}).items()}
        chunk.load_state_dict(state, strict=False)


def _stored_keys(shards: dict[str, Any]) -> set[str]:
    """A factory may store its tensor in parts, under keys of their own."""
    parts = {key: shard.build() if isinstance(shard, ShardedTensorFactory) else shard for key, shard in shards.items()}
    return {shard.key for shard in nested_values(parts)}


def _is_weight(key: str) -> bool:
    return not key.startswith("optimizer.") and not re.search(
        r"kd_projections|\.lora\.|_extra_state|_loss_modules\.", key
    )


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
