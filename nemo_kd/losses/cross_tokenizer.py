"""The loss between two vocabularies, whose tokens are pooled into classes that both have.

A class's logit is the log-sum-exp of its tokens' logits. So any divergence, with its temperature and its truncation,
applies to the classes just as it does to tokens.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.losses.chunk import ChunkLoss, LogitChunk
from nemo_kd.losses.passes import exp_
from nemo_kd.losses.products import ALIGNMENT
from nemo_kd.losses.targets import Head, Targets
from nemo_kd.losses.vocabulary import ABSENT, Shard


class _Members(NamedTuple):
    """A token's share of its class is its weight over the class's sum."""

    classes: Tensor  # [tokens, columns]
    weights: Tensor  # [tokens, columns]
    sums: Tensor  # [tokens, classes]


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

    def for_trial(self, shard: Shard, columns: int, rows: Tensor) -> "CrossTokenizerTargets":
        theirs = self.shard(shard)
        return replace(
            self,
            student_classes=self._held(self.student_classes, shard, columns),
            teacher_classes=self._held(self.teacher_classes, theirs, theirs.real),
            aligned=rows > 0,
            labels=rows,
            labelled=rows != 1,
        )

    def chunk_loss(self, loss: ChunkLoss, chunk: LogitChunk, rows: slice) -> Tensor:
        student, teacher, labels, out = chunk
        assert isinstance(teacher, Tensor)
        aligned, own, labelled = self.aligned[rows, None], self.labels[rows], self.labelled[rows, None]

        def blank(like: Tensor) -> Tensor | None:
            return None if out is None else torch.empty_like(like)

        theirs, _ = self._pooled(loss, teacher, self.teacher_classes, self.shard(loss.shard))
        ours, members = self._pooled(loss, student, self.student_classes, loss.shard)
        whole = Shard(ours.size(1), self.class_count, None)
        sums = replace(loss, shard=whole)(LogitChunk(ours, theirs, None, by_class := blank(ours))).where(aligned, 0)

        # -log(q(y) / Q(its class)) is the cross-entropy among the tokens of that class. Unaligned, it is among all.
        rivals = loss.run(_rivals, student, members.classes, self.student_classes[own, None], aligned)
        within = replace(loss, lm_weight=loss.kd_weight * labelled)(
            LogitChunk(rivals, None, own, gradient := blank(rivals))
        )
        sums[:, :1] += within[:, 1:2].where(labelled, 0)
        if labels is not None:
            sums[:, 1] = loss(LogitChunk(student, None, labels, out))[:, 1]
        if out is not None:
            loss.run(_whole_gradient, gradient, by_class, members, aligned, labels is not None, out)
        return sums

    def _pooled(self, loss: ChunkLoss, logits: Tensor, classes: Tensor, shard: Shard) -> tuple[Tensor, _Members]:
        """The logits of all classes, which are the same on every rank."""
        index, temperature = self._held(classes, shard, logits.size(1)).expand_as(logits), loss.loss.temperature
        peaks = logits.new_full((len(logits), (self.class_count // ALIGNMENT + 1) * ALIGNMENT), ABSENT)
        shard.reduce(peaks.scatter_reduce_(1, index, logits, "amax"), dist.ReduceOp.MAX)
        weights = loss.run(_weights, logits, index, peaks, temperature)
        sums = shard.reduce(torch.zeros_like(peaks).scatter_add_(1, index, weights))
        pooled = loss.run(_class_logits, peaks, sums, temperature)
        pooled[:, self.class_count :] = ABSENT
        return pooled, _Members(index, weights, sums)

    def _held(self, classes: Tensor, shard: Shard, columns: int) -> Tensor:
        """Those of this rank's columns, whose padding is left out."""
        return pad(classes[shard.start :][: shard.real], (0, columns - shard.real), value=self.class_count)


def _weights(logits: Tensor, classes: Tensor, peaks: Tensor, temperature: float) -> Tensor:
    return exp_((logits - peaks.gather(1, classes)).div_(temperature))


def _class_logits(peaks: Tensor, sums: Tensor, temperature: float) -> Tensor:
    return sums.clamp(min=1).log_().mul_(temperature).add_(peaks)  # only a class without a token has a sum below 1


def _rivals(logits: Tensor, classes: Tensor, own: Tensor, aligned: Tensor) -> Tensor:
    return logits.masked_fill(aligned & (classes != own), ABSENT)


def _whole_gradient(
    within: Tensor, by_class: Tensor, members: _Members, aligned: Tensor, adds: bool, out: Tensor
) -> None:
    """Each token takes its share of its class's gradient. It `adds` to `out`, or else overwrites it."""
    shared = (by_class / members.sums).gather(1, members.classes).mul_(members.weights).mul_(aligned).add_(within)
    out.copy_(shared.add_(out) if adds else shared)
