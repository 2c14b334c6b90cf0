"""Both output layers and the losses on them, a chunk of tokens at a time, so that full logits never exist."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_kd.errors import UserError
from nemo_kd.losses.divergences import Divergence
from nemo_kd.losses.divergences.forward_kl import ForwardKL
from nemo_kd.losses.products import cpu_product
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.vocabulary import ABSENT, Shard

# Logits in a chunk: enough for matrix products to run at full speed.
_CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
_LEAST_CHUNK_TOKENS = 128
_BLOCK_ROWS = {"cpu": 2048, "cuda": 32768}
_CACHED_LOGITS = 2**18


class Head(NamedTuple):
    """Logits that have not been multiplied out."""

    hidden: Tensor  # [tokens, width]
    weight: Tensor  # [this rank's share of the vocabulary, width]


@dataclass(frozen=True)
class LogitLoss:
    """How the student's predictions are compared with the teacher's."""

    divergence: Divergence = field(default_factory=ForwardKL)
    temperature: float = 1.0
    scale_by_t2: bool = True
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature <= 0:
            raise UserError(f"temperature={self.temperature} must be above 0.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k={self.top_k} must be at least 1.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p} must be above 0, and at most 1.")


class HeadSums(NamedTuple):
    """Sums over the tokens; 0 for a term that was not computed. Only `loss` has a gradient."""

    loss: Tensor
    kd_logits: Tensor
    lm: Tensor
    teacher_lm: Tensor
    top1_agreement: Tensor


def fused_head(
    student: Head,
    teacher: Head | Recorded | None = None,
    labels: Tensor | None = None,
    *,
    loss: LogitLoss | None = None,
    kd_weight: Tensor | float = 1.0,
    lm_weight: Tensor | float = 1.0,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    score_teacher: bool = False,
    chunk_tokens: int | None = None,
) -> HeadSums:
    """`kd_weight * kd_logits + lm_weight * lm`, summed over the given tokens: pass only those that count.

    `kd_logits` needs `teacher`, and `lm` needs `labels`. `score_teacher` adds `teacher_lm` and `top1_agreement`.
    Rows of the weights from `vocab_size` on are padding, and take no part. With a `group`, each rank holds an equal
    share of both weights; all get the same sums, and the gradients of `student.hidden` add up to the whole.
    """
    columns = student.weight.size(0)
    shard = Shard(columns, vocab_size or columns * (group.size() if group else 1), group)
    if isinstance(teacher, Head) and teacher.weight.size(0) != columns and shard.group:
        raise UserError("Split over ranks, the teacher's output layer needs as many rows as the student's.")
    chunk_tokens = chunk_tokens or default_chunk_tokens(student.hidden.device, columns)
    loss = loss or LogitLoss()
    settings = _Settings(loss, shard, kd_weight, lm_weight, score_teacher, chunk_tokens, torch.is_grad_enabled())
    total, sums = _FusedHead.apply(*student, teacher, labels, settings)
    return HeadSums(total, *sums)


def default_chunk_tokens(device: torch.device, columns: int) -> int:
    budget = _CHUNK_LOGITS.get(device.type, _CHUNK_LOGITS["cuda"])
    return max(budget // columns // 64 * 64, _LEAST_CHUNK_TOKENS)


@dataclass(frozen=True)
class _Settings:
    loss: LogitLoss
    shard: Shard
    kd_weight: Tensor | float
    lm_weight: Tensor | float
    score_teacher: bool
    chunk_tokens: int
    with_gradient: bool

    def chunk(
        self, student: Tensor, teacher: Tensor | Recorded | None, labels: Tensor | None, sums: Tensor
    ) -> Tensor | None:
        """Add to `sums`, and return the gradient by the student's logits. Both sets of logits are overwritten."""
        shard, temperature = self.shard, self.loss.temperature
        kd_logits, lm, teacher_lm, agreement = sums
        gradient = None
        shard.log_softmax_(student)
        if labels is not None:
            lm -= shard.pick(student, labels).sum()
        if teacher is not None:
            if self.score_teacher:
                likeliest, label_log_prob = self._scores(teacher, labels)
                agreement += (shard.argmax(student) == likeliest).sum()
                teacher_lm -= label_log_prob
            if temperature != 1:
                log_s = shard.log_softmax_(student / temperature)
            else:
                log_s = student.clone() if labels is not None and self.with_gradient else student
            divergence, gradient = self._distil(teacher, log_s)
            scale = temperature**2 if self.loss.scale_by_t2 else 1.0
            kd_logits += scale * divergence
            if isinstance(weight := self.kd_weight * (scale / temperature), Tensor) or weight != 1:
                gradient *= weight
        if labels is not None and self.with_gradient:
            column, here = shard.locate(labels)
            lm_gradient = student.exp_().scatter_add_(-1, column, -here.to(student.dtype)).mul_(self.lm_weight)
            gradient = lm_gradient if gradient is None else gradient.add_(lm_gradient)
        return gradient if self.with_gradient else None

    def _scores(self, teacher: Tensor | Recorded, labels: Tensor | None) -> tuple[Tensor, Tensor | float]:
        """The teacher's likeliest ids, and the sum of its log-probabilities of the labels."""
        if isinstance(teacher, Recorded):
            return teacher.likeliest, teacher.label_log_prob.sum()
        log_prob = 0.0 if labels is None else self.shard.pick(self.shard.log_softmax_(teacher), labels).sum()
        return self.shard.argmax(teacher), log_prob

    def _distil(self, teacher: Tensor | Recorded, log_s: Tensor) -> tuple[Tensor, Tensor]:
        """The divergence summed over the chunk, and its gradient by the student's logits over the temperature."""
        shard, loss = self.shard, self.loss
        if isinstance(teacher, Recorded):
            return teacher.divergence(loss.divergence, log_s, shard)
        log_t = shard.log_softmax_(teacher if loss.temperature == 1 else teacher.div_(loss.temperature))
        if type(loss.divergence) is ForwardKL and loss.top_k is None and loss.top_p is None:
            return _forward_kl(log_t, log_s, shard)
        divergence, slopes = self._divergence(log_t, log_s)
        # Through the softmax: dD/dz = slope - s * Σ slope. The second pass removes what rounding left of a large sum.
        s = torch.exp(log_s, out=log_t)
        for _ in range(2 if self.with_gradient else 0):
            slopes.addcmul_(s, shard.reduce(slopes.sum(-1, keepdim=True)), value=-1)
        return divergence, slopes

    def _divergence(self, log_t: Tensor, log_s: Tensor) -> tuple[Tensor, Tensor]:
        """The divergence summed over the chunk, and its derivative by this rank's `log_s`."""
        shard, divergence = self.shard, self.loss.divergence
        kept = self._top_entries(log_t)
        if kept is None:
            sums, slopes = divergence.sums_and_slopes(log_t, log_s)
            return shard.reduce(sums.sum()), slopes

        other_s = log_s.masked_fill(kept, ABSENT)
        rest_t, rest_s = shard.logsumexp(log_t.masked_fill(kept, ABSENT)), shard.logsumexp(other_s)
        rest_sums, rest_slopes = divergence.sums_and_slopes(rest_t, rest_s)
        sums, slopes = divergence.sums_and_slopes(log_t.where(kept, ABSENT), log_s.where(kept, ABSENT))
        # An entry of the bucket takes the bucket's slope in proportion to its share of the student's mass there.
        shares = other_s.sub_(rest_s).exp_()
        return shard.reduce(sums.sum()) + rest_sums.sum(), slopes.where(kept, shares.mul_(rest_slopes))

    def _top_entries(self, log_t: Tensor) -> Tensor | None:
        """Entries tied with the last one kept are kept too, so that no layout has to break a tie."""
        top_k, top_p = self.loss.top_k, self.loss.top_p or 1.0
        if top_k is None and top_p == 1:
            return None
        ranked = self.shard.largest(log_t, top_k)
        if top_p == 1:
            return log_t >= ranked[:, -1:]
        last = (ranked.exp().cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=ranked.size(-1) - 1)
        return log_t >= ranked.gather(-1, last)


