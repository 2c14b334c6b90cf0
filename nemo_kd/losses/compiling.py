"""Whether the head's passes are compiled: where that pays, and only after they have agreed with the plain ones."""

import os
import warnings
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nemo_kd.errors import SlowPathWarning, UserError, first_line
from nemo_kd.losses.chunk import Chunk, ChunkLoss
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.running import run_compiled
from nemo_kd.losses.vocabulary import Shard

_CHECKED_ROWS = 4
_LEAST_CPU_LOGITS = 2**25  # in a micro-batch. With fewer, a short run would not win back the time of compiling.
_passed: dict[tuple[object, ...], bool] = {}


def _wants_compiling(logits: Tensor, tokens: int) -> bool:
    """Sizes decide, and no timing, so that a resumed run rounds as it did before."""
    choice = os.environ.get("NEMO_KD_COMPILE") or None
    if choice not in (None, "0", "1"):
        raise UserError(f"NEMO_KD_COMPILE={choice} must be 0 or 1.")
    if choice:
        return choice == "1"
    return logits.is_cuda or (logits.is_cpu and tokens * logits.size(1) >= _LEAST_CPU_LOGITS)


def fastest(loss: ChunkLoss, chunk: Chunk, tokens: int) -> ChunkLoss:
    """The loss to use for `tokens` in chunks like this one, whose values are not read."""
    if not _wants_compiling(chunk.student, tokens):
        return loss
    settings = (type(loss.loss.divergence), loss.loss.temperature, loss.loss.top_k, loss.loss.top_p, loss.score_teacher)
    inputs = (chunk.student.size(1), chunk.student.dtype, chunk.student.device, *map(type, chunk))
    kind = (*settings, *inputs, getattr(chunk.gradient, "dtype", None), getattr(chunk.teacher, "holds_draws", None))
    if kind not in _passed:
        fault = _fault(loss, chunk)
        _passed[kind] = fault is None
        if fault:
            warnings.warn(f"The loss runs uncompiled, which is slower. {fault}", SlowPathWarning, stacklevel=1)
    return replace(loss, run=run_compiled) if _passed[kind] else loss


def _fault(loss: ChunkLoss, like: Chunk) -> str | None:
    """Each rank checks alone. One that gives way still makes the same exchanges as the others."""
    (rows, columns), one = like.student.shape, torch.ones_like(loss.kd_weight)
    loss = replace(loss, shard=Shard(columns, columns, None), kd_weight=one, lm_weight=one / 2)
    expected = loss(plain := _trial(like, 1))
    try:
        with torch._dynamo.config.patch(suppress_errors=False):  # importing NeMo turns this on
            # The compiler tunes a kernel for the number of rows that it first sees.
            actual = replace(loss, run=run_compiled)(compiled := _trial(like, -(-rows // _CHECKED_ROWS)))
    except Exception as error:
        return f"Compiling it failed: {first_line(error)}"
    pairs = [*zip(actual.T, expected.T, strict=True)]
    if compiled.gradient is not None and plain.gradient is not None:
        pairs.append((compiled.gradient, plain.gradient))
    for ours, theirs in pairs:
        allowed = max(1e-4, torch.finfo(theirs.dtype).eps) * theirs.float().norm()
        if not (ours[:_CHECKED_ROWS].float() - theirs.float()).norm() <= allowed:
            return "Compiled, it gave another result on a trial input."
    return None


def _trial(like: Chunk, copies: int) -> Chunk:
    """A few random rows, repeated. They are always the same, and leave the run's random numbers alone."""
    columns, generator = like.student.size(1), torch.Generator().manual_seed(0)
    noise = torch.randn(3, _CHECKED_ROWS, columns, generator=generator, dtype=like.student.dtype)
    student, teacher = 3 * noise[0] + noise[1:]  # they overlap, so that every part of a divergence matters
    labels = torch.randint(columns, (_CHECKED_ROWS,), generator=generator)
    theirs: Tensor | Recorded | None = None if like.teacher is None else teacher
    if isinstance(like.teacher, Recorded):
        offsets = torch.rand(_CHECKED_ROWS, generator=generator) if like.teacher.holds_draws else None
        theirs = Recorded.of(teacher, labels, min(like.teacher.ids.size(1), columns // 2), 1.0, offsets)
    few = Chunk(student, theirs, None if like.labels is None else labels, None)
    chunk = tree_map_only(Tensor, lambda rows: torch.cat([rows.to(like.student.device)] * copies), few)
    return chunk._replace(
        gradient=None if like.gradient is None else torch.empty_like(chunk.student, dtype=like.gradient.dtype)
    )
