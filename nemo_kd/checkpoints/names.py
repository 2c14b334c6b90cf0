"""Megatron's spellings of a tensor's name: legacy, Transformer Engine's, and the local spec's, which we use."""

import re
from collections.abc import Iterable
from typing import Any

from nemo_kd.checkpoints.model import Names

_WRAPPERS = re.compile(r"^((module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_NOT_WEIGHTS = re.compile(
    r"_extra_state|kd_projections|\.lora\.|^rng_state|^rerun_state_machine|rotary_(pos_)?emb\.inv_freq"
    r"|_quantizer\.|_teacher_model\.|_loss_modules\."  # ModelOpt's
)

# Each pair is (the local spec's, the other). A name passes through all the pairs of its table.
_TRANSFORMER_ENGINE = [
    (".input_layernorm.", ".self_attention.linear_qkv.layer_norm_"),
    (".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_"),
]
_LEGACY = [
    (".input_layernorm.", ".input_norm."),
    (".pre_mlp_layernorm.", ".post_attention_norm."),
    (".final_layernorm.", ".final_norm."),
    (".self_attention.linear_qkv.", ".self_attention.query_key_value."),
    (".self_attention.linear_proj.", ".self_attention.dense."),
    (".mlp.linear_fc1.", ".mlp.dense_h_to_4h."),
    (".mlp.linear_fc2.", ".mlp.dense_4h_to_h."),
]
_OLDER_LEGACY = [
    (".self_attention.", ".attention."),
    (".post_attention_norm.", ".post_attention_layernorm."),
    # The legacy model class, built from Transformer Engine's layers.
    (".input_norm.", ".self_attention.layernorm_qkv.layer_norm_"),
    (".self_attention.query_key_value.", ".self_attention.layernorm_qkv."),
    (".self_attention.dense.", ".self_attention.proj."),
    (".post_attention_norm.", ".layernorm_mlp.layer_norm_"),
    (".mlp.dense_h_to_4h.", ".layernorm_mlp.fc1_"),
    (".mlp.dense_4h_to_h.", ".layernorm_mlp.fc2_"),
]
_OUTSIDE_THE_STACK = [
    (r"^word_embeddings(_for_head)?\.", "output_layer."),  # the last stage's copy of a tied embedding
    (r"^lm_head\.bias$", "output_layer.bias"),
    (r"^lm_head\.(norm|layernorm)\.", "lm_head.layer_norm."),
]


def without_wrappers(key: str) -> str:
    return _WRAPPERS.sub("", key)


def is_weight(key: str) -> bool:
    return not _NOT_WEIGHTS.search(key) and not key.startswith("optimizer.")


def naming_of(keys: Iterable[str]) -> Names:
    text = "\n".join(keys)
    if "language_model." in text:
        return "legacy"
    return "transformer_engine" if re.search(r"(linear_qkv|in_proj)\.layer_norm_", text) else "local"


def to_local(key: str) -> str:
    name = without_wrappers(key)
    if name.startswith("language_model."):
        name = re.sub(r"^(encoder|transformer)\.", "decoder.", name.removeprefix("language_model."))
        for ours, theirs in _OLDER_LEGACY + _LEGACY:
            name = name.replace(theirs, ours)
    for ours, theirs in [*_TRANSFORMER_ENGINE, (".norm.", ".mixer.in_proj.layer_norm_")]:
        name = name.replace(theirs, ours)
    for pattern, replacement in [(r"^encoder\.", "decoder."), *_OUTSIDE_THE_STACK]:  # BERT's stack is its `encoder`
        name = re.sub(pattern, replacement, name)
    # Grouped experts hold `linear_fc1.weight3` for expert 3.
    return re.sub(r"experts\.(linear_fc\d)\.(weight|bias)(\d+)$", r"experts.local_experts.\3.\1.\2", name)


def to_transformer_engine(name: str, *, has_experts: bool) -> str:
    """It fuses each norm into the linear layer that follows, except before a router."""
    for ours, theirs in _TRANSFORMER_ENGINE[:1] if has_experts else _TRANSFORMER_ENGINE:
        name = name.replace(ours, theirs)
    return re.sub(r"(?<=\d)\.norm\.", ".mixer.in_proj.layer_norm_", name)


def legacy_path(name: str, *, tied: bool) -> list[str]:
    """The keys that lead to a tensor in a legacy model's nested dict."""
    owner, rest = name.split(".", 1)
    if owner == "decoder":
        for ours, theirs in _LEGACY:
            name = name.replace(ours, theirs)
        return ["language_model", "encoder", name.removeprefix("decoder.")]
    if owner == "embedding":
        return ["language_model", *name.split(".")]
    if name == "output_layer.bias":
        return ["lm_head", "bias"]
    if owner == "output_layer" and tied:
        return ["word_embeddings_for_head", rest]
    if owner in ("output_layer", "pooler"):
        return ["language_model", owner, rest]
    return [owner, rest.replace("layer_norm.", "norm.")]


def flatten(tree: dict[Any, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Dotted keys and their values. A key appears twice if it is stored both flat and nested."""
    pairs = []
    for key, value in tree.items():
        pairs += flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
    return pairs
