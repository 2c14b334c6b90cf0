"""Which modules make up a transformer layer, with and without Transformer Engine."""

from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from nemo_kd.modeling.attention import Attention
from nemo_kd.modeling.thd_attention import ThdAttention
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


def attention_for_engine(config: TransformerConfig, *, packed: bool) -> type[Attention] | None:
    """What takes the place of Transformer Engine's attention among its layers, if anything has to.

    Only its fused kernels take packed examples or a split sequence. For both at once, they would need each example
    padded and split over the ranks by itself.
    """
    has_fused_kernel = config.params_dtype != torch.float32 and config.kv_channels % 8 == 0
    is_split = config.context_parallel_size > 1
    if getattr(config, "attn_logit_softcapping", None):  # Megatron doesn't pass a cap on to the engine
        return Attention
    if packed:
        return ThdAttention if has_fused_kernel and not is_split else Attention
    return Attention if is_split and not has_fused_kernel else None


def engine_layer_spec(
    config: TransformerConfig, *, own_attention: type[Attention] | None, separate_norms: bool
) -> ModuleSpec:
    """Transformer Engine's layer.

    Its norms are fused into the next linear layer, where no pair can see their output, unless `separate_norms` is set.
    """
    from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TENorm

    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        moe_grouped_gemm=config.moe_grouped_gemm, **_options(config)
    )
    parts = layer.submodules
    if own_attention:
        parts.self_attention.submodules.core_attention = own_attention
    if separate_norms:
        parts.input_layernorm = parts.pre_mlp_layernorm = TENorm
        parts.self_attention.submodules.linear_qkv = TEColumnParallelLinear
        if not config.num_moe_experts:
            parts.mlp.submodules.linear_fc1 = TEColumnParallelLinear
    if separate_norms or config.num_moe_experts:
        parts.sharded_state_dict_keys_map = NORM_KEYS
    return layer
