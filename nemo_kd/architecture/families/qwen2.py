"""Qwen2: a Llama with biases on queries, keys and values."""

from typing import Any

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama
from nemo_kd.architecture.families.family import Family
from nemo_kd.architecture.settings import Fields, Settings


def read_window(config: Settings) -> Fields:
    """Qwen gives the window to its later layers only. Here it applies to all or none."""
    if not config.flag("use_sliding_window") or "sliding_window" not in config:
        return {}
    first = config.integer("max_window_layers", 28)
    layers = range(config.integer("num_hidden_layers"))
    kinds = config.get("layer_types", ["sliding_attention" if layer >= first else "full_attention" for layer in layers])
    if "sliding_attention" not in kinds:
        return {}
    if "full_attention" in kinds:
        raise config.error("use_sliding_window", "A window in only some of the layers isn't supported.")
    return {"sliding_window": config.integer("sliding_window")}


def write_window(arch: Architecture) -> dict[str, Any]:
    window = arch.sliding_window
    return {"use_sliding_window": window is not None, "sliding_window": window, "max_window_layers": 0}


def read_config(config: Settings) -> Fields:
    return llama.read_decoder(config) | llama.read_rope(config) | read_window(config) | {"add_qkv_bias": True}


def write_config(arch: Architecture) -> dict[str, Any]:
    return llama.write_decoder(arch) | llama.write_rope(arch) | write_window(arch)


QWEN2 = Family(
    model_type="qwen2", class_prefix="Qwen2", read_config=read_config, write_config=write_config, modules=llama.MODULES
)
