"""Whether the head's passes are compiled: where that pays, and only after they have agreed with the plain ones."""

import os
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from nemo_kd.errors import SlowPathWarning, UserError, first_line
from nemo_kd.losses.chunk import ChunkLoss, LogitChunk
from nemo_kd.losses.passes import run_compiled
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.targets import Targets
from nemo_kd.losses.vocabulary import ABSENT, Shard

_CHECKED_ROWS = 4
_LEAST_CPU_LOGITS = 2**25  # in a micro-batch. With fewer, a short run would not win back the time of compiling.
_passed: dict[tuple[object, ...], bool] = {}


def compiling_choice() -> bool | None:
    """The user's, if there is one."""
    choice = os.environ.get("NEMO_KD_COMPILE") or None
    if choice not in (None, "0", "1"):
        raise UserError(f"NEMO_KD_COMPILE={choice} must be 0 or 1.")
    return None if choice is None else choice == "1"


def _wants_compiling(logits: Tensor, tokens: int) -> bool:
    """Sizes decide, and no timing, so that a resumed run rounds as it did before."""
    if (choice := compiling_choice()) is not None:
        return choice
    return logits.is_cuda or (logits.is_cpu and tokens * logits.size(1) >= _LEAST_CPU_LOGITS)


def fastest(loss: ChunkLoss, targets: Targets, like: LogitChunk, tokens: int) -> ChunkLoss:
    """The loss to use for `tokens` in chunks like this one. A trial may overwrite its logits and its gradient."""
    if len(like.student) < 2 or not _wants_compiling(like.student, tokens):
        return loss
    settings = (type(loss.loss.divergence), loss.loss.temperature, loss.loss.top_k, loss.loss.top_p, loss.score_teacher)
    inputs = (like.student.size(1), loss.shard.real, like.student.dtype, like.student.device, *map(type, like))
    teacher = (type(targets), targets.shard(loss.shard).real, getattr(like.teacher, "holds_draws", None))
    kind = (*settings, *inputs, *teacher, getattr(like.gradient, "dtype", None))
    if kind not in _passed:
        fault = _fault(loss, targets, like)
        _passed[kind] = fault is None
        if fault:
            warnings.warn(f"The loss runs uncompiled, which is slower. {fault}", SlowPathWarning, stacklevel=1)
    return replace(loss, run=run_compiled) if _passed[kind] else loss


def _fault(loss: ChunkLoss, targets: Targets, like: LogitChunk) -> str | None:
    """Each rank checks alone. One that gives way still makes the same exchanges as the others."""
    columns, one = like.student.size(1), torch.ones_like(loss.kd_weight)
    alone = replace(loss, shard=Shard(columns, loss.shard.real or columns, None), kd_weight=one, lm_weight=one / 2)
    few = _random_rows(like, alone.shard.real, targets.shard(loss.shard).real)
    # The compiler tunes a kernel for the number of rows that it first sees.
    index = torch.arange(len(like.student), device=like.student.device) % len(few.student)
    many, targets = _repeated(few, like, index), targets.for_trial(loss.shard, columns, index)
    expected = targets.chunk_loss(alone, few, slice(len(few.student)))
    try:
        with torch._dynamo.config.patch(suppress_errors=False):  # importing NeMo turns this on
            actual = targets.chunk_loss(replace(alone, run=run_compiled), many, slice(None))
    except Exception as error:
        return f"Compiling it failed: {first_line(error)}"
    pairs = [*zip(actual.T, expected.T, strict=True)]
    if many.gradient is not None and few.gradient is not None:
        pairs.append((many.gradient, few.gradient))
    for ours, theirs in pairs:
        allowed = max(1e-4, torch.finfo(theirs.dtype).eps) * theirs.float().norm()
        if not (ours[: len(theirs)].float() - theirs.float()).norm() <= allowed:
            return "Compiled, it gave another result on a trial input."
    return None


def _random_rows(like: LogitChunk, real: int, teachers_real: int) -> LogitChunk:
    """They are always the same, and leave the run's random numbers alone."""
    rows, generator = min(len(like.student), _CHECKED_ROWS), torch.Generator().manual_seed(0)
    widths = [each.size(1) if isinstance(each, Tensor) else like.student.size(1) for each in like[:2]]
    reals = real, teachers_real or widths[1]
    shared, *own = torch.randn(3, rows, max(reals), generator=generator, dtype=like.student.dtype)
    # The two overlap, so that every part of a divergence matters.
    student, teacher = (
        pad((3 * shared + noise)[:, :count], (0, width - count), value=ABSENT)
        for noise, count, width in zip(own, reals, widths, strict=True)
    )
    labels = torch.randint(real, (rows,), generator=generator)
    theirs: Tensor | Recorded | None = None if like.teacher is None else teacher
    if isinstance(like.teacher, Recorded):
        offsets = torch.rand(rows, generator=generator) if like.teacher.holds_draws else None
        theirs = Recorded.of(teacher, labels, max(min(like.teacher.ids.size(1), real // 2), 1), 1.0, offsets)
    gradient = None if like.gradient is None else torch.empty_like(student, dtype=like.gradient.dtype)
    few = LogitChunk(student, theirs, None if like.labels is None else labels, gradient)
    return tree_map_only(Tensor, lambda tensor: tensor.to(like.student.device), few)


def _repeated(few: LogitChunk, like: LogitChunk, index: Tensor) -> LogitChunk:
    """In the memory of `like`, so that a trial needs no more of it than a step."""

    def repeat(rows: Any, out: object = None) -> Any:
        if isinstance(rows, Tensor) and isinstance(out, Tensor):
            return torch.index_select(rows.to(out.dtype), 0, index, out=out)
        return tree_map_only(Tensor, lambda tensor: tensor[index], rows)

    return LogitChunk(
        repeat(few.student, like.student), repeat(few.teacher, like.teacher), repeat(few.labels), like.gradient
    )
