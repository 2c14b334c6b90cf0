"""FP8 weights with a scale for each block, as DeepSeek and Qwen publish them, multiplied out as they are read."""

import math
from functools import partial
from pathlib import Path

import torch

from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints.storage.stored import Stored
from nemo_kd.errors import UserError

Block = tuple[int, int]
FP8 = "FP8 quantization"
_SCALES = "_scale_inv"  # despite the name, the stored values are multiplied by them


def block_of(config: Settings) -> Block | None:
    """None unless the config names this format."""
    if not isinstance(values := config.values.get("quantization_config"), dict) or values.get("quant_method") != "fp8":
        return None
    settings = config.section("quantization_config")
    settings.allow_only({"activation_scheme": "dynamic"})
    match settings.get("weight_block_size"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise settings.error("weight_block_size", "Only FP8 with a scale for each block, such as [128, 128], is supported.")


def dequantized(folder: Path, saved: dict[str, Stored], block: Block) -> dict[str, Stored]:
    """In the type of the largest tensor that isn't quantized, which is the embedding."""
    tensors = {name: tensor for name, tensor in saved.items() if not _is_scale(name, saved)}
    plain = (tensor for tensor in tensors.values() if tensor.dtype.itemsize > 1)
    largest = max(plain, key=lambda tensor: math.prod(tensor.shape), default=None)
    dtype = largest.dtype if largest else torch.bfloat16
    for name, tensor in tensors.items():
        if tensor.dtype.itemsize > 1 and name + _SCALES not in saved:
            continue
        scales, blocks = (
            saved.get(name + _SCALES),
            [-(-size // step) for size, step in zip(tensor.shape, block, strict=False)],
        )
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


def _multiplied(values: Stored, scales: Stored, block: Block, dtype: torch.dtype) -> torch.Tensor:
    weight = values.load().float()
    columns = torch.arange(weight.size(1)) // block[1]
    for rows, row_scales in zip(weight.split(block[0]), scales.load().float(), strict=True):
        rows *= row_scales[columns]
    return weight.to(dtype)
