"""The weights in a Hugging Face folder: however they were saved, and how Megatron's tensors are fused from them."""

import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.families import Family
from nemo_kd.architecture.settings import Settings
from nemo_kd.architecture.tensors import Shape, sections
from nemo_kd.checkpoints.quantizers import with_input_factors
from nemo_kd.checkpoints.storage.safetensors_file import read_safetensors
from nemo_kd.checkpoints.storage.stored import Span, Stored, allocate, damaged, read_json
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
Fp8Block = tuple[int, int]
FP8 = "FP8 quantization"
_SCALES = "_scale_inv"  # despite the name, the stored values are multiplied by them
VISION = "vision tower"
# For each kind of checkpoint, its text model's family, and the sizes that the published files leave to their defaults.
_TOWERS: dict[str, dict[str, Any]] = {
    "gemma3": {"model_type": "gemma3_text", "num_attention_heads": 8, "vocab_size": 262208}
    | {"max_position_embeddings": 131072},
    "mistral3": {"model_type": "mistral"},
    "qwen2_vl": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen2_5_vl": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3_vl": {"model_type": "qwen3", "rope_theta": 5e6},
}
_FROM_OUTSIDE = (
    *("tie_word_embeddings", "quantization_config", "auto_map"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
_OF_IMAGES = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
_OF_TEXT = re.compile(r"^language_model\.(?=model\.|lm_head\.)|(?<=^model\.)language_model\.")


def read_weights(
    folder: Path, family: Family, arch: Architecture, *, is_tower: bool, block: Fp8Block | None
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


@dataclass(frozen=True)
class Fusion:
    """How one of Megatron's tensors is made from Hugging Face's: `groups` times, a share of each part's rows."""

    shapes: dict[str, Shape]
    rows: list[int]
    groups: int
    transposed: bool

    @classmethod
    def of(cls, family: Family, arch: Architecture, name: str, shape: Shape) -> "Fusion":
        module, _, leaf = name.replace(".gate_weight", ".gate.weight").rpartition(".")
        patterns = (family.modules | {"rm_head": ("score",)})[re.sub(r"(?<=\.)\d+(?=\.)", "{}", module)]
        names = [f"{pattern.format(*re.findall(r'[.]([0-9]+)(?=[.])', module))}.{leaf}" for pattern in patterns]
        rows, groups = list(sections(arch, name).values()) if names[1:] else [shape[0]], 1
        if module.endswith("linear_qkv"):
            groups = arch.num_query_groups
            rows = [heads * arch.kv_channels for heads in (arch.num_attention_heads, groups, groups)]
        transposed = family.transposed and len(shape) == 2 and ".layers." in name
        parts = [(size, *shape[1:]) for size in rows] if names[1:] else [shape]
        shapes = {name: part[::-1] if transposed else part for name, part in zip(names, parts, strict=True)}
        return cls(shapes, rows, groups, transposed)

    def _views(self, fused: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return fused.unflatten(0, (self.groups, -1)).split([size // self.groups for size in self.rows], dim=1)

    def join(self, shape: Shape, sources: list[Stored]) -> torch.Tensor:
        parts = (source.load().T if self.transposed else source.load() for source in sources)
        if len(self.rows) == 1:
            return next(parts).contiguous()
        fused = allocate(shape, sources[0].dtype)
        for view, part in zip(self._views(fused), parts if sources[1:] else next(parts).split(self.rows), strict=True):
            view.copy_(part.unflatten(0, (self.groups, -1)))
        return fused

    def split(self, fused: torch.Tensor) -> list[torch.Tensor]:
        parts = [view.flatten(0, 1) for view in self._views(fused)]
        if len(parts) > len(self.shapes):
            parts = [torch.cat(parts)]
        return [part.T if self.transposed else part for part in parts]


def block_of(config: Settings) -> Fp8Block | None:
    """None unless the config names FP8."""
    if not isinstance(values := config.values.get("quantization_config"), dict) or values.get("quant_method") != "fp8":
        return None
    settings = config.section("quantization_config")
    settings.allow_only({"activation_scheme": "dynamic"})
    match settings.get("weight_block_size"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise settings.error("weight_block_size", "Only FP8 with a scale for each block, such as [128, 128], is supported.")


def dequantized(folder: Path, saved: dict[str, Stored], block: Fp8Block) -> dict[str, Stored]:
    """FP8 weights with a scale for each block, as DeepSeek and Qwen publish them, multiplied out as they are read.

    They get the type of the largest tensor that isn't quantized, which is the embedding.
    """
    tensors = {name: tensor for name, tensor in saved.items() if not _is_scale(name, saved)}
    plain = (tensor for tensor in tensors.values() if tensor.dtype.itemsize > 1)
    largest = max(plain, key=lambda tensor: math.prod(tensor.shape), default=None)
    dtype = largest.dtype if largest else torch.bfloat16
    for name, tensor in tensors.items():
        if tensor.dtype.itemsize > 1 and name + _SCALES not in saved:
            continue
        scales = saved.get(name + _SCALES)
        blocks = [-(-size // step) for size, step in zip(tensor.shape, block, strict=False)]
        if len(tensor.shape) != 2 or scales is None or list(scales.shape) != blocks:
            raise UserError(
                f"{folder}: in blocks of {list(block)}, {name} must be a matrix with {name}{_SCALES} of the shape "
                f"{blocks}. Check that the folder is whole, and that config.json describes it."
            )
        load = partial(_multiplied, tensor, scales, block, dtype)
        tensors[name] = Stored(tensor.shape, dtype, load, tensor.spans + scales.spans)
    return tensors


def _is_scale(name: str, saved: dict[str, Stored]) -> bool:
    return name.endswith(_SCALES) and name.removesuffix(_SCALES) in saved


def _multiplied(values: Stored, scales: Stored, block: Fp8Block, dtype: torch.dtype) -> torch.Tensor:
    weight = values.load().float()
    columns = torch.arange(weight.size(1)) // block[1]
    for rows, row_scales in zip(weight.split(block[0]), scales.load().float(), strict=True):
        rows *= row_scales[columns]
    return weight.to(dtype)


def text_settings(config: Settings) -> Settings | None:
    """The config of the text model within a vision-language one, or None if this is none that is known here."""
    if (usual := _TOWERS.get(kind := str(config.get("model_type")))) is None:
        return None
    # Qwen's first files have the text's settings at the top.
    inner = config.section("text_config").values or {k: v for k, v in config.values.items() if k != "vision_config"}
    values = usual | {key: config.get(key) for key in _FROM_OUTSIDE if key in config}
    values |= {key: value for key, value in inner.items() if value is not None or key not in _FROM_OUTSIDE}
    # As in transformers, the stop tokens outside prevail. Gemma 3 lists the end of a turn only there.
    values |= {"architectures": None, "eos_token_id": config.get("eos_token_id", values.get("eos_token_id"))}
    if kind.startswith("qwen"):
        values["model_type"] = usual["model_type"]
        values |= {key: _on_text(config, values[key]) for key in ("rope_scaling", "rope_parameters") if values.get(key)}
    return Settings(values, f"{config.where} (its text model)")


def _on_text(config: Settings, rope: object) -> dict[str, Any]:
    """Qwen's channels rotate by time, height or width. A token of text has the same position in all three."""
    values = Settings(rope, config.where).values
    return {key: "default" if value == "mrope" else value for key, value in values.items() if "mrope" not in key}


def text_name(name: str) -> str | None:
    """A tensor's name in the text model alone, or None for one that only images pass through."""
    return None if _OF_IMAGES.match(name) else _OF_TEXT.sub("", name)
