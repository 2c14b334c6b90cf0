"""The `config.json` of a model with fewer layers, neurons or experts. Each family has its own keys for those."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_kd.backends.transformers.architecture import TransformersArchitecture

_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "num_blocks")
EXPERT_COUNTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
_OF_EXPERTS = ("moe_intermediate_size", "expert_ffn_hidden_size")
_OF_MLPS = (
    *("intermediate_size", "shared_intermediate_size", "block_ff_dim", "ffn_hidden_size", "n_inner", "d_inner"),
    *("ffn_dim", "decoder_ffn_dim"),
)
_LAYER_NUMBERS = (
    *("attn_layer_indices", "full_attn_idxs", "mlp_only_layers", "moe_layers", "cross_attention_layers"),
    "hybrid_layer_ids",
)
_FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers")
_BY_LAYER_WORDS = ("layer", "pattern", "block_type", "intermediate_size", "moe")


def resized_config(arch: "TransformersArchitecture", layers: Sequence[int], sizes: Mapping[str, int]) -> dict[str, Any]:
    """The file's own spelling stays, so that every program that read the source reads this."""
    whole, config = json.loads(arch.config_json), arch.skeleton.config.get_text_config()
    text = whole["text_config"] if whole.get("text_config") else whole
    # What the file leaves to a rule, such as a window in every second layer, has to be spelt out.
    known = json.loads(config.to_json_string(use_diff=False)) | text
    if len(layers) < arch.num_layers:
        text |= _by_layer(known, arch.num_layers, layers)
        text |= {key: len(layers) for key in _DEPTHS if known.get(key) == arch.num_layers}
    if experts := sizes.get("num_experts"):
        text |= {key: experts for key in EXPERT_COUNTS if known.get(key) == arch.num_experts}
    if neurons := sizes.get("ffn_hidden_size"):
        text |= _narrowed(known, arch, neurons)
    return whole


def _narrowed(known: dict[str, Any], arch: "TransformersArchitecture", neurons: int) -> dict[str, Any]:
    if "block_auto_adjust_ff_dim" in known and not arch.num_experts:  # LFM2 works its width out from another
        keys = [key for key in _OF_MLPS if key in known]
        return dict.fromkeys(keys, neurons) | {"block_auto_adjust_ff_dim": False}
    own = [key for key in _OF_EXPERTS if arch.num_experts and known.get(key) == arch.ffn_hidden_size]
    keys = [key for key in _OF_MLPS if key in known and known[key] in (arch.ffn_hidden_size, None)]
    return dict.fromkeys(own or keys[: 1 if arch.num_experts else None], neurons)


def _by_layer(known: dict[str, Any], depth: int, layers: Sequence[int]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for key, value in known.items():
        if key in _LAYER_NUMBERS and isinstance(value, list):
            changes[key] = [new for new, old in enumerate(layers) if old in value]
        elif key in _FIRST_LAYERS and isinstance(value, int):
            changes[key] = sum(old < value for old in layers)
        elif key == "num_kv_shared_layers" and value:
            changes[key] = sum(old >= depth - value for old in layers)
        elif key == "per_layer_config" and value:
            by_number = {int(number): own for number, own in value.items()}
            changes[key] = {str(new): by_number[old] for new, old in enumerate(layers) if old in by_number}
        elif isinstance(value, list) and len(value) == depth and any(word in key for word in _BY_LAYER_WORDS):
            changes[key] = [value[old] for old in layers]
        elif key == "hybrid_override_pattern" and isinstance(value, str):
            changes[key] = "".join(value[old] for old in layers)
    return changes
