"""Which modules make up a transformer layer, with and without Transformer Engine."""

from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from nemo_kd.modeling.attention import Attention
from nemo_kd.portable.norm import Norm

# Sharded checkpoints name a layer's norms as Transformer Engine does, whichever modules hold them.
NORM_KEYS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def has_transformer_engine() -> bool:
    return gpt_layer_specs.HAVE_TE and torch.cuda.is_available()


def _options(config: TransformerConfig) -> dict[str, Any]:
    return {"num_experts": config.num_moe_experts, "qk_layernorm": config.qk_layernorm}


def local_layer_spec(config: TransformerConfig, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """This stage's layers, in plain torch."""
    layer = gpt_layer_specs.get_gpt_layer_local_spec(**_options(config))
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = Attention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), layer_norm=Norm)


def engine_can_attend(config: TransformerConfig, *, packed: bool) -> bool:
    """It takes packed examples only in a layout of its own, and splits a sequence only in its fused kernels."""
    has_fused_kernel = config.params_dtype != torch.float32 and config.kv_channels % 8 == 0
    return not packed and (config.context_parallel_size == 1 or has_fused_kernel)


def engine_layer_spec(config: TransformerConfig, *, own_attention: bool, separate_norms: bool) -> ModuleSpec:
    """Transformer Engine's layer.

    Its norms are fused into the next linear layer, where no pair can see their output, unless `separate_norms` is set.
    """
    from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TENorm

    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        moe_grouped_gemm=config.moe_grouped_gemm, **_options(config)
    )
    parts = layer.submodules
    if own_attention:
        parts.self_attention.submodules.core_attention = Attention
    if separate_norms:
        parts.input_layernorm = parts.pre_mlp_layernorm = TENorm
        parts.self_attention.submodules.linear_qkv = TEColumnParallelLinear
        if not config.num_moe_experts:
            parts.mlp.submodules.linear_fc1 = TEColumnParallelLinear
    if separate_norms or config.num_moe_experts:
        parts.sharded_state_dict_keys_map = NORM_KEYS
    return layer
