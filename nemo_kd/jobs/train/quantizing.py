"""`student.quantize` outside the ranks: what it names, and what it needs."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.families import nearest_family
from nemo_kd.checkpoints import open_model
from nemo_kd.checkpoints.quantizers import quantize_config
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, UserError, did_you_mean, unused
from nemo_kd.export.compressed import obstacle
from nemo_kd.export.scheme import (
    FC2,
    INT8_PER_TOKEN,
    LINEAR_LAYERS,
    block_sizes,
    modelopt_config,
    row_factors,
    scheme_of,
)
from nemo_kd.portable.startup import import_megatron

log = logging.getLogger(__name__)
_SHORT_NAMES = {"int8": INT8_PER_TOKEN, "int4": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8": "FP8_DEFAULT_CFG"}


def quantization_config(name: str) -> dict[str, Any]:
    mtq = import_megatron("modelopt.torch.quantization")
    full = _SHORT_NAMES.get(name.lower(), name.upper())
    full = full if full.endswith("_CFG") else f"{full}_CFG"
    known = sorted(choice for choice in (*mtq.config.choices, INT8_PER_TOKEN) if "KV" not in choice)
    if full not in known:
        hint = did_you_mean(full, known)
        raise UserError(f"student.quantize={name} is unknown.{hint} Choose from {', '.join([*_SHORT_NAMES, *known])}.")
    return modelopt_config(full)


def quantizing_problems(config: RunConfig, student: Architecture, quantized: list[str]) -> Iterator[Problem | str]:
    """`quantized` lists the roles whose checkpoints carry quantizers."""
    name = config.student.quantize
    if (name or quantized) and config.parallel.interleaved:
        yield "ModelOpt keeps no quantizer state under interleaving. Remove parallel.vpp."
    if not student.is_native:
        return
    if config.student.lora.rank and "student" in quantized:
        yield config.invalid("student.lora.rank", "can't adapt a student that is quantized. Remove it.")
    if name and "student" in quantized:
        yield unused("student.quantize", "on a student.path that is quantized already, and stays so. Remove it.")
    unusual = student.num_moe_experts or student.hybrid_override_pattern or nearest_family(student).transposed
    if unusual and (name or "student" in quantized):
        yield "Only dense transformers other than GPT-2 can be quantized students."
    elif name:
        _warn_of_packing(quantization_config(name), student)
        yield from block_problems(config, student)
    elif "student" in quantized and (kept := quantize_config(open_model(config.student.path or ""))):
        _warn_of_packing(kept, student)


def block_problems(config: RunConfig, student: Architecture) -> Iterator[Problem]:
    sizes = block_sizes(quantization_config(config.student.quantize)) if config.student.quantize else {}
    tp, queries = config.parallel.tp, student.num_attention_heads * student.kv_channels
    fused = queries + 2 * student.num_query_groups * student.kv_channels
    for axis, split in ((-1, (student.ffn_hidden_size, queries)), (-2, (student.ffn_hidden_size, fused))):
        if tp > 1 and any(size % (tp * (block := sizes.get(axis) or 1)) for size in split):
            reason = f"would cut through the blocks of {block} weights that {config.student.quantize} scales. Lower it."
            yield config.invalid("parallel.tp", reason)


def _warn_of_packing(quantization: dict[str, Any], student: Architecture) -> None:
    if reason := obstacle(quantization, student):
        log.warning("This run will write no hf_quantized/: %s", reason)
        return
    scheme = scheme_of(quantization, student)
    assert scheme is not None
    if narrow := [layer for layer in LINEAR_LAYERS if not scheme.fitted(student, layer)]:
        log.warning("In hf_quantized/, %s won't be packed. Choose widths that are multiples of 32.", ", ".join(narrow))
    if quantization.get("algorithm", "max") != "max" and row_factors(student, FC2, torch.ones(1)) is None:
        log.warning(
            "In hf_quantized/, %s won't be packed, as %s without a gate leaves no place for the factors of SmoothQuant "
            "or AWQ. Choose student.quantize=int8 or int4.",
            *(FC2, student.activation),
        )
    if sizes := scheme.unserved_blocks(student):
        log.warning(
            "hf_quantized/ will load in transformers, but may not in vLLM: the shape leaves blocks of %s weights "
            "to each scale. Choose sizes that are multiples of 128, or student.quantize=int8 or fp8.",
            " and ".join(sizes),
        )
