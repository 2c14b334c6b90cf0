"""`hf_quantized/`: the student's quantized weights, in the compressed-tensors format."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.checkpoints import Model, has_hf_class
from nemo_kd.checkpoints.formats.hf import for_hf_modules, hf_config, write_for_generating
from nemo_kd.checkpoints.quantizers import INPUT_FACTORS, quantize_config, quantizer_tensors, ranges_by_row, weights_of
from nemo_kd.checkpoints.storage.safetensors_file import write_safetensors
from nemo_kd.checkpoints.storage.stored import write_json
from nemo_kd.export.casting import narrowed
from nemo_kd.export.scheme import LINEAR_LAYERS, SOURCES, Scheme, row_factors, scheme_of

_LAYER = re.compile(r"^decoder\.layers\.\d+\.")
_TINY = 2.0**-24  # the least that fp16 holds; ModelOpt rounds a block of a smaller range to zeros
Tensors = dict[str, torch.Tensor]


def obstacle(config: dict[str, Any], arch: Architecture) -> str | None:
    """Why a student with this ModelOpt config gets no `hf_quantized/`, and the way out."""
    if not scheme_of(config, arch):
        return (
            "compressed-tensors can't express this ModelOpt config. For packed weights, set student.quantize to int8, "
            "int8_smoothquant, int4, int4_awq or a config whose name starts with fp8."
        )
    if not has_hf_class(arch):
        return "no Hugging Face class holds this student. Choose a shape that one does."
    if not find_spec("compressed_tensors"):
        return (
            "compressed-tensors is not installed. Install it (in NVIDIA's container, with `uv pip install --no-deps "
            "compressed-tensors==0.15.0.1 loguru`), and run the same command again. A finished run then only exports."
        )
    return None


class PackedStudent:
    """Reads and rounds one tensor at a time. What is not rounded, and the scales, are stored in `dtype`."""

    def __init__(self, student: Model, dtype: torch.dtype) -> None:
        arch = student.architecture
        scheme = scheme_of(quantize_config(student), arch)
        assert scheme is not None
        self._student, self._dtype, self.scheme = student, dtype, scheme
        self._quantizers = quantizer_tensors(weights_of(student))
        self._row_factors: Tensors = {}

        self._packed = {layer: fitted for layer in LINEAR_LAYERS if (fitted := scheme.fitted(arch, layer))}
        for layer in LINEAR_LAYERS:
            self._move_input_factors(layer)

    def _move_input_factors(self, layer: str) -> None:
        """Where they can't move, the layer takes them into its own columns, and so stays unpacked."""
        arch, end = self._student.architecture, layer + INPUT_FACTORS
        keys = [key for key in self._quantizers if key.endswith(end)]
        for key in keys:
            factors = row_factors(arch, layer, self._quantizers[key].float())
            if factors is None or (SOURCES[layer] in LINEAR_LAYERS and self.scheme.rows != 1):
                self._packed.pop(layer, None)
            else:
                self._row_factors[key.removesuffix(end) + SOURCES[layer]] = factors
                del self._quantizers[key]

    @property
    def unpacked(self) -> list[str]:
        """Hugging Face's names for the kinds of linear layer whose rounded weights are stored in `dtype`."""
        return [name for layer in LINEAR_LAYERS if layer not in self._packed for name in self._hf_names(layer)]

    @property
    def vllm_release(self) -> str | None:
        """The earliest that serves it, where older ones don't.

        Weights that are rounded alone run on vLLM's Marlin kernel, which pads a matrix to its tiles from 0.24.0 on.
        """
        shapes = (self._student.shapes[f"decoder.layers.0.{layer}.weight"] for layer in self._packed)
        is_uneven = any(size % 128 for shape in shapes for size in shape)
        return "0.24.0" if not self.scheme.inputs and (is_uneven or self.scheme.type == "float") else None

    def write(self, folder: Path, *, shard_bytes: int = 2 * 10**9) -> None:
        _write_shards(folder, map(self._hf_tensors, self._student.shapes), shard_bytes)
        config = hf_config(replace(self._student, dtype=self._dtype))
        write_json(folder / "config.json", config | {"quantization_config": self._quantization_config()})
        write_for_generating(self._student, folder)

    def _quantization_config(self) -> dict[str, Any]:
        targets: dict[Scheme, list[str]] = {}
        for layer, scheme in self._packed.items():
            targets.setdefault(scheme, []).extend(map(_pattern, self._hf_names(layer)))
        if len(targets) == 1:  # the usual spelling. Beside a pattern, it makes transformers 5 warn.
            targets = {scheme: ["Linear"] for scheme in targets}
        groups = (
            {"targets": names, "weights": scheme.weight_arguments, "input_activations": scheme.input_arguments}
            for scheme, names in targets.items()
        )
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": self.scheme.format,
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": ["lm_head", *map(_pattern, self.unpacked)],
        }

    def _hf_names(self, layer: str) -> list[str]:
        modules = for_hf_modules(self._student, f"decoder.layers.0.{layer}", torch.empty(0), by_row=False)
        return [module.rpartition(".")[2] for module in modules]

    def _hf_tensors(self, name: str) -> Tensors:
        module, _, leaf = name.rpartition(".")
        tensor, factors = self._student.unquantized[name], self._row_factors.get(module)
        if leaf == "weight" and _LAYER.sub("", module) in LINEAR_LAYERS:
            return self._linear(module, tensor.float(), 1.0 if factors is None else factors[:, None])
        if factors is not None:
            offset = int(leaf == "weight" and self._student.architecture.layernorm_zero_centered_gamma)
            tensor = (tensor.float() + offset) * factors - offset
        return self._split(module, leaf, narrowed(name, tensor, self._dtype))

    def _linear(self, module: str, weight: torch.Tensor, factors: torch.Tensor | float) -> Tensors:
        from compressed_tensors.compressors import pack_to_int32
        from compressed_tensors.quantization import QuantizationArgs, quantize

        trained, (rows, columns) = self.scheme, weight.shape
        ranges = ranges_by_row(self._quantizers[f"{module}.weight_quantizer._amax"].float(), trained.rows, rows)

        def spread(values: torch.Tensor, step: int = 1) -> torch.Tensor:
            """From one value for each block of columns, to one for every `step`th column."""
            return values[:, torch.arange(0, columns, step) // (trained.columns or columns)]

        # Scaled with ModelOpt's very operations, or some ties round the other way. torch divides a tensor directly,
        # and a plain number by way of the reciprocal.
        largest = torch.tensor(trained.largest) if trained.type == "int" else trained.largest
        weight *= spread(torch.where(ranges > _TINY, largest / ranges, 0))
        numbers = QuantizationArgs(type=trained.type, num_bits=trained.bits)
        rounded = quantize(weight, torch.ones(1), None, numbers, dtype=numbers.pytorch_dtype())
        scales = ranges / trained.largest * factors  # [rows, blocks of columns]

        if not (scheme := self._packed.get(_LAYER.sub("", module))):
            weight = rounded.float() * spread(scales) * self._quantizers.get(module + INPUT_FACTORS, 1)
            return self._split(module, "weight", narrowed(f"{module}.weight", weight, self._dtype))
        scales_of = self._split(module, "", spread(scales, scheme.columns or columns))
        tensors: Tensors = {}
        for prefix, part in self._split(module, "", rounded).items():
            scale = scales_of[prefix]
            own = {"weight_scale": self._stored(module, scale[:: scheme.rows] if scheme.rows else scale[0])}
            if scheme.inputs == "tensor":
                input_range = self._quantizers[f"{module}.input_quantizer._amax"].float()
                own["input_scale"] = self._stored(module, input_range.reshape(1) / scheme.largest)
            if scheme.bits < 8:
                own |= {"weight_packed": pack_to_int32(part, scheme.bits), "weight_shape": torch.tensor(part.shape)}
            else:
                own["weight"] = part
            tensors |= {prefix + leaf: tensor for leaf, tensor in own.items()}
        return tensors

    def _stored(self, module: str, scale: torch.Tensor) -> torch.Tensor:
        scale = narrowed(f"a scale of {module}", scale, self._dtype)
        return scale.masked_fill(scale == 0, _TINY)  # loaders divide by it

    def _split(self, module: str, leaf: str, tensor: torch.Tensor) -> Tensors:
        parts = for_hf_modules(self._student, module, tensor, by_row=True)
        return {f"{name}.{leaf}": part.clone() for name, part in parts.items()}


def _pattern(name: str) -> str:
    return rf"re:.*\.{name}$"


def _write_shards(folder: Path, groups: Iterable[Tensors], shard_bytes: int) -> None:
    """Only one shard is in memory at a time, so the files get their names once their number is known."""
    sizes = []
    for number, shard in enumerate(_shards(groups, shard_bytes)):
        write_safetensors(folder / str(number), shard)
        sizes.append({name: tensor.nbytes for name, tensor in shard.items()})
        shard.clear()
    if len(sizes) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    index: dict[str, str] = {}
    for number, names in enumerate(sizes):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05d}-of-{len(sizes):05d}.safetensors")
        index |= dict.fromkeys(names, file.name)
    total = sum(sum(shard.values()) for shard in sizes)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": index})


def _shards(groups: Iterable[Tensors], shard_bytes: int) -> Iterator[Tensors]:
    shard: Tensors = {}
    for group in groups:
        if shard and sum(tensor.nbytes for tensor in (*shard.values(), *group.values())) > shard_bytes:
            yield shard
            shard = {}
        shard |= group
    yield shard
