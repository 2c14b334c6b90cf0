"""What it takes to build a model, be it a student or a teacher: NeMo's description of it, and its weights."""

import os
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from megatron.core.transformer.enums import AttnBackend
from nemo.collections import llm

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.description import with_no_layers
from nemo_kd.architecture.dialects.nemo2 import write_model
from nemo_kd.config.schema import ParallelConfig
from nemo_kd.modeling.layers import has_transformer_engine

PathLike = str | os.PathLike[str]
ModelChunk = Any
"""A Megatron model that holds the layers of one pipeline stage, or of one virtual stage."""
# NeMo's classes turn on some that raise without Transformer Engine.
_FUSIONS = ("apply_rope", "bias_dropout", "cross_entropy_loss", "gradient_accumulation", "masked_softmax")
UNFUSED = {f"{name}_fusion": False for name in _FUSIONS} | {"persist_layer_norm": False, "moe_grouped_gemm": False}


class Transform(Protocol):
    """Changes this rank's chunks in place, after their weights have loaded and before ModelOpt adds the teacher."""

    quantizes: bool  # and so needs layers that ModelOpt can quantize
    reads_normed_inputs: bool  # which Transformer Engine's layers hide, by fusing each norm into what follows

    def __call__(self, chunks: list[ModelChunk]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    role: Literal["student", "teacher"]
    config: llm.GPTConfig  # the architecture, the layout and the fusions; `build` completes it in place
    weights: PathLike | None = None
    tokenizer: Any = None
    transforms: Sequence[Transform] = ()
    local_layers: bool = False  # torch's, even where Transformer Engine is installed
    packed: bool = False  # whether a sequence may hold several examples
    paired: Sequence[str] = ()  # the layers whose outputs the loss reads


def nemo_config(architecture: Architecture, dtype: str = "float32", **run_settings: Any) -> llm.GPTConfig:
    """The config that a NeMo 2 checkpoint of the model would hold, with the fusions of NeMo's Llama recipes."""
    settings = {name: _built(value) for name, value in write_model(architecture, dtype)["config"].items()}
    kind = pkgutil.resolve_name(settings.pop("_target_"))
    settings |= UNFUSED | {"attention_backend": AttnBackend.auto}
    # SwiGLU's needs no Transformer Engine, and halves what an MLP keeps.
    settings["bias_activation_fusion"] = architecture.gated_linear_unit and architecture.activation == "silu"
    if has_transformer_engine():
        rope = architecture.position_embedding_type == "rope" and not architecture.rotary_interleaved
        settings |= {"apply_rope_fusion": rope, "bias_dropout_fusion": True}
    if architecture.num_moe_experts:
        settings |= {"moe_aux_loss_coeff": 0.01, "moe_token_dispatcher_type": "alltoall"}
    config = kind(**settings | run_settings)
    config.vocab_size = run_settings.get("vocab_size", architecture.vocab_size)  # a Mamba stack has no such argument
    # Set afterwards, these stay out of a checkpoint's context, which has to open in any layout and with any layers.
    config.overlap_p2p_comm = True  # `order_exchanges` takes it back unless the pipeline is interleaved
    config.batch_p2p_sync = False  # a wait for the device at each exchange, against a race that torch 1.13 ended
    if has_transformer_engine() and architecture.num_moe_experts:
        config.moe_grouped_gemm = not config.add_bias_linear  # grouped experts refuse biases under a fused dropout
    return config


def config_in_layout(
    architecture: Architecture, parallel: ParallelConfig, dtype: torch.dtype, length: int, **settings: Any
) -> llm.GPTConfig:
    """`length` is that of the model's longest example."""
    if not architecture.is_native:  # no layer is built from this, but the schedule and the optimizer read it
        sizes = {name: getattr(architecture, name) for name in ("hidden_size", "vocab_size", "max_positions")}
        architecture = with_no_layers(**sizes)
    dense = {} if architecture.num_moe_experts else {"expert_model_parallel_size": 1}
    name = str(dtype).removeprefix("torch.")
    config = nemo_config(architecture, name, **layout_settings(parallel, dtype) | dense | settings)
    config.longest_sequence = length
    return config


def layout_settings(parallel: ParallelConfig, dtype: torch.dtype) -> dict[str, Any]:
    """Under the names that Megatron's configs and NeMo's strategy share."""
    return {
        "tensor_model_parallel_size": parallel.tp,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp if parallel.interleaved else None,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "sequence_parallel": parallel.sp,
        "pipeline_dtype": dtype,
    }


def _built(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    target, arguments = pkgutil.resolve_name(value["_target_"]), {k: v for k, v in value.items() if k != "_target_"}
    return target(**arguments) if value.get("_call_", True) else target
