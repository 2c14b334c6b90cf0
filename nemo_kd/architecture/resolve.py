"""Completing an architecture from what a checkpoint's tensors show, and from the student."""

import logging
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields

from nemo_kd.architecture.description import ATTENTION, MAMBA, MLP, Architecture
from nemo_kd.architecture.settings import Fields, build
from nemo_kd.architecture.tensors import EMBEDDING, OUTPUT, POSITIONS, Shape
from nemo_kd.errors import UserError

logger = logging.getLogger(__name__)

# What a complete description (args, a NeMo 2 config) means by leaving a setting out.
DEFAULTS: Fields = {
    field.name: field.default
    for field in fields(Architecture)
    if field.default is not MISSING and field.name != "hybrid_override_pattern"  # ratios can stand for the pattern
}
# A file that says nothing of these comes from code that doesn't have them.
_NEVER_GUESSED: Fields = {field.name: field.default for field in fields(Architecture) if not field.repr}
_USUAL_LENGTH = 4096


def resolve(stated: Fields, shapes: Mapping[str, Shape], fallback: Architecture | None, where: object) -> Architecture:
    """Take each setting from the first that gives it: the files, the tensors, `fallback`, the usual value."""
    if EMBEDDING not in shapes:
        raise UserError(f"{where} lacks the tensor {EMBEDDING}. Is it a whole checkpoint of a language model?")
    known = _NEVER_GUESSED | _shown_by_tensors(stated, shapes) | stated
    usual = {"max_positions": _USUAL_LENGTH, "activation": "silu" if known.get("gated_linear_unit") else "gelu"}
    open_names = [name for name in DEFAULTS | usual if name not in known]
    source = {name: getattr(fallback, name) for name in open_names} if fallback else usual
    if source.get("position_embedding_type") == "learned_absolute":  # the tensors would have shown it
        source["position_embedding_type"] = "rope"
    arch = build(source | known, where)
    if taken := [f"{name}={getattr(arch, name)}" for name in open_names if _has_effect(arch, name)]:
        origin = "taken from the student" if fallback else "assumed"
        logger.warning(f"{where} doesn't give these settings, so they are {origin}: {', '.join(taken)}.")
    return arch


def _has_effect(arch: Architecture, name: str) -> bool:
    if name.startswith(("rotary", "rope", "seq_len")):
        return arch.position_embedding_type == "rope"
    if name.startswith("mamba"):
        return arch.has(MAMBA)
    return not name.startswith("moe") or arch.num_moe_experts is not None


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
