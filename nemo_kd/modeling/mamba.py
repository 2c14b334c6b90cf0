"""Megatron's stack of Mamba, attention and MLP layers."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mamba import MambaModel
from megatron.core.ssm import mamba_block, mamba_mixer
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from nemo.collections.llm.gpt.model import ssm

from nemo_kd.modeling.attention import Attention
from nemo_kd.modeling.layers import NORM_KEYS
from nemo_kd.portable.norm import Norm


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
