"""Putting ModelOpt's quantizers into this rank's part of a model: calibrated anew, or from a checkpoint."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import torch
from megatron.core import dist_checkpointing
from torch.utils.data import default_collate

from nemo_kd.checkpoints.quantizers import modelopt_state
from nemo_kd.data import Sample
from nemo_kd.errors import UserError
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.forward import run_layers, through_stages
from nemo_kd.modeling.spec import Chunk


@dataclass(frozen=True)
class Quantize:
    """A `Transform`. Every replica calibrates on all the samples, so the ranges are the same in any layout."""

    config: dict[str, Any]
    samples: list[Sample]
    quantizes = True
    reads_normed_inputs = False

    def __call__(self, chunks: list[Chunk]) -> None:
        (chunk,) = chunks  # ModelOpt keeps no quantizer state under interleaving
        mtq.quantize(chunk.cuda().eval(), self.config, self._calibrate)
        for layer in chunk.decoder.layers:
            _smooth_by_group(layer.self_attention)

    @torch.no_grad()
    def _calibrate(self, chunk: Chunk) -> None:
        for sample in self.samples:
            batch = Batch.from_loader(default_collate([sample]), chunk.config.sequence_parallel)
            through_stages([chunk], batch.tokens, partial(run_layers, batch=batch))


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


def restore_quantizers(chunks: list[Chunk], weights: Path, prefix: str) -> None:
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
