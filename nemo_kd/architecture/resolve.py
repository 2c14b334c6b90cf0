"""Completing an architecture from what a checkpoint's tensors show."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields

from nemo_kd.architecture.description import ATTENTION, MAMBA, MLP, Architecture
from nemo_kd.architecture.settings import Fields, build
from nemo_kd.architecture.tensors import EMBEDDING, OUTPUT, POSITIONS, Shape
from nemo_kd.errors import UserError

# What a complete description (args, a NeMo 2 config) means by leaving a setting out.
DEFAULTS: Fields = {
    field.name: field.default
    for field in fields(Architecture)
    if field.default is not MISSING and field.name != "hybrid_override_pattern"  # ratios can stand for the pattern
}
_USUAL_LENGTH = 4096
# No tensor shows these, and no value is so usual that leaving one out could mean it. Each with an example.
_TO_BE_STATED = {
    "layernorm_epsilon": "1.0e-5",
    "normalization": "layernorm or layernorm1p",
    "activation": "swiglu, gelu or squared-relu",
    "position_embedding_type": "rope or none",
    "rotary_base": "10000",
    "rotary_percent": "1.0 or 0.5",
    "moe_router_topk": "2",
}


def resolve(stated: Fields, shapes: Mapping[str, Shape], where: object) -> Architecture:
    """Take each setting from the files, or else from the tensors. A feature that neither names is absent."""
    if EMBEDDING not in shapes:
        raise UserError(f"{where} lacks the tensor {EMBEDDING}. Is it a whole checkpoint of a language model?")
    known = _shown_by_tensors(stated, shapes) | stated
    arch = build({"max_positions": _USUAL_LENGTH} | known, where)
    has_layer_norm, has_rope = arch.normalization == "LayerNorm", arch.position_embedding_type == "rope"
    has_effect = {
        "normalization": has_layer_norm,
        "activation": arch.has(MLP),
        "position_embedding_type": arch.has(MAMBA) and arch.has(ATTENTION),
        "rotary_base": has_rope,
        "rotary_percent": has_rope and has_layer_norm,  # as Nemotron and GPT-NeoX rotate only a part of each head
        "moe_router_topk": arch.num_moe_experts,
    }
    # The tensors show a LayerNorm, but not whether its gains are stored less one.
    given = set(known) - ({"normalization"} if "layernorm_zero_centered_gamma" not in known else set())
    if lacking := [name for name in _TO_BE_STATED if name not in given and has_effect.get(name, True)]:
        keys = ", ".join(f"{name} (such as {_TO_BE_STATED[name]})" for name in lacking)
        raise UserError(
            f"{where} doesn't say all that it computes. Add to its model_config.yaml, with the values that it was "
            f"trained with: {keys}. If it has RoPE scaling, partial rotation or a sliding window, add those too."
        )
    return arch


def _shown_by_tensors(stated: Fields, shapes: Mapping[str, Shape]) -> Fields:
    def first(pattern: str) -> Shape:
        return next((shape for name, shape in shapes.items() if re.search(pattern, name)), ())

    shown: Fields = {
        "vocab_size": shapes[EMBEDDING][0],
        "share_embeddings_and_output_weights": OUTPUT not in shapes,
        "normalization": "LayerNorm" if first(r"final_(layer)?norm\.bias") else "RMSNorm",
        "add_bias_linear": bool(first(r"linear_(proj|fc2)\.bias")),
        "add_qkv_bias": bool(first(r"linear_qkv\.bias")),
        "qk_layernorm": bool(first(r"q_layernorm\.weight")),
        "num_moe_experts": next(iter(first(r"router\.weight")), None),
        "mamba_num_heads": next(iter(first(r"mixer\.A_log")), None),
    }
    if POSITIONS in shapes:
        shown |= {"position_embedding_type": "learned_absolute", "max_positions": shapes[POSITIONS][0]}
    if fc1 := first(r"linear_fc1\.weight"):
        shown["gated_linear_unit"] = fc1[0] == 2 * stated["ffn_hidden_size"]
    qkv, projection = first(r"linear_qkv\.weight"), first(r"linear_proj\.weight")
    if qkv and projection and (channels := projection[-1] // max(stated["num_attention_heads"], 1)):
        shown |= {"kv_channels": channels, "num_query_groups": (qkv[0] - projection[-1]) // (2 * channels)}
    if first(r"\.mixer\."):
        symbols = {"mixer": MAMBA, "self_attention": ATTENTION, "mlp": MLP}
        matches = (re.match(r"decoder\.layers\.(\d+)\.(mixer|self_attention|mlp)\.", name) for name in shapes)
        blocks = {int(match[1]): symbols[match[2]] for match in matches if match}
        shown["hybrid_override_pattern"] = "".join(blocks.get(layer, MAMBA) for layer in range(stated["num_layers"]))
    return shown
