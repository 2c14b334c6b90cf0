"""From one chunk's logits to its losses and their gradient: the order of the passes, and what the ranks exchange."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_kd.losses import passes
from nemo_kd.losses.divergences.forward_kl import ForwardKL
from nemo_kd.losses.objective import LogitLoss
from nemo_kd.losses.passes import Bucket, Labels, Runner, Softmax, run_plain
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.vocabulary import ABSENT, Shard

_DIGITS = ((20, 11), (10, 10), (0, 10))  # the lowest bit and the number of bits of each digit of a positive float32
_UNIT = 2**30  # a probability of 1. Whole numbers add up alike in any order, and so in any layout.


class LogitChunk(NamedTuple):
    """The logits are [tokens, columns], and the student's may get overwritten."""

    student: Tensor
    teacher: Tensor | Recorded | None
    labels: Tensor | None
    gradient: Tensor | None  # receives the gradient by the student's logits


@dataclass(frozen=True)
class ChunkLoss:
    loss: LogitLoss
    shard: Shard
    kd_weight: Tensor
    lm_weight: Tensor
    score_teacher: bool
    run: Runner = run_plain

    def __call__(self, chunk: LogitChunk) -> Tensor:
        """[tokens, 4]: `kd_logits`, `lm`, `teacher_lm` and `top1_agreement`, or 0 for one that was not computed."""
        student, teacher, labels, out = chunk
        kd_logits = lm = teacher_lm = agreement = student.new_zeros(len(student), 1)
        tempered, plain = self._softmaxes(student, also_plain=labels is not None)
        for_gradient = None
        if labels is not None:
            lm = -self._log_probs_of(plain, labels)
            column, here = self.shard.locate(labels)
            for_gradient = None if out is None else Labels(plain, column.where(here, -1), self.lm_weight)

        if isinstance(teacher, Tensor):
            theirs, their_plain = self._softmaxes(teacher, also_plain=self.score_teacher and labels is not None)
            if self.score_teacher:
                agreement = (self.shard.argmax(student) == self.shard.argmax(teacher))[:, None]
                teacher_lm = teacher_lm if labels is None else -self._log_probs_of(their_plain, labels)
            kd_logits = self._from_logits(theirs, tempered, for_gradient, out)
        elif teacher is not None:
            if self.score_teacher:
                agreement = (self.shard.argmax(student) == teacher.likeliest)[:, None]
                teacher_lm = -teacher.label_log_prob[:, None]
            kd_logits = self._from_recorded(teacher, tempered, for_gradient, out)
        elif for_gradient is not None:
            self.run(passes.cross_entropy, for_gradient, out)
        elif out is not None:
            out.zero_()
        return torch.cat([self._scale * kd_logits, lm, teacher_lm, agreement], -1)

    @property
    def _is_forward_kl(self) -> bool:
        return type(self.loss.divergence) is ForwardKL and not self._truncates

    @property
    def _truncates(self) -> bool:
        return self.loss.top_k is not None or self.loss.top_p not in (None, 1)

    @property
    def _scale(self) -> float:
        return self.loss.temperature**2 if self.loss.scale_by_t2 else 1.0

    @property
    def _weight(self) -> Tensor:
        """Of the divergence's gradient by the logits over the temperature."""
        return self.kd_weight * (self._scale / self.loss.temperature)

    def _from_logits(self, teacher: Softmax, student: Softmax, labels: Labels | None, out: Tensor | None) -> Tensor:
        run, reduce = self.run, self.shard.reduce
        if self._is_forward_kl:
            return reduce(run(passes.forward_kl, teacher, student, self._weight, labels, out))
        bucket, in_bucket = self._bucket(teacher, student) if self._truncates else (None, 0.0)
        # Not over the teacher's logits: a compiled pass that overwrites what it sums goes through a copy.
        slopes = out if out is None or out.dtype == student.logits.dtype else torch.empty_like(student.logits)
        # A user's divergence is spared the columns that only alignment has added.
        real = self.shard.real or student.logits.size(1)
        sides = (side._replace(logits=side.logits[:, :real].detach()) for side in (teacher, student))
        written = None if slopes is None else slopes[:, :real].detach()
        sums = reduce(run(passes.slopes, self.loss.divergence, *sides, bucket, written))
        if slopes is not None:
            slopes[:, real:].zero_()
            total = sums[:, 1:].contiguous()
            left = reduce(run(passes.remainder, student, slopes, total))
            run(passes.through_softmax, student, slopes, total, left, self._weight, labels, out)
        return sums[:, :1] + in_bucket

    def _bucket(self, teacher: Softmax, student: Softmax) -> tuple[Bucket, Tensor]:
        """The entries that are cut off, and their one term of the divergence."""
        depth = cut_depth(teacher, self.loss.top_k, self.loss.top_p or 1.0, self.shard, self.run)
        masses = self.run(passes.bucket_masses, teacher, student, depth)
        log_t, log_s = (torch.add(*self._joined(side, (1.0,))) for side in (masses[:2], masses[2:]))
        term, slope = self.loss.divergence.sums_and_slopes(log_t, log_s)
        return Bucket(depth, log_s, slope), term[:, None]

    def _from_recorded(self, teacher: Recorded, student: Softmax, labels: Labels | None, out: Tensor | None) -> Tensor:
        """The gradient is a multiple of the student's probabilities, apart from the few recorded entries."""
        logits, (columns, here) = student.logits, self.shard.locate(teacher.ids)
        picked = self.shard.pick(logits, teacher.ids)
        if teacher.holds_draws:
            sums, at_ids, elsewhere = teacher.estimate(student.log_probs(picked))
            others, at_ids = student, at_ids * self._weight
        else:
            others, _ = self._softmaxes(logits.scatter_add_(-1, columns, here * logits.new_full((), ABSENT)))
            rest = student.log_probs(others.peak) + others.log_sum
            sums, at_ids, elsewhere = teacher.divergence(self.loss.divergence, student.log_probs(picked), rest)
            at_ids = at_ids * self._weight
            if labels is not None:  # the pass below no longer sees these logits
                at_ids += labels.student.log_probs(picked).exp_() * labels.weight
        if out is not None:
            dense = out if out.dtype == logits.dtype else logits  # rounded only after the two parts have cancelled
            self.run(passes.probabilities, others, elsewhere * self._weight, labels, dense)
            out.copy_(dense.scatter_add_(-1, columns, at_ids * here))
        return sums

    def _softmaxes(self, logits: Tensor, also_plain: bool = False) -> tuple[Softmax, Softmax]:
        """At the loss's temperature and, if asked for, at 1."""
        temperature = self.loss.temperature
        temperatures = (temperature, 1.0) if also_plain and temperature != 1 else (temperature,)
        peak, *log_sums = self._joined(self.run(passes.masses, logits, temperatures), temperatures)
        softmaxes = [Softmax(logits, peak, *each) for each in zip(log_sums, temperatures, strict=True)]
        return softmaxes[0], softmaxes[-1]

    def _joined(self, masses: tuple[Tensor, ...], temperatures: tuple[float, ...]) -> tuple[Tensor, ...]:
        """From this rank's `masses`, the peak and the logarithm of each sum over all the ranks."""
        peak, *sums = masses
        if self.shard.group:
            mine, peak = peak, self.shard.reduce(peak.clone(), dist.ReduceOp.MAX)
            sums = list(self.shard.reduce(torch.stack(passes.rebased(sums, mine - peak, temperatures))))
        return peak, *(each.log() for each in sums)

    def _log_probs_of(self, softmax: Softmax, labels: Tensor) -> Tensor:
        return softmax.log_probs(self.shard.pick(softmax.logits, labels))


