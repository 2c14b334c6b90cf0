"""NeMo 1's `model_config.yaml`. It may leave settings out, so only those that it states are read."""

from nemo_kd.architecture.dialects.core import LLAMA31_SCALING, NORMALIZATIONS, POSITION_TYPES, read_core
from nemo_kd.architecture.rotary import Llama3RopeScaling
from nemo_kd.architecture.settings import ArchFields, Settings, given

REQUIRED = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")

_NORMALIZATIONS = NORMALIZATIONS | {"layernorm1p": "LayerNorm", "low_precision_layernorm": "LayerNorm"}
_GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_ACTIVATIONS = {
    **{name: (name, False) for name in ("gelu", "relu", "silu")},
    **dict.fromkeys(("squared-relu", "squared_relu"), ("squared_relu", False)),
    **dict.fromkeys(("openai-gelu", "approx-gelu"), ("gelu_tanh", False)),
    **{prefix + name: (function, True) for name, function in _GATED.items() for prefix in ("", "fast-")},
}
_NEUTRAL = {
    "transformer_block_type": "pre_ln",
    "attention_type": "multihead",
    "headscale": False,
    "normalize_attention_scores": True,
    "apply_embedding_scaling": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
_PLAIN_LAYERS = ("", "te_gpt", "megatron_gpt_full_te_layer_autocast", "modelopt", "ammo", "local", "mamba")


def read_config(config: Settings) -> ArchFields:
    config.require(*REQUIRED)
    config.allow_only(_NEUTRAL)
    config.section("mcore_customization_config").allow_only(
        {"new_decoder_architecture": False, "parallel_attention": False}
    )
    if config.get("name", "") not in _PLAIN_LAYERS and str(config.get("name")).endswith(("_gpt", "gemma2", "hyena")):
        raise config.error("name", "That names a layer spec of its own, which isn't supported.")
    fields = read_core(config) | given(
        num_query_groups=config.integer("num_query_groups"),
        vocab_size=config.integer("override_vocab_size"),
        max_positions=config.integer("max_position_embeddings", config.integer("encoder_seq_length")),
        layernorm_epsilon=config.number("layernorm_epsilon"),
        add_bias_linear=config.flag("bias", config.flag("add_bias_linear")),
        add_qkv_bias=config.flag("qkv_bias", config.flag("add_qkv_bias")),
        share_embeddings_and_output_weights=config.flag("share_embeddings_and_output_weights"),
        rotary_percent=config.number("rotary_percentage", config.number("rotary_percent")),
    )
    if "untie_embeddings_and_output_weights" in config:
        fields["share_embeddings_and_output_weights"] = not config.flag("untie_embeddings_and_output_weights")
    if "position_embedding_type" in config:
        fields["position_embedding_type"] = config.choice("position_embedding_type", POSITION_TYPES)
    if "seq_len_interpolation_factor" in config.values:
        fields["seq_len_interpolation_factor"] = config.number("seq_len_interpolation_factor")
    if "scale_positional_embedding" in config:
        scaling = Llama3RopeScaling(factor=config.number("scale_factor", 8.0), **LLAMA31_SCALING)
        fields["rope_scaling"] = scaling if config.flag("scale_positional_embedding") else None
    return fields | _read_normalization(config) | _read_activation(config)


def _read_normalization(config: Settings) -> ArchFields:
    centered = config.flag("layernorm_zero_centered_gamma")
    if "normalization" not in config:
        return given(layernorm_zero_centered_gamma=centered)
    return {
        "normalization": config.choice("normalization", _NORMALIZATIONS),
        "layernorm_zero_centered_gamma": bool(centered) or config.get("normalization").lower() == "layernorm1p",
    }


def _read_activation(config: Settings) -> ArchFields:
    if "activation" not in config:
        return {}
    activation, gated = config.choice("activation", _ACTIVATIONS)
    if activation == "gelu" and (config.flag("openai_gelu") or config.flag("bias_activation_fusion")):
        activation = "gelu_tanh"  # the fused kernel is the tanh form
    return {"activation": activation, "gated_linear_unit": gated}
