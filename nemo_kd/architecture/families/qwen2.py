"""Qwen2: a Llama with biases on queries, keys and values."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, rope
from nemo_kd.architecture.families.family import ConfigJson, Family, layer_numbers, layer_types, read_windows
from nemo_kd.architecture.settings import ArchFields, Settings


def read_window(config: Settings) -> ArchFields:
    """Qwen gives the window to its later layers only."""
    first = config.integer("max_window_layers", 28)
    windowed = read_windows(config, (layer >= first for layer in layer_numbers(config)))
    return windowed if config.flag("use_sliding_window") else {}


def write_window(arch: Architecture) -> ConfigJson:
    window = arch.sliding_window
    kinds = {"layer_types": layer_types(arch)} if arch.full_attention_layers else {}
    return {"use_sliding_window": window is not None, "sliding_window": window, "max_window_layers": 0} | kinds


def read_config(config: Settings) -> ArchFields:
    return llama.read_decoder(config) | rope.read_rope(config) | read_window(config) | {"add_qkv_bias": True}


def write_config(arch: Architecture) -> ConfigJson:
    return llama.write_decoder(arch) | rope.write_rope(arch) | write_window(arch)


FAMILY = Family("qwen2", "Qwen2", read_config, write_config, llama.MODULES)
