"""The loss between two vocabularies, whose tokens are pooled into classes that both have.

A class's logit is the log-sum-exp of its tokens' logits. So any divergence, with its temperature and its truncation,
applies to the classes just as it does to tokens.
"""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_kd.losses.chunk import ChunkLoss, LogitChunk
from nemo_kd.losses.targets import Head, Targets
from nemo_kd.losses.vocabulary import ABSENT, Shard


@dataclass(frozen=True, kw_only=True)
class CrossTokenizerTargets(Targets):
    """A teacher's predictions in its own vocabulary, with a row for each of the student's tokens."""

    head: Head
    student_classes: Tensor  # of each token in the whole vocabulary
    teacher_classes: Tensor  # the same, with `class_count` for one that is left out
    class_count: int
    aligned: Tensor  # [tokens]: whether the teacher has a prediction there
    labels: Tensor  # [tokens]
    labelled: Tensor  # [tokens]: false where the label is the student's own sample, which teaches nothing

    is_plain = False

    def shard(self, student: Shard) -> Shard:
        return Shard(len(self.head.weight), len(self.teacher_classes), student.group)

    def divergence_alone(self) -> "CrossTokenizerTargets":
        return replace(self, labelled=torch.zeros_like(self.labelled))

    def chunk_loss(self, loss: ChunkLoss, chunk: LogitChunk, rows: slice) -> Tensor:
        student, teacher, labels, out = chunk
        assert isinstance(teacher, Tensor)
        shard, temperature, aligned = loss.shard, loss.loss.temperature, self.aligned[rows, None]
        real, classes = shard.real, self.student_classes[shard.start :][: shard.real]

        def blank(like: Tensor) -> Tensor | None:
            return None if out is None else torch.empty_like(like)

        theirs, _ = self._pooled(teacher, self.teacher_classes, self.shard(shard), temperature)
        ours, shares = self._pooled(student, self.student_classes, shard, temperature)
        whole = Shard(self.class_count, self.class_count, None)
        sums = replace(loss, shard=whole)(LogitChunk(ours, theirs, None, by_class := blank(ours))).where(aligned, 0)

        # -log(q(y) / Q(its class)) is the cross-entropy among the tokens of that class. Unaligned, it is among all.
        own, labelled = self.labels[rows], self.labelled[rows, None]
        rivals = student.clone()
        rivals[:, :real].masked_fill_(aligned & (classes != self.student_classes[own, None]), ABSENT)
        within = replace(loss, lm_weight=loss.kd_weight * labelled)(
            LogitChunk(rivals, None, own, gradient := blank(rivals))
        )
        sums[:, :1] += within[:, 1:2].where(labelled, 0)
        if by_class is not None and gradient is not None:
            gradient[:, :real].addcmul_(shares, by_class.mul_(aligned).gather(1, classes.expand_as(shares)))

        if labels is not None:
            sums[:, 1] = loss(LogitChunk(student, None, labels, out))[:, 1]
        if out is not None and gradient is not None:
            out.copy_(gradient if labels is None else gradient.add_(out))
        return sums

    def _pooled(self, logits: Tensor, classes: Tensor, shard: Shard, temperature: float) -> tuple[Tensor, Tensor]:
        """The logits of all classes, the same on every rank, and each of this rank's tokens' share of its class."""
        logits = logits[:, : shard.real]
        index = classes[shard.start :][: shard.real].expand_as(logits)
        peaks = logits.new_full((len(logits), self.class_count + 1), ABSENT)
        shard.reduce(peaks.scatter_reduce_(1, index, logits, "amax"), dist.ReduceOp.MAX)
        weights = (logits - peaks.gather(1, index)).div_(temperature).exp_()
        sums = shard.reduce(torch.zeros_like(peaks).scatter_add_(1, index, weights))
        weights /= sums.gather(1, index)
        return peaks.add_(sums.log_(), alpha=temperature)[:, : self.class_count], weights
