"""A frozen model's linear weights, held in FP8. A layer's are expanded while it runs, so any kernel can take them."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_kd.config.teachers import Fp8Format

_BLOCK = 128
_TYPE = torch.float8_e4m3fn


class MatrixLayout(NamedTuple):
    """Where a weight, seen as [rows, columns], lies among the matrices that it is a part of.

    Its rows are `repeats` times the `sections`, of which each belongs to a matrix of its own.
    """

    sections: Sequence[int]
    repeats: int = 1
    split_axis: int | None = None  # that which the ranks of `group` divide evenly
    group: Any = None


class _Matrices(nn.Module):
    """One weight. A scale covers the same entries in any layout, as the ranks that share a block agree on it."""

    def __init__(self, weight: Tensor, layout: MatrixLayout, form: Fp8Format) -> None:
        super().__init__()
        values = weight.detach().flatten(0, -2).cuda().float()
        rows, columns, grid = _blocks(layout, values.size(1), _BLOCK if "blockwise" in form else sys.maxsize)
        step = math.gcd(*columns.unique_consecutive(return_counts=True)[1].tolist())  # columns that share a scale
        runs, lengths = rows.unique_consecutive(return_counts=True)
        rows, columns, values = rows.cuda(), columns[::step].cuda(), values.unflatten(1, (-1, step))
        blocks, peaks = (rows[:, None] * grid[1] + columns).flatten(), values.new_zeros(grid)
        peaks.view(-1).scatter_reduce_(0, blocks, values.abs().amax(2).flatten(), "amax")
        if layout.split_axis is not None and layout.group.size() > 1:
            torch.distributed.all_reduce(peaks, torch.distributed.ReduceOp.MAX, layout.group)
        scales = (peaks * (1 / torch.finfo(_TYPE).max)).clamp(min=torch.finfo(torch.float32).tiny)
        self._scales, self._lengths, self._rows = scales[runs.cuda()][:, columns], lengths.cuda(), len(rows)
        # As bytes, since Megatron casts every floating-point parameter of a bf16 model.
        self.fp8_codes = nn.Parameter((values / self._by_row()).to(_TYPE).view(torch.uint8), requires_grad=False)

    def _by_row(self) -> Tensor:
        return self._scales.repeat_interleave(self._lengths, 0, output_size=self._rows)[..., None]

    def expanded(self, like: Tensor) -> Tensor:
        return self.fp8_codes.view(_TYPE).to(like.dtype).mul_(self._by_row()).view(like.shape)


def _blocks(layout: MatrixLayout, columns: int, size: int) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """The block of each of this rank's rows and of each of its columns, and the count of blocks on all ranks."""

    def along(axis: int, count: int) -> tuple[Tensor, int]:
        rank, ranks = (layout.group.rank(), layout.group.size()) if layout.split_axis == axis else (0, 1)
        return (torch.arange(count) + rank * count) // size, (ranks * count - 1) // size + 1

    sections, before = [], 0
    for count in layout.sections:
        own, blocks = along(0, count * layout.repeats)
        sections.append(before + own.view(layout.repeats, count))
        before += blocks
    own, blocks = along(1, columns)
    return torch.cat(sections, 1).flatten(), own, (before, blocks)


def hold_in_fp8(layer: nn.Module, weights: dict[nn.Parameter, MatrixLayout], form: Fp8Format) -> None:
    """The `weights` may be on the host. They go to the device one at a time."""
    held: list[_Matrices] = []

    def expand(*_: object) -> None:
        for weight, matrices in zip(weights, held, strict=True):
            weight.data = matrices.expanded(weight)

    def free(weight: nn.Parameter) -> None:
        """NaN takes its place, so that a use outside its layer can't pass unseen."""
        weight.data = weight.new_full((), torch.nan, device=torch.cuda.current_device()).expand(weight.shape)

    def free_all(*_: object) -> None:
        for weight in weights:
            free(weight)

    for weight, layout in weights.items():
        held.append(_Matrices(weight, layout, form))
        free(weight)
    layer.fp8 = nn.ModuleList(held)
    layer.register_forward_pre_hook(expand)
    layer.register_forward_hook(free_all, always_call=True)
