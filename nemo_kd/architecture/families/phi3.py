"""Phi-3 and Phi-4: a Mistral whose projections are stored fused, with partial RoPE and LongRoPE."""

import math

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, mistral, rope
from nemo_kd.architecture.families.family import ConfigJson, Family
from nemo_kd.architecture.rotary import LongRopeScaling
from nemo_kd.architecture.settings import ArchFields, Settings

_ORIGINAL = "original_max_position_embeddings"
# The published files have these beside code of their own. With these values, that code computes what transformers does.
_NEUTRAL = {
    "attention_bias": False,
    "mlp_bias": False,
    "lm_head_bias": False,
    "interpolate_factor": 1,
    "full_attn_mod": 1,
}
MODULES = llama.MODULES | llama.in_each_layer(
    {"self_attention.linear_qkv": ("self_attn.qkv_proj",), "mlp.linear_fc1": ("mlp.gate_up_proj",)}
)


def read_config(config: Settings) -> ArchFields:
    config.allow_only(_NEUTRAL)
    config.get(_ORIGINAL)
    own = {"layernorm_epsilon": config.number("rms_norm_eps", 1e-5), "sliding_window": config.integer("sliding_window")}
    scalings = {"default": _read_plain} | dict.fromkeys(("longrope", "su", "yarn"), _read_long_rope)
    return llama.read_decoder(config) | rope.read_rope(config, default_share=1.0, scalings=scalings) | own


def _read_plain(scaling: Settings, config: Settings) -> ArchFields:
    scaling.get(_ORIGINAL)  # transformers 5 copies it here
    return {}


def _read_long_rope(scaling: Settings, config: Settings) -> ArchFields:
    original = config.integer(_ORIGINAL, scaling.integer(_ORIGINAL, 4096))
    scaling.allow_only({_ORIGINAL: original, "factor": None, "attention_factor": None})
    share = scaling.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    count = int(config.integer("hidden_size") // max(config.integer("num_attention_heads"), 1) * share) // 2
    factors = {key: scaling.numbers(key) for key in ("short_factor", "long_factor")}
    for key in (key for key, values in factors.items() if len(values) != count):
        raise scaling.error(key, f"It needs {count} numbers, by hidden_size and num_attention_heads.")
    if original < 2:
        raise config.error(_ORIGINAL, "It must be at least 2.")
    stretch = max(config.integer("max_position_embeddings", 4096) / original, 1)
    factor = math.sqrt(1 + math.log(stretch, original))
    return {"rope_scaling": LongRopeScaling(**factors, original_length=original, attention_factor=factor)}


def write_config(arch: Architecture) -> ConfigJson:
    config = mistral.write_config(arch) | {"partial_rotary_factor": arch.rotary_percent}
    if isinstance(scaling := arch.rope_scaling, LongRopeScaling):
        factors = {"short_factor": list(scaling.short_factor), "long_factor": list(scaling.long_factor)}
        return config | {"rope_scaling": {"type": "longrope", **factors}, _ORIGINAL: scaling.original_length}
    return config | {"rope_scaling": None, _ORIGINAL: arch.max_positions}


FAMILY = Family("phi3", "Phi3", read_config, write_config, MODULES)
