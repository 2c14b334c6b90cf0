"""The weights in a Hugging Face folder, under the names that a family gives them, however they were saved."""

import re
from pathlib import Path

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.families import Family
from nemo_kd.checkpoints.formats.hf_fp8 import Block, dequantized
from nemo_kd.checkpoints.formats.hf_tower import text_name
from nemo_kd.checkpoints.quantizers import with_input_factors
from nemo_kd.checkpoints.storage.safetensors_file import read_safetensors
from nemo_kd.checkpoints.storage.stored import Span, Stored, damaged
from nemo_kd.checkpoints.storage.text import read_json
from nemo_kd.checkpoints.storage.torch_file import read_torch_file
from nemo_kd.errors import UserError, refuse

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_BUFFERS = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|kd_projections|_quantizer\.")
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_NOT_PLAIN = {
    r"(_scale|_scale_inv|_scale_2|\.scales?|\.scale_weight|\.qweight|\.weight_packed|\.absmax|\.SCB)$": (
        "quantized, as to FP8 or INT4, although config.json has no quantization_config. Use the unquantized model, or "
        "multiply the scales in and save it as bf16."
    ),
    r"\.lora_[AB]\.": "saved with unmerged LoRA adapters. Call peft's merge_and_unload(), and save the model again.",
}
_FUSED_EXPERTS = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.experts\.(gate_up|down)_proj")
_ROUTER = re.compile(r"model\.layers\.(\d+)\.mlp\.gate\.weight")


def read_weights(
    folder: Path, family: Family, arch: Architecture, *, is_tower: bool, block: Block | None
) -> tuple[dict[str, Stored], list[Span]]:
    saved, files = read_files(folder)
    if is_tower:
        saved = {own: tensor for name, tensor in saved.items() if (own := text_name(_WRAPPERS.sub("", name)))}
    saved = dequantized(folder, saved, block) if block else saved
    for pattern, cause in _NOT_PLAIN.items():
        if name := next(filter(re.compile(pattern).search, saved), None):
            raise UserError(f"{folder} holds {name}, so its weights are {cause}")
    unwrapped = [(_WRAPPERS.sub("", name), tensor) for name, tensor in saved.items()]
    prefix = "" if any(name.startswith(family.base_prefix) for name, _ in unwrapped) else family.base_prefix
    tensors: dict[str, Stored] = {}
    for name, tensor in unwrapped:
        name = name if name.startswith(("lm_head.", "score.")) else prefix + name
        parts = _unfused(folder, family, arch, name, tensor) if arch.num_moe_experts else {name: tensor}
        refuse(f"{folder} holds {part} twice, under two spellings. Remove one." for part in parts if part in tensors)
        tensors |= parts
    return tensors, files


def _unfused(folder: Path, family: Family, arch: Architecture, name: str, tensor: Stored) -> dict[str, Stored]:
    """transformers 5 holds a layer's experts in two tensors, and may save them so. It calls Mixtral's block `mlp`."""
    if router := _ROUTER.fullmatch(name):
        return {f"{family.modules['decoder.layers.{}.mlp.router'][0].format(router[1])}.weight": tensor}
    if not (fused := _FUSED_EXPERTS.fullmatch(name)):
        return {name: tensor}
    inner, hidden, experts = arch.ffn_hidden_size, arch.hidden_size, arch.num_moe_experts or 0
    linear, shape = ("fc1", (inner, hidden)) if fused[2] == "gate_up" else ("fc2", (hidden, inner))
    modules = family.modules["decoder.layers.{}.mlp.experts.local_experts.{}.linear_" + linear]
    expected = (experts, len(modules) * shape[0], shape[1])
    if tensor.shape != expected or not tensor.row_major:
        raise UserError(
            f"{folder}: {name} holds fused experts of the shape {list(tensor.shape)}, and config.json calls for a "
            f"contiguous {list(expected)}. Check the config, or save the model again with save_pretrained."
        )
    names = (f"{module.format(fused[1], expert)}.weight" for expert in range(experts) for module in modules)
    return {part: tensor.block(index, shape) for index, part in enumerate(names)}


def weights_file(folder: Path) -> Path | None:
    candidates = (folder / f"{name}{suffix}" for name in _WEIGHTS for suffix in ("", ".index.json"))
    return next((file for file in candidates if file.is_file()), None)


def read_files(folder: Path) -> tuple[dict[str, Stored], list[Span]]:
    if (first := weights_file(folder)) is None:
        raise UserError(f"{folder} has no weights: no {' or '.join(_WEIGHTS)}, and no index of their shards.")
    names = [first.name]
    if first.suffix == ".json":
        names = sorted({str(name) for name in read_json(first).section("weight_map").values.values()})
        refuse(f"{first} lists {name}, which is outside its folder." for name in names if Path(name).name != name)
    files = [Span.of(folder / name) for name in names]
    tensors: dict[str, Stored] = {}
    for file in files:
        content = read_safetensors(file) if file.path.suffix == ".safetensors" else read_torch_file(file)
        if not isinstance(content, dict) or not all(isinstance(tensor, Stored) for tensor in content.values()):
            raise damaged(file, "it holds more than tensors")
        tensors |= content
    return {name: tensor for name, tensor in with_input_factors(tensors).items() if not _BUFFERS.search(name)}, files
