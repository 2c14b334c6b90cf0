"""Putting ModelOpt's quantizers into this rank's part of a model: calibrated anew, or from a checkpoint."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import torch
from megatron.core import dist_checkpointing, parallel_state
from torch.utils.data import default_collate

from nemo_kd.checkpoints.quantizers import modelopt_state
from nemo_kd.data import Sample
from nemo_kd.errors import UserError
from nemo_kd.training.batch import Batch
from nemo_kd.training.distiller import run_chunk
from nemo_kd.training.payload import STUDENT
from nemo_kd.training.taps import Taps


def calibrate(chunk: Any, config: dict[str, Any], samples: Iterable[Sample]) -> None:
    """Every replica sees all the samples, so the ranges are the same in any layout."""
    batches = [Batch.from_loader(default_collate([sample]), chunk.config.sequence_parallel) for sample in samples]
    shards = chunk.config.tensor_model_parallel_size if chunk.config.sequence_parallel else 1

    @torch.no_grad()
    def forward(_: object) -> None:
        for batch in batches:
            shape = (batch.tokens.size(1) // shards, 1, chunk.config.hidden_size)
            hidden = batch.tokens.new_empty(shape, dtype=chunk.config.params_dtype)
            if not chunk.pre_process:
                torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            hidden = run_chunk(chunk, Taps(chunk, []), STUDENT, {STUDENT: hidden}, batch)[STUDENT]
            if not chunk.post_process:
                torch.distributed.send(hidden.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())

    mtq.quantize(chunk.cuda().eval(), config, forward)


def restore_quantizers(chunks: list[Any], weights: Path, prefix: str) -> None:
    """As ModelOpt's `restore_sharded_modelopt_state` does, but from a state that was read as data."""
    if (state := modelopt_state(weights)) is None:
        return
    if len(chunks) > 1:
        raise UserError(f"{weights.parent} is quantized, and ModelOpt keeps no such state under interleaving.")
    for weight in chunks[0].parameters():  # it calibrates on these for the shapes, and they may hold anything yet
        torch.nn.init.ones_(weight)
    chunk = mto.restore_from_modelopt_state(chunks[0].cuda(), state)
    wanted = {key: shard for key, shard in chunk.sharded_state_dict(prefix).items() if "_extra_state" in key}
    loaded = dist_checkpointing.load(wanted, str(weights), strict="log_unexpected")
    chunk.load_state_dict({key.removeprefix(prefix): loaded[key] for key in wanted if key in loaded}, strict=False)
    if chunk.post_process and getattr(getattr(chunk.output_layer, "weight_quantizer", None), "is_enabled", False):
        raise UserError(f"{weights.parent} has a quantized output layer, which the fused head can't run.")
