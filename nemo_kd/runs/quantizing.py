"""`student.quantize` outside the ranks: what it names, what it needs, and the export that keeps its result."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.families import nearest_family
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.formats.hf import for_hf_modules
from nemo_kd.checkpoints.quantizers import modelopt_state, quantizer_tensors
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError, did_you_mean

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


def quantizing_problems(config: RunConfig, student: Architecture, quantized: list[str]) -> Iterator[str]:
    """`quantized` lists the roles whose checkpoints carry quantizers."""
    name, tp = config.student.quantize, config.parallel.tp
    if (name or quantized) and config.parallel.interleaved:
        yield "ModelOpt keeps no quantizer state under interleaving. Remove parallel.vpp."
    if name and "student" in quantized:
        yield f"student.quantize={name} doesn't apply: student.path is quantized already, and stays so. Remove it."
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
            yield f"parallel.tp={tp} would cut through the blocks of {block} weights that {name} scales. Lower it."


def add_quantizers(student: Model, folder: Path) -> None:
    """Give an exported student the quantizers of its checkpoint, as ModelOpt saves a Hugging Face model's."""
    import modelopt.torch.opt as mto
    import modelopt.torch.quantization as mtq
    import torch
    import transformers

    assert student.path is not None
    modes = dict((modelopt_state(student.path / "weights") or {})["modelopt_state_dict"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    mto.apply_mode(model, [("quantize", modes["quantize"]["config"])])
    mtq.model_calib.max_calibrate(model)  # gives each weight's ranges their shape
    for key, values in quantizer_tensors(student.path / "weights").items():
        module, quantizer, buffer = re.split(r"\.(\w+_quantizer(?:\.\d+)?)\._", key)
        by_row = quantizer.startswith("weight") and values.numel() > 1
        for name, part in for_hf_modules(student, module, values, by_row=by_row).items():
            target = model.get_submodule(f"{name}.{quantizer}")
            shaped = getattr(target, buffer)
            setattr(target, buffer, part.squeeze().clone() if shaped is None else part.reshape(shaped.shape).clone())
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # the model's weights are mapped from the old files
        model.save_pretrained(scratch)
        for file in list(folder.glob("model*.safetensors*")):
            file.unlink()
        for file in Path(scratch).glob("model*.safetensors*"):
            file.rename(folder / file.name)
    torch.save(mto.modelopt_state(model), folder / "modelopt_state.pth")
