"""Filling this rank's chunks of a model from a checkpoint."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensorFactory
from nemo.collections import llm

from nemo_kd import checkpoints, portable
from nemo_kd.cache import default_cache_dir
from nemo_kd.checkpoints.quantizers import modelopt_state
from nemo_kd.errors import refuse
from nemo_kd.training.building import build_chunks, choose_layers
from nemo_kd.training.gated_ranges import has_halves_apart, with_halves_apart
from nemo_kd.training.quantizing import restore_quantizers


@dataclass(frozen=True)
class Checked:
    """The path of a NeMo 2 checkpoint whose pickles the supervisor has found harmless, so that no rank has to."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__


def teacher_provider(
    config: llm.GPTConfig, ckpt_path: str | os.PathLike[str], tokenizer: Any, trainer: pl.Trainer
) -> torch.nn.Module:
    """The frozen teacher's share of this rank: a Megatron model, or under interleaving a `ModuleList` of its chunks.

    `ckpt_path` names a model in any format. Every tensor must match, whatever the strategy's `ckpt_load_strictness`.
    """
    portable.install()
    choose_layers(config, local=False, packed=False, paired=[], quantized=holds_quantizers(ckpt_path))
    chunks = build_chunks(config, tokenizer)
    load_weights(chunks, ckpt_path, trainer)
    teacher = chunks[0] if len(chunks) == 1 else torch.nn.ModuleList(chunks)
    return teacher.requires_grad_(False).eval()


def holds_quantizers(name: str | os.PathLike[str] | None) -> bool:
    if name is None:
        return False
    weights = Path(os.fspath(name).removeprefix("nemo://"), "weights")
    if weights.is_dir():  # with the user's own config, it needs no context
        return bool(modelopt_state(weights))
    return checkpoints.is_quantized(checkpoints.open_model(os.fspath(name)))


def load_weights(chunks: Sequence[Any], name: str | os.PathLike[str], trainer: pl.Trainer) -> None:
    """All chunks load together, as Megatron checks that each tensor is read whole."""
    folder = Path(os.fspath(name).removeprefix("nemo://"))
    if (folder / "weights" / ".metadata").is_file():
        if not isinstance(name, Checked):
            checkpoints.check_pickles(folder / "weights")
    else:
        folder = checkpoints.sharded_weights(checkpoints.open_model(os.fspath(name)), default_cache_dir())

    stored = {key for key in dist_checkpointing.load_tensors_metadata(str(folder / "weights")) if _is_weight(key)}
    prefix = next(start for start in ("module.module.", "module.", "") if all(key.startswith(start) for key in stored))
    restore_quantizers(list(chunks), folder / "weights", prefix)
    metadata = trainer.strategy.unwrapped_checkpoint_io.load_content_metadata(folder)
    wanted = {
        f"chunk_{index}": {
            key: shard
            for key, shard in chunk.sharded_state_dict(prefix=prefix, metadata=metadata).items()
            if not isinstance(shard, ShardedObject)  # `_extra_state`, which only some writers store
        }
        for index, chunk in enumerate(chunks)
    }
    if holds_quantizers(folder) and has_halves_apart(folder / "weights", chunks[0].config):
        wanted = {key: with_halves_apart(shards, chunks[0].config) for key, shards in wanted.items()}
    ranks: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(ranks, {key for shards in wanted.values() for key in _stored_keys(shards)})
    needed = set().union(*ranks)
    refuse(
        [f"{name} lacks the tensor {key}, which the model needs." for key in sorted(needed - stored)]
        + [f"{name} holds the tensor {key}, which the model has no place for." for key in sorted(stored - needed)]
    )

    loaded = trainer.strategy.checkpoint_io.load_checkpoint(folder, wanted, strict=True)
    for chunk, key in zip(chunks, wanted, strict=True):
        state = {name.removeprefix(prefix): tensor for name, tensor in loaded.get(key, {}).items()}
        chunk.load_state_dict(state, strict=False)


def _stored_keys(shards: dict[str, Any]) -> set[str]:
    """A factory may store its tensor in parts, under keys of their own."""
    parts = {key: shard.build() if isinstance(shard, ShardedTensorFactory) else shard for key, shard in shards.items()}
    return {shard.key for shard in nested_values(parts)}


def _is_weight(key: str) -> bool:
    return not key.startswith("optimizer.") and not re.search(r"kd_projections|_extra_state|_loss_modules\.", key)