def cut_depth(teacher: Softmax, top_k: int | None, top_p: float, shard: Shard, run: Runner) -> Tensor:
    """How far below its row's peak `top_k` and `top_p` cut off. Ties are kept too, so no layout has to break one."""
    if top_k is None:
        return _nucleus_depth(teacher, top_p, shard, run)
    ranked = shard.largest(teacher.logits, top_k)
    if top_p == 1:
        return teacher.peak - ranked[:, -1:]
    last = (teacher.log_probs(ranked).exp_().cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=ranked.size(-1) - 1)
    return teacher.peak - ranked.gather(-1, last)


def _nucleus_depth(teacher: Softmax, top_p: float, shard: Shard, run: Runner) -> Tensor:
    """A radix selection, in place of a sort: positive floats are ordered as their bits are.

    Each round adds up the mass by the next digit of the depth, and keeps the digit at which `top_p` is reached.
    """
    found = torch.zeros_like(teacher.peak, dtype=torch.int32)
    missing = torch.full_like(found, max(round(top_p * _UNIT), 1))
    for lowest, count in _DIGITS:
        by_digit = shard.reduce(run(_mass_by_digit, teacher, found, lowest, count))
        running = by_digit.cumsum(-1, dtype=torch.int32)
        missing = missing.minimum(running[:, -1:])  # rounding may leave the whole a little under 1
        digit = (running < missing).sum(-1, keepdim=True).clamp(max=2**count - 1)
        missing = missing - (running - by_digit).gather(-1, digit)
        found = found | (digit.int() << lowest)
    if teacher.peak.dtype == torch.float64:  # its depths were rounded, possibly down
        found = found + 1
    return found.view(torch.float32).to(teacher.peak.dtype)


def _mass_by_digit(teacher: Softmax, found: Tensor, lowest: int, count: int) -> Tensor:
    """[tokens, 2**count], of the entries whose higher digits are those of `found`."""
    digits = ((teacher.peak - teacher.logits).float().view(torch.int32) ^ found) >> lowest
    mass = teacher.log_probs().exp_().mul_(_UNIT).round_().int().masked_fill_(digits >= 2**count, 0)
    return mass.new_zeros(len(mass), 2**count).scatter_add_(-1, (digits & (2**count - 1)).long(), mass)
