"""What ModelOpt adds to a checkpoint, read as data. Its keys and files are no public interface of ModelOpt's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.names import without_wrappers
from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import CheckpointFiles, LazyTensors, Span, Stored, damaged
from nemo_kd.checkpoints.storage.torch_file import read_torch_file, refuse_unknown, unknown_in
from nemo_kd.errors import UserError, first_line
from nemo_kd.portable.startup import import_megatron

QUANTIZER_STATE = "ModelOpt quantizer state"  # as `Model.skipped` lists it
IS_QUANTIZER = re.compile(r"\.(input|weight|output|[qkv]_bmm)_quantizer\.")
INPUT_FACTORS = ".input_quantizer._pre_quant_scale"
"""SmoothQuant and AWQ multiply a layer's inputs by these, and have divided its weight by them."""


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
    tensors, _ = read_chunked(CheckpointFiles.of(weights))
    found = {}
    for key in filter(IS_QUANTIZER.search, tensors):
        values, ranks = tensors[key].unstack(0)[()].load(), len(tensors[key].chunks)
        weight = tensors.get(key.partition("_quantizer.")[0]) if "linear_fc1.weight_" in key else None
        if weight and ranks > 1 and len(weight.chunks) == 2 * ranks:  # ModelOpt leaves each rank's gate and up together
            values = values.unflatten(0, (ranks, 2, -1)).transpose(0, 1).flatten(0, 2)
        found[without_wrappers(key)] = values
    return found


def weights_of(model: Model) -> Path:
    """The distributed checkpoint within a model that has one."""
    assert model.path is not None
    return model.path / "weights" if model.format == "nemo" else model.path


def quantize_config(model: Model) -> dict[str, Any]:
    """The config that ModelOpt quantized the model with. Empty if the checkpoint has none."""
    modes = dict((modelopt_state(weights_of(model)) or {}).get("modelopt_state_dict", []))
    return modes.get("quantize", {}).get("config", {})


def as_quantized(model: Model) -> Model:
    """With the weights that its layers multiply by: quantized, and times the factors of their inputs."""
    if model.format not in ("nemo", "megatron"):
        return model
    if QUANTIZER_STATE not in model.skipped and not (weights_of(model) / "modelopt_state").is_dir():
        return model
    load = _Quantizers(model).weight
    return replace(
        model, tensors=LazyTensors({name: partial(load, name) for name in model.tensors}), unquantized=model.tensors
    )


class _Quantizers:
    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def _config(self) -> dict[str, Any]:
        return quantize_config(self._model).get("quant_cfg", {})

    @cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        return quantizer_tensors(weights_of(self._model))

    def weight(self, name: str) -> torch.Tensor:
        weight, module = self._model.tensors[name], name.removesuffix(".weight")
        if not re.search(r"\.(linear_\w+|in_proj|out_proj)\.weight$", name):
            return weight
        quantized = self._quantized(module, weight) if self._config else weight
        return _times(quantized, self._tensors.get(module + INPUT_FACTORS))

    @torch.no_grad()
    def _quantized(self, module: str, weight: torch.Tensor) -> torch.Tensor:
        """By ModelOpt itself, in a model of this one layer. Its FP4 and MX numbers need a GPU."""
        mtq = import_megatron("modelopt.torch.quantization")
        root = torch.nn.Linear(weight.size(1), len(weight), bias=False, device="meta")
        needs_gpu = any("'dynamic'" in str(value) for pattern, value in self._config.items() if "weight" in pattern)
        root.weight = torch.nn.Parameter(weight.cuda() if needs_gpu and torch.cuda.is_available() else weight)
        for name in reversed(module.split(".")):  # the config's patterns go by the name
            root = torch.nn.ModuleDict({name: root})  # type: ignore[assignment]
        try:  # the steps of `mtq.quantize`, of which the first and the third are internal
            mtq.conversion.replace_quant_module(root)
            mtq.set_quantizer_by_cfg(root, self._config)
            mtq.model_calib.max_calibrate(root)  # gives the ranges their shape
            for key, ranges in root.named_buffers():
                if key in self._tensors:
                    ranges.copy_(self._tensors[key].reshape(ranges.shape))
            layer: Any = root.get_submodule(module)
            return layer.weight_quantizer(layer.weight).cpu()
        except (AssertionError, RuntimeError) as error:
            raise UserError(
                f"The weights of {self._model.path} can't be rounded here as they were in training: "
                f"{first_line(error)} FP4 and MX numbers need a GPU."
            ) from error


def _times(weight: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
    return weight if factors is None else (weight.float() * factors.float().flatten()).to(weight.dtype)


def _load_times(weight: Stored, factors: Stored) -> torch.Tensor:
    return _times(weight.load(), factors.load())


def with_input_factors(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Each weight that has such factors beside it takes them into its columns."""
    folded = dict(tensors)
    for key, factors in tensors.items():
        if key.endswith(INPUT_FACTORS) and (weight := tensors.get(name := key.removesuffix(INPUT_FACTORS) + ".weight")):
            folded[name] = Stored.made_of((weight, factors), weight.shape, partial(_load_times, weight, factors))
    return folded


def ranges_by_row(ranges: torch.Tensor, height: int | None, rows: int) -> torch.Tensor:
    """[rows, blocks of columns], from one range for each block of `height` rows, or one for them all."""
    return ranges.reshape(len(ranges), -1).repeat_interleave(height or rows, 0)[:rows]
