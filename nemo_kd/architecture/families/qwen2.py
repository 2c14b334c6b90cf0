"""Qwen2: a Llama with biases on queries, keys and values."""

from typing import Any

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, mistral, rope
from nemo_kd.architecture.families.family import Family
from nemo_kd.architecture.settings import Fields, Settings


def read_window(config: Settings) -> Fields:
    """Qwen gives the window to its later layers only."""
    first, layers = config.integer("max_window_layers", 28), range(config.integer("num_hidden_layers", 0))
    by_depth = ["sliding_attention" if layer >= first else "full_attention" for layer in layers]
    kinds = (config.sequence("layer_types") or by_depth) if config.flag("use_sliding_window") else []
    window = mistral.read_window(config, kinds)
    if window["sliding_window"] and "full_attention" in kinds:
        key = config.spelling("layer_types", "max_window_layers")
        raise config.error("use_sliding_window", f"By {key}, only some of the layers have it, which isn't supported.")
    return window


def write_window(arch: Architecture) -> dict[str, Any]:
    window = arch.sliding_window
    return {"use_sliding_window": window is not None, "sliding_window": window, "max_window_layers": 0}


def read_config(config: Settings) -> Fields:
    return llama.read_decoder(config) | rope.read_rope(config) | read_window(config) | {"add_qkv_bias": True}


def write_config(arch: Architecture) -> dict[str, Any]:
    return llama.write_decoder(arch) | rope.write_rope(arch) | write_window(arch)


QWEN2 = Family(
    model_type="qwen2", class_prefix="Qwen2", read_config=read_config, write_config=write_config, modules=llama.MODULES
)
