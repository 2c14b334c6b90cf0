"""Nemotron: LayerNorm that stores its gain minus one, squared ReLU without a gate, and partial RoPE."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, rope
from nemo_kd.architecture.families.family import ACTIVATIONS, ConfigJson, Family
from nemo_kd.architecture.settings import ArchFields, Settings

MODULES = llama.MODULES | llama.in_each_layer({"mlp.linear_fc1": ("mlp.up_proj",)})


def read_config(config: Settings) -> ArchFields:
    config.allow_only({"rope_scaling": None})
    own = {
        "normalization": "LayerNorm",
        "layernorm_zero_centered_gamma": True,
        "layernorm_epsilon": config.number("norm_eps", 1e-5),
        "activation": config.choice("hidden_act", ACTIVATIONS, "relu2"),
        "gated_linear_unit": False,
    }
    return llama.read_decoder(config) | rope.read_rope(config, default_share=0.5) | llama.read_bias(config) | own


def write_config(arch: Architecture) -> ConfigJson:
    config = llama.write_decoder(arch) | llama.write_bias(arch)
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {"rope_theta": arch.rotary_base, "partial_rotary_factor": arch.rotary_percent}


FAMILY = Family("nemotron", "Nemotron", read_config, write_config, MODULES)
