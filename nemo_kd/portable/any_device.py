"""Patches for every device: absent names, gradient accumulation without Apex, and loading checkpoints."""

import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import model_parallel_config
from megatron.core.dist_checkpointing import ShardedObject
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.moe import moe_utils
from nemo.collections.common.tokenizers import AutoTokenizer
from nemo.lightning import nemo_logger
from nemo.lightning.io import track_io
from nemo.lightning.io.artifact import DirOrStringArtifact, FileArtifact
from nemo.lightning.io.pl import MegatronCheckpointIO
from nemo.lightning.megatron_parallel import MegatronParallel
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader

from nemo_kd.losses.products import add_product


def install() -> None:
    track_tokenizer()
    _bind_absent_names()
    _fuse_gradient_accumulation()
    # In fp32 the master weights are views of the parameters, and resuming writes to them under autograd's eyes.
    DistributedOptimizer.load_state_dict = torch.no_grad()(DistributedOptimizer.load_state_dict)
    MegatronParallel.init_ddp = _synchronized(MegatronParallel.init_ddp)
    MegatronCheckpointIO.load_checkpoint = _without_absent_extra_states(MegatronCheckpointIO.load_checkpoint)
    _index_mixed_types()


def track_tokenizer() -> None:
    """Let NeMo save its `AutoTokenizer` in a checkpoint, and load it. Call this before one is made.

    NeMo's own registration of the class imports a module that transformers 5 lacks, and gives up in silence.
    """
    if not hasattr(AutoTokenizer, "__io_artifacts__"):
        files = [FileArtifact(name, required=False) for name in ("vocab_file", "merges_file")]
        track_io(AutoTokenizer, artifacts=[*files, DirOrStringArtifact("pretrained_model_name", required=False)])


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
        folder = self._preprocess_checkpoint_load_path(path)  # private to NeMo; it finds `weights/`
        if any(map(is_extra_state, nested_values(sharded_state_dict or {}))) and (folder / ".metadata").is_file():
            stored = FileSystemReader(folder).read_metadata().state_dict_metadata
            _, sharded_state_dict = extract_matching_values(
                sharded_state_dict, lambda shard: is_extra_state(shard) and shard.unique_key not in stored
            )
        return load(self, path, sharded_state_dict, *args, **kwargs)

    return run


def _bind_absent_names() -> None:
    """Upstream code reads these though nothing has bound them, mostly as an optional package is absent."""
    vars(moe_utils).setdefault("te_general_gemm", None)  # Transformer Engine's, in the router
    vars(model_parallel_config).setdefault("warnings", warnings)  # never imported, and used with experts and TP
    if not nemo_logger.HAVE_RES:  # nvidia-resiliency-ext's, in an `isinstance` that sets up checkpoints
        nemo_logger.lcp = SimpleNamespace(LocalCheckpointCallback=())


def _fuse_gradient_accumulation() -> None:
    """On any device. Megatron would need Apex, whose kernel also lets cuBLAS round fp32 factors to half precision."""

    def accumulate(inputs: Tensor, output_gradient: Tensor, weight_gradient: Tensor) -> None:
        add_product(weight_gradient, output_gradient.T, inputs)

    kernels = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate)
    layers.fused_weight_gradient_mlp_cuda, layers._grad_accum_fusion_available = kernels, True


def _index_mixed_types() -> None:
    """The optimizer notes each weight's place in its group, and then moves those in fp32 before those in bf16.

    A model that has both, as DeepSeek's has, would save and load each weight's state in another's place.
    """
    build = DistributedOptimizer.__init__

    @functools.wraps(build)
    def build_and_index(self: Any, *args: Any, **options: Any) -> None:
        build(self, *args, **options)
        groups = zip(getattr(self, "model_fp32_groups", ()), getattr(self, "model_float16_groups", ()), strict=True)
        for group, (full, half) in enumerate(groups):
            self.model_param_group_index_map |= {weight: (group, at) for at, weight in enumerate([*full, *half])}

    DistributedOptimizer.__init__ = build_and_index
