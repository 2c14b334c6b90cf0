"""Llama, and what the families that descend from it share."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families.family import ACTIVATION_NAMES, ACTIVATIONS, ConfigJson, Family, ModuleNames
from nemo_kd.architecture.families.rope import read_rope, write_rope
from nemo_kd.architecture.settings import ArchFields, Settings, given

_OURS, _THEIRS = "decoder.layers.{}.", "model.layers.{}."


def in_each_layer(modules: ModuleNames) -> ModuleNames:
    return {_OURS + ours: tuple(_THEIRS + name for name in theirs) for ours, theirs in modules.items()}


MODULES = {
    "embedding.word_embeddings": ("model.embed_tokens",),
    "decoder.final_layernorm": ("model.norm",),
    "output_layer": ("lm_head",),
} | in_each_layer(
    {
        "input_layernorm": ("input_layernorm",),
        "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attention.linear_proj": ("self_attn.o_proj",),
        "pre_mlp_layernorm": ("post_attention_layernorm",),
        "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc2": ("mlp.down_proj",),
    }
)


def read_decoder(config: Settings) -> ArchFields:
    config.require("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    return given(
        num_layers=config.integer("num_hidden_layers"),
        hidden_size=config.integer("hidden_size"),
        ffn_hidden_size=config.integer("intermediate_size"),
        num_attention_heads=config.integer("num_attention_heads"),
        num_query_groups=config.integer("num_key_value_heads"),
        kv_channels=config.integer("head_dim"),
        vocab_size=config.integer("vocab_size"),
        max_positions=config.integer("max_position_embeddings", 2048),
        layernorm_epsilon=config.number("rms_norm_eps", 1e-6),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        share_embeddings_and_output_weights=config.flag("tie_word_embeddings", False),
    )


def read_bias(config: Settings) -> ArchFields:
    if config.flag("attention_bias", False) != config.flag("mlp_bias", False):
        raise config.error("attention_bias", "Megatron has biases in all linear layers or none: mlp_bias must match.")
    return {"add_bias_linear": config.flag("mlp_bias", False)}


def write_decoder(arch: Architecture) -> ConfigJson:
    return {
        "num_hidden_layers": arch.num_layers,
        "hidden_size": arch.hidden_size,
        "intermediate_size": arch.ffn_hidden_size,
        "num_attention_heads": arch.num_attention_heads,
        "num_key_value_heads": arch.num_query_groups,
        "head_dim": arch.kv_channels,
        "vocab_size": arch.vocab_size,
        "max_position_embeddings": arch.max_positions,
        "rms_norm_eps": arch.layernorm_epsilon,
        "hidden_act": ACTIVATION_NAMES[arch.activation],
        "tie_word_embeddings": arch.share_embeddings_and_output_weights,
    }


def write_bias(arch: Architecture) -> ConfigJson:
    return {"attention_bias": arch.add_bias_linear, "mlp_bias": arch.add_bias_linear}


def read_config(config: Settings) -> ArchFields:
    return read_decoder(config) | read_rope(config) | read_bias(config)


def write_config(arch: Architecture) -> ConfigJson:
    return write_decoder(arch) | write_rope(arch) | write_bias(arch)


def heads_divide_width(arch: Architecture) -> bool:
    return arch.hidden_size % arch.num_attention_heads == 0


FAMILY = Family("llama", "Llama", read_config, write_config, MODULES, loads_in_5=heads_divide_width)
