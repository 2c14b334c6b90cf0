"""Qwen3: a Llama with a norm on each head's queries and keys."""

from nemo_kd.architecture.families import llama, qwen2, rope
from nemo_kd.architecture.families.family import Family
from nemo_kd.architecture.settings import ArchFields, Settings

MODULES = llama.MODULES | llama.in_each_layer(
    {"self_attention.q_layernorm": ("self_attn.q_norm",), "self_attention.k_layernorm": ("self_attn.k_norm",)}
)


def read_config(config: Settings) -> ArchFields:
    config.allow_only({"attention_bias": False})
    own = {"qk_layernorm": True, "kv_channels": config.integer("head_dim", 128)}
    return llama.read_decoder(config) | rope.read_rope(config) | qwen2.read_window(config) | own


FAMILY = Family("qwen3", "Qwen3", read_config, qwen2.write_config, MODULES)
