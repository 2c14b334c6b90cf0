"""What ModelOpt adds to a checkpoint, read as data."""

import re
from pathlib import Path
from typing import Any

import torch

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
