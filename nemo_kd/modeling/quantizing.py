"""Putting ModelOpt's quantizers into this rank's part of a model: calibrated anew, or from a checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from torch.utils.data import default_collate

from nemo_kd.checkpoints.quantizers import modelopt_state
from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import CheckpointFiles
from nemo_kd.data import Sample
from nemo_kd.errors import UserError
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.forward import run_layers
from nemo_kd.modeling.spec import ModelChunk

_RANGES = re.compile(r"(.*linear_fc1\.weight)_quantizer\.(\d+\.)?_amax")


@dataclass(frozen=True)
class Quantize:
    """A `Transform`. Every replica calibrates on all the samples, so the ranges are the same in any layout."""

    config: dict[str, Any]
    samples: list[Sample]
    quantizes = True
    reads_normed_inputs = False

    def __call__(self, chunks: list[ModelChunk]) -> None:
        (chunk,) = chunks  # ModelOpt keeps no quantizer state under interleaving
        mtq.quantize(chunk.cuda().eval(), self.config, self._calibrate)
        for layer in chunk.decoder.layers:
            _smooth_by_group(layer.self_attention)

    @torch.no_grad()
    def _calibrate(self, chunk: ModelChunk) -> None:
        for sample in self.samples:
            batch = Batch.from_loader(default_collate([sample]), chunk.config.sequence_parallel)
            (rows, length), config, hidden = batch.tokens.shape, chunk.config, None
            if not chunk.pre_process:
                length //= config.tensor_model_parallel_size if config.sequence_parallel else 1
                hidden = batch.tokens.new_empty(length, rows, config.hidden_size, dtype=config.params_dtype)
                torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            hidden = run_layers(chunk, hidden, batch)
            if not chunk.post_process:
                torch.distributed.send(hidden.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())


def _smooth_by_group(attention: Any) -> None:
    """SmoothQuant and AWQ scale each head's output in its own way. The export can move those factors into the values'
    weights only if the heads that read the same values share them."""
    linear, groups = attention.linear_proj, attention.num_query_groups_per_partition
    factors, rounding = linear.input_quantizer.pre_quant_scale, linear.weight_quantizer
    is_packed_later = isinstance(rounding, mtq.nn.TensorQuantizer) and isinstance(rounding.num_bits, int)
    if factors is None or not is_packed_later or groups == attention.num_attention_heads_per_partition:
        return
    heads = factors.float().view(groups, -1, attention.config.kv_channels)
    shared = heads.log().mean(1, keepdim=True).exp().expand_as(heads).reshape(factors.shape)
    mtq.model_calib.disable_pre_quant_scale_and_resmooth(linear, delete_pre_quant_scale=True)
    mtq.model_calib.apply_pre_quant_scale_and_smooth(linear, shared)


def restore_quantizers(chunks: list[ModelChunk], weights: Path, prefix: str) -> None:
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


def with_halves_apart(shards: dict[str, Any], config: Any) -> dict[str, Any]:
    """A rank holds a gated MLP's [gate; up] rows. ModelOpt means to store their ranges apart, as Megatron does the
    weight, but its pattern never matches. They then belong to the wrong rows at any other tensor-parallel size."""

    def by_row(key: str, shard: Any) -> bool:
        # An odd number is one range for all rows, or blocks of rows that only a single rank can have.
        return bool(_RANGES.fullmatch(key)) and isinstance(shard, ShardedTensor) and shard.local_shape[0] % 2 == 0

    apart = [key for key, shard in shards.items() if config.gated_linear_unit and by_row(key, shard)]
    return shards | {key: apply_swiglu_sharded_factory(shards[key], ()) for key in apart}


def has_halves_apart(weights: Path, config: Any) -> bool:
    """False for what ModelOpt itself saved from as many ranks as there are now, which loads as it was saved."""
    tensors, _ = read_chunked(CheckpointFiles.of(weights))
    for key, ranges in tensors.items():
        if config.gated_linear_unit and (match := _RANGES.fullmatch(key)) and ranges.shape[0] > 1:
            ranks = len(tensors[match[1]].chunks) // 2
            if ranks > 1 and len(ranges.chunks) == ranks:
                if ranks != config.tensor_model_parallel_size:
                    raise UserError(f"ModelOpt saved {weights.parent} so that it loads only at parallel.tp={ranks}.")
                return False
    return True
