"""Rotary positions, as transformers 4 (`rope_theta`, `rope_scaling`) and 5 (`rope_parameters`) spell them."""

import logging
from typing import Any

from nemo_kd.architecture.description import Architecture, Llama3RopeScaling
from nemo_kd.architecture.settings import Fields, Settings

logger = logging.getLogger(__name__)
_KINDS = {kind: kind for kind in ("default", "linear", "llama3")}


def read_rope(config: Settings, default_base: float = 10000.0, default_share: float | None = None) -> Fields:
    """A family that has no `default_share` rotates whole heads."""
    keys = [key for key in ("rope_scaling", "rope_parameters") if config.get(key)]  # both releases prefer the first
    rope = config.section(keys[0] if keys else "rope_scaling")
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise config.error(keys[0], "Settings for each kind of layer aren't supported.")
    stated = {
        "rope_theta": _inner_or_outer(rope, config, "rope_theta", default_base),
        "partial_rotary_factor": _inner_or_outer(rope, config, "partial_rotary_factor", default_share or 1.0),
    }
    if keys[1:] and any(config.section(keys[1]).read_all().get(key, value) != value for key, value in stated.items()):
        raise config.error(keys[1], "transformers would drop those beside rope_scaling. Merge the two into one.")
    if default_share is None:
        Settings(stated, config.where).allow_only({"partial_rotary_factor": 1.0})
    own = {"rotary_base": stated["rope_theta"], "rotary_percent": stated["partial_rotary_factor"]}
    return own | _read_scaling(rope, config)


def _inner_or_outer(rope: Settings, config: Settings, key: str, default: float) -> float:
    value = rope.number(key, config.number(key, default))
    if value != config.number(key, value):
        logger.warning(f"{rope.where} has {key}={value}. As in transformers 5, it overrides the {key} outside it.")
    return value


def _read_scaling(rope: Settings, config: Settings) -> Fields:
    if "rope_type" in rope and rope.get("type", rope.get("rope_type")) != rope.get("rope_type"):
        raise rope.error("type", "transformers 4 follows that, and 5 follows rope_type. Remove one of them.")
    kind = rope.choice(rope.spelling("rope_type", "type"), _KINDS, "default")
    if kind == "linear":
        rope.require("factor")
        return {"seq_len_interpolation_factor": rope.number("factor")}
    if kind == "llama3":
        rope.require("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        length = rope.integer("original_max_position_embeddings")
        config.allow_only({"original_max_position_embeddings": length})  # transformers 5 alone would prefer it
        factors = {key: rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor")}
        return {"rope_scaling": Llama3RopeScaling(**factors, original_length=length)}
    return {}


def write_rope(arch: Architecture) -> dict[str, Any]:
    scaling = None
    if arch.rope_scaling:
        scaling = {
            "rope_type": "llama3",
            "factor": arch.rope_scaling.factor,
            "low_freq_factor": arch.rope_scaling.low_freq_factor,
            "high_freq_factor": arch.rope_scaling.high_freq_factor,
            "original_max_position_embeddings": arch.rope_scaling.original_length,
        }
    elif arch.seq_len_interpolation_factor:
        scaling = {"rope_type": "linear", "factor": float(arch.seq_len_interpolation_factor)}
    return {"rope_theta": arch.rotary_base, "rope_scaling": scaling}
