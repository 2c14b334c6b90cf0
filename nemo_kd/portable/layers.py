"""Which modules make up a transformer layer, with and without Transformer Engine."""

from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor
from torch.nn import functional

from nemo_kd.portable.attention import Attention

# Sharded checkpoints name a layer's norms as Transformer Engine does, whichever modules hold them.
NORM_KEYS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def has_transformer_engine() -> bool:
    return gpt_layer_specs.HAVE_TE and torch.cuda.is_available()


class Norm(torch.nn.Module):
    """RMSNorm or LayerNorm. Unlike Megatron's fallback, it allows sequence parallelism and zero-centred gains."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float | None = None) -> None:
        super().__init__()
        self.eps = eps or config.layernorm_epsilon
        self.zero_centered = config.layernorm_zero_centered_gamma
        ones = torch.ones(hidden_size, dtype=config.params_dtype, device=torch.cuda.current_device())
        self.weight = torch.nn.Parameter(ones * 0 if self.zero_centered else ones)
        self.bias = torch.nn.Parameter(ones * 0) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Each rank then sees a part of the sequence, and Megatron sums the gradients that carry this mark.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        gain = self.weight + 1 if self.zero_centered else self.weight
        if self.bias is None and hidden.is_cpu and hidden.dtype == torch.float32:
            return _RMSNorm.apply(hidden, gain, self.eps)
        if self.bias is None:
            return functional.rms_norm(hidden, gain.shape, gain, self.eps)
        return functional.layer_norm(hidden, gain.shape, gain, self.bias, self.eps)


class _RMSNorm(torch.autograd.Function):
    """torch fuses this only on a GPU. Its version for the CPU keeps a second copy of the input, and is slower."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square() / len(gain) + eps).rsqrt()
        ctx.save_for_backward(hidden, gain, scale)
        return (hidden * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, gain, scale = ctx.saved_tensors
        unit = hidden * scale
        by_gain = gradient * unit
        along = (by_gain @ gain)[..., None] / len(gain)
        return (gradient * gain).addcmul_(unit, along, value=-1).mul_(scale), by_gain.flatten(0, -2).sum(0), None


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
