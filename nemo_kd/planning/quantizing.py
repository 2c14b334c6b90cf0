"""`student.quantize` outside the ranks: what it names, and what it needs."""

from collections.abc import Iterator
from typing import Any

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.families import nearest_family
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, UserError, did_you_mean, unused

_SHORT_NAMES = {"int8": "INT8_DEFAULT_CFG", "int4": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8": "FP8_DEFAULT_CFG"}


def quantization_config(name: str) -> dict[str, Any]:
    import modelopt.torch.quantization as mtq

    full = _SHORT_NAMES.get(name.lower(), name.upper())
    full = full if full.endswith("_CFG") else f"{full}_CFG"
    known = sorted(choice for choice in mtq.config.choices if "KV" not in choice)
    if full not in known:
        hint = did_you_mean(full, known)
        raise UserError(f"student.quantize={name} is unknown.{hint} Choose from {', '.join([*_SHORT_NAMES, *known])}.")
    return getattr(mtq, full)


def quantizing_problems(config: RunConfig, student: Architecture, quantized: list[str]) -> Iterator[Problem | str]:
    """`quantized` lists the roles whose checkpoints carry quantizers."""
    name, tp = config.student.quantize, config.parallel.tp
    if (name or quantized) and config.parallel.interleaved:
        yield "ModelOpt keeps no quantizer state under interleaving. Remove parallel.vpp."
    if name and "student" in quantized:
        yield unused("student.quantize", "on a student.path that is quantized already, and stays so. Remove it.")
    unusual = student.num_moe_experts or student.hybrid_override_pattern or nearest_family(student).transposed
    if unusual and (name or "student" in quantized):
        yield "Only dense transformers other than GPT-2 can be quantized students."
    if name:
        weights = quantization_config(name)["quant_cfg"].get("*weight_quantizer", {})
        block = max(
            (each.get("block_sizes") or {}).get(-1) or 1
            for each in (weights if isinstance(weights, list) else [weights])
        )
        columns = (student.ffn_hidden_size, student.num_attention_heads * student.kv_channels)
        if tp > 1 and any(size % (tp * block) for size in columns):
            yield config.invalid(
                "parallel.tp", f"would cut through the blocks of {block} weights that {name} scales. Lower it."
            )
