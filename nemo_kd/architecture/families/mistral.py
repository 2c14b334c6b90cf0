"""Mistral: a Llama with a sliding window."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, rope
from nemo_kd.architecture.families.family import ConfigJson, Family
from nemo_kd.architecture.settings import ArchFields, Settings


def read_window(config: Settings, kinds: list[str]) -> ArchFields:
    """The window of a model whose layers are of these kinds. Here it applies to all of them or to none."""
    window = config.integer("sliding_window") if "sliding_window" in config.values else 4096  # null turns it off
    return {"sliding_window": window if "sliding_attention" in kinds else None}


def read_config(config: Settings) -> ArchFields:
    kinds = config.sequence("layer_types") or ["sliding_attention"]
    return llama.read_decoder(config) | rope.read_rope(config) | read_window(config, kinds)


def write_config(arch: Architecture) -> ConfigJson:
    return llama.write_decoder(arch) | rope.write_rope(arch) | {"sliding_window": arch.sliding_window}


FAMILY = Family("mistral", "Mistral", read_config, write_config, llama.MODULES)
