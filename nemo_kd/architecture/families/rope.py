"""Rotary positions, as transformers 4 (`rope_theta`, `rope_scaling`) and 5 (`rope_parameters`) spell them."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.rotary import Llama3RopeScaling, YarnScaling
from nemo_kd.architecture.settings import ArchFields, Settings

logger = logging.getLogger(__name__)
Scalings = Mapping[str, Callable[[Settings, Settings], ArchFields]]
"""For each `rope_type`, what reads its section, given that and the whole config."""
_ORIGINAL = "original_max_position_embeddings"


def read_rope(
    config: Settings, default_base: float = 1e4, default_share: float | None = None, scalings: Scalings | None = None
) -> ArchFields:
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
    return own | _read_scaling(rope, config, scalings or _SCALINGS)


def _inner_or_outer(rope: Settings, config: Settings, key: str, default: float) -> float:
    value = rope.number(key, config.number(key, default))
    if value != config.number(key, value):
        logger.warning(f"{rope.where} has {key}={value}. As in transformers 5, it overrides the {key} outside it.")
    return value


def _read_scaling(rope: Settings, config: Settings, scalings: Scalings) -> ArchFields:
    if "rope_type" in rope and rope.get("type", rope.get("rope_type")) != rope.get("rope_type"):
        raise rope.error("type", "transformers 4 follows that, and 5 follows rope_type. Remove one of them.")
    return rope.choice(rope.spelling("rope_type", "type"), scalings, "default")(rope, config)


def _read_linear(rope: Settings, config: Settings) -> ArchFields:
    rope.require("factor")
    return {"seq_len_interpolation_factor": rope.number("factor")}


def _read_llama3(rope: Settings, config: Settings) -> ArchFields:
    rope.require("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)
    factors = {key: rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor")}
    return {"rope_scaling": Llama3RopeScaling(**factors, original_length=_original_length(rope, config))}


def _read_yarn(rope: Settings, config: Settings) -> ArchFields:
    rope.require("factor")
    factor, weights = rope.number("factor"), [rope.number(key) for key in ("mscale", "mscale_all_dim")]
    usual = _yarn_gain(factor, weights[0]) / _yarn_gain(factor, weights[1]) if all(weights) else _yarn_gain(factor)
    scaling = YarnScaling(
        factor=factor,
        original_length=_original_length(rope, config),
        attention_factor=rope.number("attention_factor", usual),
        beta_fast=rope.number("beta_fast") or 32.0,
        beta_slow=rope.number("beta_slow") or 1.0,
        truncate=rope.flag("truncate", True),
    )
    return {"rope_scaling": scaling}


def _yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * math.log(max(factor, 1)) + 1


def _original_length(rope: Settings, config: Settings) -> int:
    if _ORIGINAL not in rope:
        config.require("max_position_embeddings")
    length = rope.integer(_ORIGINAL, config.integer("max_position_embeddings"))
    config.allow_only({_ORIGINAL: length})  # transformers 5 alone would prefer it
    return int(length)


_SCALINGS: Scalings = {"default": lambda *_: {}, "linear": _read_linear, "llama3": _read_llama3, "yarn": _read_yarn}


def write_rope(arch: Architecture) -> dict[str, Any]:
    scaling, written = arch.rope_scaling, None
    if isinstance(scaling, Llama3RopeScaling | YarnScaling):
        written = {"rope_type": "yarn" if isinstance(scaling, YarnScaling) else "llama3"} | asdict(scaling)
        written[_ORIGINAL] = written.pop("original_length")
        # Not every server knows these two.
        for key, usual in {"attention_factor": _yarn_gain(scaling.factor), "truncate": True}.items():
            if written.get(key) == usual:
                del written[key]
    elif arch.seq_len_interpolation_factor:
        written = {"rope_type": "linear", "factor": float(arch.seq_len_interpolation_factor)}
    return {"rope_theta": arch.rotary_base, "rope_scaling": written}