def _forward_kl(log_t: Tensor, log_s: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    """The usual case, whose gradient is s - t. A CPU takes a few rows at a time, which stay in its cache."""
    rows = max(_CACHED_LOGITS // log_t.size(1), 1) if log_t.is_cpu else len(log_t)
    sums = []
    for t, s in zip(log_t.split(rows), log_s.split(rows), strict=True):
        sums.append((t - s).mul_(t.exp_()).sum())
        s.exp_().sub_(t)
    return shard.reduce(torch.stack(sums).sum()), log_s


def product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product with at least fp32 output: rounded to bf16, close logits would differ mostly by noise."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    if left.is_cpu:
        return cpu_product(left.to(dtype), right.to(dtype))
    return torch.mm(left, right) if left.dtype == dtype else torch.mm(left, right, out_dtype=dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """A block of rows at a time, so that no second tensor of the total's size exists."""
    rows = _BLOCK_ROWS.get(total.device.type, _BLOCK_ROWS["cuda"])
    for block, part in zip(total.split(rows), left.split(rows), strict=True):
        block += product(part, right)


def _logits(head: Head, rows: slice, shard: Shard) -> Tensor:
    # Alone, a rank can leave the padding out. In a group, all shards keep one width.
    logits = product(head.hidden[rows], (head.weight if shard.group else head.weight[: shard.real]).T)
    logits[:, shard.real :] = ABSENT
    return logits


class _FusedHead(torch.autograd.Function):
    """Makes the gradients with the loss, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        teacher: Head | Recorded | None,
        labels: Tensor | None,
        settings: _Settings,
    ) -> tuple[Tensor, Tensor]:
        shard, real = settings.shard, settings.shard.real
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        sums = hidden.new_zeros(4, dtype=torch.float64)
        wanted = [settings.with_gradient and needed for needed in ctx.needs_input_grad]
        hidden_gradient = torch.zeros_like(hidden) if wanted[0] else None
        weight_gradient = torch.zeros_like(weight, dtype=dtype) if wanted[1] else None

        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), settings.chunk_tokens):
                rows = slice(start, start + settings.chunk_tokens)
                gradient = settings.chunk(
                    _logits(Head(hidden, weight), rows, shard),
                    _logits(teacher, rows, shard) if isinstance(teacher, Head) else teacher and teacher.rows(rows),
                    None if labels is None else labels[rows],
                    sums,
                )
                if gradient is None:
                    continue
                gradient = gradient[:, :real].to(hidden.dtype)
                if hidden_gradient is not None:
                    hidden_gradient[rows] = product(gradient, weight[:real])
                if weight_gradient is not None:
                    _add_product(weight_gradient[:real], gradient.T, hidden[rows])
                del gradient  # before the next logits are made

        ctx.save_for_backward(hidden_gradient, weight_gradient)
        sums = sums.to(dtype)
        ctx.mark_non_differentiable(sums)
        return settings.kd_weight * sums[0] + settings.lm_weight * sums[1], sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # In place, as the weight's gradient is as large as the weight. Autograd refuses a second backward pass.
        return *(None if saved is None else saved.mul_(scale) for saved in ctx.saved_tensors), None, None, None
