"""What a smaller model gains: both models' parameters, file sizes and arithmetic."""

from typing import Any

from nemo_kd.config.training import TORCH_NAMES

Sizes = dict[str, dict[str, Any]]
"""By role: `parameters`, `flops` and the `dtype` of the stored weights, as torch names it."""

_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
_SHORT_NAMES = {long: short for short, long in TORCH_NAMES.items()}


def size_rows(sizes: Sizes, export_dtype: str | None) -> list[list[str]]:
    """The header, a row for each model, and the student's share of the teacher. Both count in the export's type."""
    rows, figures = [["", "parameters", "file size", "FLOPs a token"]], []
    for role, size in sizes.items():
        dtype = TORCH_NAMES[export_dtype] if export_dtype else sizes["student"]["dtype"]
        figures.append((size["parameters"], size["parameters"] * _BYTES[dtype], size["flops"]))
        parameters, stored, flops = figures[-1]
        file = f"{_scaled(stored, ' kB', ' MB', ' GB', ' TB')} in {_SHORT_NAMES.get(dtype, dtype)}"
        rows.append([role, _scaled(parameters, *"kMBT"), file, _scaled(flops, " k", " M", " G", " T")])
    if len(figures) == 2:
        rows.append(["student / teacher", *(f"{ours / theirs:.0%}" for theirs, ours in zip(*figures, strict=True))])
    return rows if figures else []


def _scaled(value: float, *units: str) -> str:
    """To three digits, in thousands, millions and so on."""
    power = max((power for power in range(len(units)) if value >= 999.5 * 1000**power), default=0)
    return f"{value / 1000 ** (power + 1):.3g}{units[power]}"
