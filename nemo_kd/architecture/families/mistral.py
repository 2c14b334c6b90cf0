"""Mistral: a Llama with a sliding window."""

from typing import Any

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama
from nemo_kd.architecture.families.family import Family
from nemo_kd.architecture.settings import Fields, Settings


def read_config(config: Settings) -> Fields:
    window = config.integer("sliding_window") if "sliding_window" in config.values else 4096  # null turns it off
    return llama.read_decoder(config) | llama.read_rope(config) | {"sliding_window": window}


def write_config(arch: Architecture) -> dict[str, Any]:
    return llama.write_decoder(arch) | llama.write_rope(arch) | {"sliding_window": arch.sliding_window}


MISTRAL = Family(
    model_type="mistral",
    class_prefix="Mistral",
    read_config=read_config,
    write_config=write_config,
    modules=llama.MODULES,
)
