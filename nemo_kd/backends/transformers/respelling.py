"""A config of transformers 5 in the spelling of 4.57, which takes a default for each key that it doesn't know."""

import math
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nemo_kd.architecture.families.family import FULL, SLIDING
from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints.storage.stored import write_json

_BASE, _SHARE, _ORIGINAL = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
# For a setting of 5, the names that 4.57's families have for it.
_NAMES = {
    _BASE: ("global_rope_theta", "rotary_emb_base", _BASE),
    _SHARE: ("rotary_pct", _SHARE),
    SLIDING: ("rope_local_base_freq",),
}
_LAYER_KINDS = {"linear_attention": "mamba", FULL: "attention"}
# Settings of 5, at the values that are fixed in the code of those families of 4.57 that lack them.
_FIXED = {
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "time_step_limit": [0.0, math.inf],
    "use_bidirectional_attention": False,
    "per_layer_config": {},
}
_WAY_OUT = "transformers 4.57 would compute this family without that. Choose another model."


def has_rope_of_5(config: Settings) -> bool:
    return bool(config.get("rope_parameters")) or any(key in config.section("rope_scaling") for key in (_BASE, _SHARE))


def config_in_4(config: Settings) -> Any:
    """An object of the installed 4.57. What that release has no words for is refused."""
    import transformers

    values = _with_floats(dict(config.values))
    kind, text, where = transformers.CONFIG_MAPPING[values["model_type"]], values, config.where
    if values.get("text_config") and "text_config" in kind.sub_configs:
        text, where = values["text_config"], config.section("text_config").where
        is_any = (own := kind.sub_configs["text_config"]) is transformers.AutoConfig
        kind = transformers.CONFIG_MAPPING[text.get("model_type") or kind().text_config.model_type] if is_any else own
    stated, known = Settings(dict(text), where), vars(kind()).keys()
    text |= _layers(stated, kind, known)
    if rope := _rope(stated, known) if has_rope_of_5(stated) else {}:
        for key in ("rope_parameters", "rope_scaling"):
            text.pop(key, None)
    with tempfile.TemporaryDirectory() as folder:  # only from a file does AutoConfig choose the class by every key
        write_json(Path(folder, "config.json"), values)
        made = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    made.get_text_config().update(rope)  # only now, as some classes accept fewer scalings than their models compute
    return made


def _layers(config: Settings, kind: Any, known: Collection[str]) -> dict[str, Any]:
    values = {}
    for key, fixed in _FIXED.items():
        if key not in known and config.get(key, fixed) != fixed:
            raise config.error(key, _WAY_OUT)
    if "num_local_experts" in config and "num_local_experts" not in known and "num_experts" in known:
        values["num_experts"] = config.get("num_local_experts")
    if "layers_block_type" in known or hasattr(kind, "layers_block_type"):
        for key in filter(config.get, ("layer_types", "layers_block_type")):
            values[key] = [_LAYER_KINDS.get(layer, layer) for layer in config.sequence(key)]
    # 4.57 opens such a Mistral as a Ministral.
    elif len(set(config.sequence("layer_types"))) > 1 and "layer_types" not in known and kind.model_type != "mistral":
        raise config.error("layer_types", _WAY_OUT)
    return values


def _rope(config: Settings, known: Collection[str]) -> dict[str, Any]:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # as 5 chooses
    rope, dropped = config.section(key), config.section("rope_parameters")
    kept = {"rope_type": "default"} | {name: config.get(name) for name in (_BASE, _SHARE)}  # a scaling may replace none
    if any(value not in (rope.get(name), kept.get(name)) for name, value in dropped.values.items()):
        raise config.error("rope_parameters", "transformers would drop those beside rope_scaling. Merge the two.")
    stated = {}
    if any(isinstance(value, dict) for value in rope.values.values()):
        others, local, rope = rope.values.keys() - {FULL, SLIDING}, rope.section(SLIDING), rope.section(FULL)
        # 4.57 scales the full layers alone, but in a class with `global_rope_theta` all layers rotate alike.
        is_plain = local.get("rope_type", "default") == "default" and local.get(_SHARE, 1) == rope.get(_SHARE, 1)
        if others or not (local.values == rope.values if "global_rope_theta" in known else is_plain):
            raise config.error(key, _WAY_OUT)
        if local.get(_BASE) != rope.get(_BASE) or any(name in known for name in _NAMES[SLIDING]):
            stated[SLIDING] = local.get(_BASE)
    scaling = dict(rope.values)
    stated |= {name: scaling.pop(name, None) for name in (_BASE, _SHARE)}
    values: dict[str, Any] = {}
    for setting, value in stated.items():
        names = [name for name in _NAMES[setting] if name in known]
        if not names and value not in (None, 1):
            raise config.error(key, _WAY_OUT)
        values |= dict.fromkeys(names if value else (), value)
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "default":
        return values | {"rope_scaling": None}
    if kind == "longrope":  # 4.57 looks for the original length outside, and then passes over `factor`
        longest = config.integer("max_position_embeddings")
        values[_ORIGINAL] = scaling[_ORIGINAL] = original = config.integer(_ORIGINAL, rope.integer(_ORIGINAL, longest))
        gain = math.sqrt(1 + math.log(max(rope.number("factor", longest / original), 1), original))
        scaling["attention_factor"] = rope.number("attention_factor", gain)
    return values | {"rope_scaling": scaling | {"rope_type": kind, "type": kind}}


def _with_floats(value: Any) -> Any:
    """5 writes infinity as `{"__float__": "Infinity"}`."""
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else {k: _with_floats(v) for k, v in value.items()}
    return list(map(_with_floats, value)) if isinstance(value, list) else value
