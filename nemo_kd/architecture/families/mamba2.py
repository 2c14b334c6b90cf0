"""Mamba-2, with the gated norm taken per group, as the CUDA kernels have it."""

import math

from nemo_kd.architecture.description import MAMBA, Architecture
from nemo_kd.architecture.families.family import ConfigJson, Family, ModuleNames
from nemo_kd.architecture.settings import ArchFields, Settings
from nemo_kd.architecture.tensors import MAMBA_CONV_WIDTH

# Megatron's mixer has no setting for these. The epsilon is that of its gated norm.
_FIXED = {
    "conv_kernel": MAMBA_CONV_WIDTH,
    "use_bias": False,
    "use_conv_bias": True,
    "hidden_act": "silu",
    "layer_norm_epsilon": 1e-5,
}
MODULES: ModuleNames = {
    "embedding.word_embeddings": ("backbone.embeddings",),
    **{
        f"decoder.layers.{{}}.{module}": (f"backbone.layers.{{}}.{module}",)
        for module in ("norm", "mixer", "mixer.in_proj", "mixer.conv1d", "mixer.norm", "mixer.out_proj")
    },
    "decoder.final_norm": ("backbone.norm_f",),
    "output_layer": ("lm_head",),
}


def read_config(config: Settings) -> ArchFields:
    config.require("num_hidden_layers", "hidden_size", "vocab_size")
    config.allow_only(_FIXED)
    if config.get("time_step_limit") != [0.0, {"__float__": "Infinity"}]:  # as transformers 5 writes it
        config.allow_only({"time_step_limit": [0.0, math.inf]})
    return {
        "num_layers": config.integer("num_hidden_layers"),
        "hidden_size": config.integer("hidden_size"),
        "ffn_hidden_size": 0,
        "num_attention_heads": 0,
        "vocab_size": config.integer("vocab_size"),
        "max_positions": config.integer("max_position_embeddings", 8192),  # no limit; Megatron wants a number
        "share_embeddings_and_output_weights": config.flag("tie_word_embeddings", False),
        "hybrid_override_pattern": MAMBA * config.integer("num_hidden_layers"),
        "mamba_state_dim": config.integer("state_size", 128),
        "mamba_head_dim": config.integer("head_dim", 64),
        "mamba_num_groups": config.integer("n_groups", 8),
        "mamba_num_heads": config.integer("num_heads", 128),
    }


def write_config(arch: Architecture) -> ConfigJson:
    expand = (arch.mamba_num_heads or 0) * arch.mamba_head_dim / arch.hidden_size
    return _FIXED | {
        "num_hidden_layers": arch.num_layers,
        "hidden_size": arch.hidden_size,
        "vocab_size": arch.vocab_size,
        "max_position_embeddings": arch.max_positions,
        "tie_word_embeddings": arch.share_embeddings_and_output_weights,
        "state_size": arch.mamba_state_dim,
        "head_dim": arch.mamba_head_dim,
        "n_groups": arch.mamba_num_groups,
        "num_heads": arch.mamba_num_heads,
        "expand": int(expand) if expand.is_integer() else expand,
    }


FAMILY = Family(
    "mamba2",
    "Mamba2",
    read_config,
    write_config,
    MODULES,
    loads_in_5=lambda arch: isinstance(write_config(arch)["expand"], int),
    has_classifier=False,
    base_prefix="backbone.",
)
