"""Gemma 3's text model: a Gemma 2 with norms on queries and keys, whose windowed layers rotate at their own rate."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import gemma2, llama, qwen3, rope
from nemo_kd.architecture.families.family import FULL, SLIDING, ConfigJson, Family
from nemo_kd.architecture.settings import ArchFields, Settings


def read_config(config: Settings) -> ArchFields:
    config.allow_only({"attn_logit_softcapping": None})  # transformers accepts it, and leaves it out
    period = max(config.integer(config.spelling("sliding_window_pattern", "_sliding_window_pattern"), 6), 1)
    own = {"qk_layernorm": True, "final_logit_softcapping": config.number("final_logit_softcapping")}
    return gemma2.read_decoder(config, period) | _read_rope(config) | own


def _read_rope(config: Settings) -> ArchFields:
    base, by_kind = config.number("rope_local_base_freq", 10000.0), config.section("rope_parameters")
    if FULL in by_kind or SLIDING in by_kind:  # as transformers 5 writes it
        config.allow_only({"rope_scaling": None})
        local = by_kind.section(SLIDING)
        local.allow_only({"rope_type": "default"})
        base = local.number("rope_theta", base)
        config = Settings({"rope_parameters": by_kind.get(FULL)}, config.where)
    return rope.read_rope(config, default_base=1e6) | {"local_rotary_base": base}


def write_config(arch: Architecture) -> ConfigJson:
    own = {"rope_local_base_freq": arch.local_rotary_base or arch.rotary_base, "attn_logit_softcapping": None}
    return gemma2.write_decoder(arch) | own


FAMILY = Family(
    "gemma3_text",
    "Gemma3",
    read_config,
    write_config,
    qwen3.MODULES | gemma2.MODULES,
    has_classifier=False,
    loads_in_5=llama.heads_divide_width,
)
