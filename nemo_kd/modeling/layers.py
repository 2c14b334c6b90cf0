"""Which modules make up a transformer layer or a Mamba stack, with and without Transformer Engine."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mamba import MambaModel
from megatron.core.ssm import mamba_block, mamba_mixer
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from nemo.collections.llm.gpt.model import ssm

from nemo_kd.modeling.attention import Attention
from nemo_kd.modeling.thd_attention import ThdAttention
from nemo_kd.portable.layers import Norm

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


def _has_fused_kernel(config: TransformerConfig) -> bool:
    return config.params_dtype != torch.float32 and config.kv_channels % 8 == 0


def attention_for_engine(config: TransformerConfig, *, packed: bool) -> type[Attention] | None:
    """What takes the place of Transformer Engine's attention among its layers, if anything has to.

    Only its fused kernels take packed examples or a split sequence. For both at once, they would need each example
    padded and split over the ranks by itself.
    """
    has_fused_kernel, is_split = _has_fused_kernel(config), config.context_parallel_size > 1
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
    if not _has_fused_kernel(config) and config.softmax_type == "vanilla":
        own_attention = Attention  # the engine's fallback keeps every score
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


def local_stack_spec() -> ModuleSpec:
    """Mamba, attention and MLP layers without Transformer Engine."""
    parts = get_gpt_layer_local_spec().submodules
    parts.self_attention.submodules.core_attention = Attention
    parts.self_attention.submodules.q_layernorm = parts.self_attention.submodules.k_layernorm = _QKNorm
    mixer = ModuleSpec(
        mamba_mixer.MambaMixer, submodules=mamba_mixer.MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
    )
    mamba = MambaLayerSubmodules(
        norm=Norm,
        mixer=mixer,
        mamba_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    attention = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=parts.self_attention,
        self_attn_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map=NORM_KEYS,
    )
    mlp = TransformerLayerSubmodules(
        pre_mlp_layernorm=Norm, mlp=parts.mlp, mlp_bda=get_bias_dropout_add, sharded_state_dict_keys_map=NORM_KEYS
    )
    layers = mamba_block.MambaStackSubmodules(
        mamba_layer=ModuleSpec(MambaLayer, submodules=mamba),
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp),
    )
    return ModuleSpec(mamba_block.MambaStack, submodules=layers)


class _QKNorm:
    """A spec knows no config, and so can't tell whether there is such a norm."""

    def __new__(cls, config: Any, **options: Any) -> Any:
        return Norm(config, **options) if config.qk_layernorm else torch.nn.Identity()


def mamba_model(config: ssm.SSMConfig) -> MambaModel:
    """Not by NeMo's `configure_model`, which unties the embedding and sizes it by the tokenizer."""
    names = ["hybrid_attention_ratio", "hybrid_mlp_ratio", "hybrid_override_pattern", "position_embedding_type"]
    names += ["rotary_percent", "rotary_base", "seq_len_interpolation_factor", "share_embeddings_and_output_weights"]
    model = MambaModel(
        config,
        config.mamba_stack_spec() if callable(config.mamba_stack_spec) else config.mamba_stack_spec,
        config.vocab_size,
        config.seq_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        **{name: getattr(config, name) for name in names},
    )
    for module in model.modules():
        if isinstance(module, mamba_mixer.MambaMixer):
            module.norm.weight.tensor_model_parallel = True  # else the gradient norm counts one rank's share only
            module.register_forward_pre_hook(_await_convolution)
    return model


def _await_convolution(mixer: mamba_mixer.MambaMixer, inputs: tuple[Any, ...]) -> None:
    """The mixer reads these weights without calling their module, in whose pre-hook an overlapped gather waits."""
    mixer.conv1d(mixer.conv1d.weight.new_zeros(0, mixer.conv1d.in_channels, 1))
