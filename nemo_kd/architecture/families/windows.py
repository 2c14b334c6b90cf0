"""Sliding windows, which a model may have in only some of its layers."""

from collections.abc import Iterable

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.settings import ArchFields, Settings

FULL, SLIDING = "full_attention", "sliding_attention"


def read_windows(config: Settings, usual: Iterable[bool], default: int | None = 4096) -> ArchFields:
    """`usual` says for each layer whether it has the window, unless the config has `layer_types`."""
    kinds = config.sequence("layer_types") or [SLIDING if slides else FULL for slides in usual]
    window = config.integer("sliding_window") if "sliding_window" in config.values else default  # null turns it off
    full = tuple(layer for layer, kind in enumerate(kinds) if kind != SLIDING)
    return {"sliding_window": window if SLIDING in kinds else None, "full_attention_layers": full}


def layers(config: Settings) -> range:
    return range(config.integer("num_hidden_layers", 0))


def layer_types(arch: Architecture) -> list[str]:
    return [SLIDING if arch.window(layer) else FULL for layer in range(arch.num_layers)]
