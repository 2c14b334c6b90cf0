"""Gemma 2: scaled embeddings, a norm after each block too, a window in every other layer, and capped logits."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, rope
from nemo_kd.architecture.families.family import (
    ACTIVATIONS,
    ConfigJson,
    Family,
    layer_numbers,
    layer_types,
    read_windows,
)
from nemo_kd.architecture.settings import ArchFields, Settings

MODULES = llama.MODULES | llama.in_each_layer(
    {
        "self_attention.linear_proj.post_layernorm": ("post_attention_layernorm",),
        "pre_mlp_layernorm": ("pre_feedforward_layernorm",),
        "mlp.linear_fc2.post_layernorm": ("post_feedforward_layernorm",),
    }
)


def read_decoder(config: Settings, period: int) -> ArchFields:
    """Every `period`-th layer has no window."""
    config.allow_only({"attention_bias": False, "use_bidirectional_attention": False})
    config.get("sliding_window_size")  # the first release's name, which its files still have beside today's
    if (scalar := config.number("query_pre_attn_scalar", 256)) <= 0:
        raise config.error("query_pre_attn_scalar", "It must be positive.")
    own = {
        "num_query_groups": config.integer("num_key_value_heads", 4),
        "kv_channels": config.integer("head_dim", 256),
        "activation": config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        "share_embeddings_and_output_weights": config.flag("tie_word_embeddings", True),
        "softmax_scale": scalar**-0.5,
        **dict.fromkeys(("layernorm_zero_centered_gamma", "post_norms", "scales_embedding"), True),
    }
    usual = ((layer + 1) % period > 0 for layer in layer_numbers(config))
    return llama.read_decoder(config) | read_windows(config, usual) | own


def write_decoder(arch: Architecture) -> ConfigJson:
    config = llama.write_decoder(arch) | rope.write_rope(arch)
    activation = config.pop("hidden_act")
    return config | {
        "hidden_activation": "gelu_pytorch_tanh" if arch.activation == "gelu_tanh" else activation,
        "query_pre_attn_scalar": max(round(arch.softmax_scale**-2), 1) if arch.softmax_scale else arch.kv_channels,
        "sliding_window": arch.sliding_window or arch.max_positions,  # transformers needs one even if no layer does
        "layer_types": layer_types(arch),
        "attn_logit_softcapping": arch.attn_logit_softcapping,
        "final_logit_softcapping": arch.final_logit_softcapping,
    }


def read_config(config: Settings) -> ArchFields:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    own = {key: config.number(key) if key in config.values else usual for key, usual in caps.items()}  # null is none
    return read_decoder(config, period=2) | rope.read_rope(config) | own


FAMILY = Family("gemma2", "Gemma2", read_config, write_decoder, MODULES, loads_in_5=llama.heads_divide_width)
