"""What ModelOpt adds to a checkpoint, read as data."""

import re
from pathlib import Path
from typing import Any

import torch

from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.names import without_wrappers
from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.pickles import refuse_unknown, unknown_in
from nemo_kd.checkpoints.storage.stored import Files, Span, damaged
from nemo_kd.checkpoints.storage.torch_file import read_torch_file

QUANTIZER_STATE = "ModelOpt quantizer state"  # as `Model.skipped` lists it
IS_QUANTIZER = re.compile(r"\.(input|weight|output|[qkv]_bmm)_quantizer\.")


def modelopt_state(weights: Path) -> dict[str, Any] | None:
    """The modes that a distributed checkpoint's model went through, if any. Distillation leaves a plain student."""
    file = weights / "modelopt_state" / "common.pt"
    if not file.is_file():
        return None
    state = read_torch_file(Span.of(file), side_parts=["modelopt_state_dict"])  # the modes that are kept are checked
    try:
        modes = [
            (name, mode) for name, mode in state["modelopt_state_dict"] if name not in ("kd_loss", "export_student")
        ]
        kept = {"modelopt_state_dict": modes, "modelopt_version": state["modelopt_version"]}
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(file, repr(error)) from error
    refuse_unknown(file, list(unknown_in(modes)))
    return kept if modes else None


def quantizer_tensors(weights: Path) -> dict[str, torch.Tensor]:
    """The calibrated ranges and scales, whole, under names such as `...linear_qkv.weight_quantizer._amax`."""
    tensors, _ = read_chunked(Files.of(weights))
    return {without_wrappers(key): tensors[key].unstack(0)[()].load() for key in tensors if IS_QUANTIZER.search(key)}


def weights_of(model: Model) -> Path:
    """The distributed checkpoint within a model that has one."""
    assert model.path is not None
    return model.path / "weights" if model.format == "nemo" else model.path


def quantize_config(model: Model) -> dict[str, Any]:
    """The config that ModelOpt quantized the model with. Empty if the checkpoint has none."""
    modes = dict((modelopt_state(weights_of(model)) or {}).get("modelopt_state_dict", []))
    return modes.get("quantize", {}).get("config", {})


def ranges_by_row(ranges: torch.Tensor, height: int | None, rows: int) -> torch.Tensor:
    """[rows, blocks of columns], from one range for each block of `height` rows, or one for them all."""
    return ranges.reshape(len(ranges), -1).repeat_interleave(height or rows, 0)[:rows]
