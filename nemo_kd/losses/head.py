"""Both output layers and the losses on them, a chunk of tokens at a time, so that full logits never exist."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_kd.errors import UserError
from nemo_kd.losses.chunk import ChunkLoss, LogitChunk
from nemo_kd.losses.compiling import fastest
from nemo_kd.losses.objective import LogitLoss
from nemo_kd.losses.products import OutputLayer, add_product, wide_type
from nemo_kd.losses.targets import CappedHead, Head, Targets
from nemo_kd.losses.vocabulary import Shard

# Logits in a chunk: enough for matrix products to run at full speed.
_CHUNK_LOGITS = {"cpu": 3 * 2**23, "cuda": 2**27}
_LEAST_CHUNK_TOKENS = 128


class TrainedRows(NamedTuple):
    """Rows of a frozen output layer that get a gradient. The layer's weight must hold their values already."""

    indices: Tensor  # [rows], within this rank's share of the vocabulary
    values: Tensor  # [rows, width]


class HeadSums(NamedTuple):
    """Sums over the tokens; 0 for a term that was not computed. Only `loss` has a gradient."""

    loss: Tensor
    kd_logits: Tensor
    lm: Tensor
    teacher_lm: Tensor
    top1_agreement: Tensor


def fused_head(
    student: Head,
    teacher: Head | Targets | None = None,
    labels: Tensor | None = None,
    *,
    loss: LogitLoss | None = None,
    kd_weight: Tensor | float = 1.0,
    lm_weight: Tensor | float = 1.0,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    score_teacher: bool = False,
    chunk_tokens: int | None = None,
    trained_rows: TrainedRows | None = None,
) -> HeadSums:
    """`kd_weight * kd_logits + lm_weight * lm`, summed over the given tokens: pass only those that count.

    `kd_logits` needs `teacher`, and `lm` needs `labels`. `score_teacher` adds `teacher_lm` and `top1_agreement`.
    Rows of the weights from `vocab_size` on are padding, and take no part. With a `group`, each rank holds an equal
    share of both weights; all get the same sums, and the gradients of `student.hidden` add up to the whole.
    """
    columns = student.weight.size(0)
    shard = Shard(columns, vocab_size or columns * (group.size() if group else 1), group)
    targets = teacher if isinstance(teacher, Targets) else Targets(head=teacher)
    if targets.head:
        rows, theirs = targets.head.weight.size(0), targets.shard(shard)
        if rows != theirs.columns and shard.group:
            raise UserError("Split over ranks, the teacher's output layer needs as many rows as the student's.")
        if rows < theirs.real:
            raise UserError(f"The teacher's output layer has {rows} rows for {theirs.real} tokens.")
    chunk_tokens = chunk_tokens or default_chunk_tokens(student.hidden.device, columns)
    # As tensors, so that a weight that changes doesn't have a kernel compiled again.
    zero = student.hidden.new_zeros((), dtype=wide_type(student.hidden))
    kd_weight, lm_weight = ((zero + weight).reshape(()) for weight in (kd_weight, lm_weight))
    chunk_loss = ChunkLoss(loss or LogitLoss(), shard, kd_weight, lm_weight, score_teacher)
    indices, trained = trained_rows or (None, student.weight)
    capped = student if isinstance(student, CappedHead) else None
    settings = _HeadSettings(chunk_loss, chunk_tokens, torch.is_grad_enabled(), capped, student.weight, indices)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        total, sums = _FusedHead.apply(student.hidden, trained, targets, labels, settings)
    return HeadSums(total, *sums)


def default_chunk_tokens(device: torch.device, columns: int) -> int:
    budget = _CHUNK_LOGITS.get(device.type, _CHUNK_LOGITS["cuda"])
    return max(budget // columns // 64 * 64, _LEAST_CHUNK_TOKENS)


@dataclass(frozen=True)
class _HeadSettings:
    loss: ChunkLoss
    chunk_tokens: int
    with_gradient: bool
    capped: CappedHead | None  # the student, if it has a cap
    weight: Tensor  # the student's
    trained_indices: Tensor | None  # of its rows that get a gradient, unless all do


class _FusedHead(torch.autograd.Function):
    """Makes the gradients with the loss, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor,
        targets: Targets,
        labels: Tensor | None,
        settings: _HeadSettings,
    ) -> tuple[Tensor, Tensor]:
        loss, tokens, dtype = settings.loss, len(hidden), wide_type(hidden)
        capped, real, indices = settings.capped, loss.shard.real, settings.trained_indices
        ours = OutputLayer(settings.weight, loss.shard, dtype)
        live = targets.head
        theirs = OutputLayer(live.weight, targets.shard(loss.shard), wide_type(live.hidden)) if live else None
        wanted = [settings.with_gradient and needed for needed in ctx.needs_input_grad[:2]]
        hidden_gradient = torch.empty_like(hidden) if wanted[0] else None
        weight_gradient = None
        if wanted[1]:
            weight_gradient = ours.zero_gradient() if indices is None else torch.zeros_like(trained, dtype=dtype)
        sums = hidden.new_zeros(4, dtype=torch.float64)

        def blank_chunk(rows: slice) -> LogitChunk:
            count = len(hidden[rows])
            recorded = targets.recorded.rows(rows) if targets.recorded else None
            return LogitChunk(
                ours.blank_logits(count),
                theirs.blank_logits(count) if theirs else recorded,
                None if labels is None else labels[rows],
                ours.blank_gradient(count) if any(wanted) else None,
            )

        for rows in _even_chunks(tokens, settings.chunk_tokens):
            chunk = blank_chunk(rows)
            if not rows.start:
                loss = fastest(loss, targets, chunk, tokens)
            ours.fill_logits(hidden[rows], capped.finish if capped else None)
            slopes = capped.slopes(chunk.student[:, :real]) if capped and any(wanted) else None
            if live and theirs:
                theirs.fill_logits(live.hidden[rows], live.finish)
            sums += targets.chunk_loss(loss, chunk, rows).sum(0, dtype=torch.float64)
            if chunk.gradient is not None and slopes is not None:
                chunk.gradient[:, :real] *= slopes
            if chunk.gradient is not None and hidden_gradient is not None:
                hidden_gradient[rows] = ours.hidden_gradient(chunk.gradient)
            if chunk.gradient is not None and weight_gradient is not None:
                if indices is None:
                    add_product(weight_gradient[: ours.columns], chunk.gradient.T, hidden[rows])
                else:
                    weight_gradient.addmm_(chunk.gradient[:, indices].T.to(dtype), hidden[rows].to(dtype))

        ctx.save_for_backward(hidden_gradient, None if weight_gradient is None else weight_gradient[: len(trained)])
        ctx.dtypes = hidden.dtype, trained.dtype
        sums = sums.to(dtype)
        ctx.mark_non_differentiable(sums)
        return loss.kd_weight * sums[0] + loss.lm_weight * sums[1], sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *map(_scaled, ctx.saved_tensors, (scale, scale), ctx.dtypes), None, None, None


def _even_chunks(tokens: int, most: int) -> list[slice]:
    """A short last chunk would read all the weights for the sake of a few tokens."""
    step = min(math.ceil(tokens / math.ceil(tokens / most) / 16) * 16, most) if tokens else 1
    return [slice(start, start + step) for start in range(0, tokens, step)]


def _scaled(gradient: Tensor | None, scale: Tensor, dtype: torch.dtype) -> Tensor | None:
    """In one pass, and in place if it can be, as the weight's gradient is as large as the weight."""
    if gradient is None:
        return None
    return torch.mul(
        gradient, scale, out=gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    )
