"""The one criterion that ModelOpt calls, and the sums of a step, from which the balancer makes the terms' weights."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.modules.loss import _Loss

from nemo_kd.losses import ForwardKL, Head, LogitLoss, Objective, fused_head
from nemo_kd.losses.head import TrainedRows
from nemo_kd.losses.objective import Dynamic, Matched, PairLoss, Terms
from nemo_kd.losses.targets import Targets, TaughtRows
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import Slot, States

_OF_THE_STEP = ("loss", "kd_hidden", "router")  # and of no one teacher


class Sums(NamedTuple):
    """Over counted tokens. They travel as one tensor, with a row for each teacher."""

    loss: Tensor
    kd_logits: Tensor
    kd_hidden: Tensor
    lm: Tensor
    teacher_lm: Tensor
    top1_agreement: Tensor
    tokens: Tensor
    kl: Tensor  # the forward KL at temperature 1, in validation
    router: Tensor  # from every stage, and so not from the criterion
    top_mass: Tensor  # of a served teacher's entries
    # Only across tokenizers:
    aligned: Tensor
    bytes: Tensor
    teacher_bytes: Tensor  # of the teacher's own tokens, which `teacher_lm` is then summed over

    @classmethod
    def of(cls, **given: Tensor) -> "Sums":
        """The others are 0."""
        return cls(**dict.fromkeys(cls._fields, torch.zeros_like(given["tokens"])) | given)


def _means(rows: list[Any], names: list[str], validation: bool) -> dict[str, float]:
    """Over the tokens of some teachers, whose `Sums` are plain numbers here."""
    total: Any = Sums._make(map(sum, zip(*rows, strict=True)))
    means = {name: getattr(total, name) / max(total.tokens, 1) for name in names}
    if total.top_mass:
        means["teacher_top_mass"] = total.top_mass / sum(row.tokens for row in rows if row.top_mass)
    if total.bytes:  # losses per token can't be compared between tokenizers, and those per byte can
        means.pop("teacher_lm", None)
        compared = sum(row.aligned if row.bytes else row.tokens for row in rows)
        if validation and all(row.bytes or not row.tokens for row in rows):
            means["bits_per_byte"] = total.lm / math.log(2) / total.bytes
            means["teacher_bits_per_byte"] = total.teacher_lm / math.log(2) / max(total.teacher_bytes, 1)
        means["aligned_share"] = compared / total.tokens
        means |= {name: getattr(total, name) / max(compared, 1) for name in ("top1_agreement", "kl") if validation}
    return means | ({"tokens": int(total.tokens)} if validation else {})


class _Balance:
    """An objective, with the means of the last step that used it."""

    def __init__(self, objective: Objective, prefix: str) -> None:
        """`prefix` goes before each name in a checkpoint."""
        self.objective, self.means, self.measured = objective, torch.ones(len(Terms._fields)), False
        balancer = objective.balancer
        used = (balancer.uses_teacher, balancer.uses_teacher and bool(objective.pairs), balancer.uses_labels)
        self._names = [prefix + name for name in Terms._fields]
        self._computed = set(itertools.compress(self._names, used))

    def state(self) -> dict[str, float]:
        means = zip(self._names, self.means.tolist(), strict=True) if self.measured else ()
        return {name: mean for name, mean in means if name in self._computed}

    def restore(self, state: dict[str, float]) -> None:
        """If the objective has gained a term since, the next step measures them all anew."""
        self.measured = self._computed <= set(state)
        self.means = torch.tensor([state.get(name, 0.0) for name in self._names])


def _without_labels(objective: Objective) -> Objective:
    balancer = objective.balancer
    return replace(objective, balancer=Dynamic() if isinstance(balancer, Matched) else replace(balancer, alpha=1.0))


class LossTracker:
    """Shared by the chunks of a model. Only `state`, `restore` and `metrics` wait for the device."""

    def __init__(self, objective: Objective, *, teachers: Sequence[str], has_kl: bool, has_experts: bool) -> None:
        """`teachers` has their names."""
        self.teachers, self.has_kl, self.has_experts = teachers, has_kl, has_experts
        self.sums = torch.zeros(len(teachers) or 1, len(Sums._fields), dtype=torch.float64)  # of the last step
        self.router: Tensor | float = 0.0  # this rank's sum, so far in this step
        self.sequences: list[tuple[Tensor, Tensor]] = []  # of each micro-batch: their numbers, and which are broken
        # The terms have other sizes on the student's own answers, so each kind of step keeps its own means.
        self._balance = self._ordinary = _Balance(objective, "")
        self._on_policy = _Balance(_without_labels(objective), "on_policy.")

    def begin_step(self, *, on_policy: bool) -> None:
        """An on-policy step has no language-model loss, as its labels are the student's own."""
        self._balance = self._on_policy if on_policy else self._ordinary

    @property
    def objective(self) -> Objective:
        return self._balance.objective

    @property
    def total(self) -> Sums:
        return Sums(*self.sums.sum(0))

    @property
    def needs_priming(self) -> bool:
        return not self._balance.measured and self.objective.balancer.needs_means(bool(self.objective.pairs))

    def weights(self) -> Terms:
        self._balance.means = self._balance.means.cuda()
        return self.objective.balancer.weights(self._balance.means)

    def add_up(self, micro_batches: Iterable[Tensor]) -> None:
        """Leave the sums of all ranks' micro-batches in `sums`, on every rank."""
        sums = torch.zeros(self.sums.shape, dtype=torch.float64, device=torch.cuda.current_device())
        if parallel_state.get_tensor_model_parallel_rank() == 0:  # the others hold copies
            for each in micro_batches:
                sums += each
        sums[0, Sums._fields.index("router")] = self.router
        torch.distributed.all_reduce(sums)
        self.sums, self.router = sums, 0.0

    def learn(self) -> None:
        """Take the last step's means for the next step's ratios, unless it counted no token."""
        sums, balance = self.total, self._balance
        means = torch.stack([sums.kd_logits, sums.kd_hidden, sums.lm]) / sums.tokens
        balance.means, balance.measured = means.float().where(sums.tokens > 0, balance.means.cuda()), True

    def state(self) -> dict[str, float]:
        return self._ordinary.state() | self._on_policy.state()

    def restore(self, state: dict[str, float]) -> None:
        self._ordinary.restore(state)
        self._on_policy.restore(state)

    def metrics(self, sums: Tensor, *, validation: bool) -> dict[str, float]:
        """The mean of each term that was computed, and for each of several teachers the same, as `TERM/NAME`."""
        if validation:
            names = ["kl", "lm"] if self.has_kl else ["lm"]
            names += ["teacher_lm", "kd_logits", "top1_agreement"] if self.teachers else []
            names += ["kd_hidden"] if self.objective.pairs else []
        else:
            names = ["loss", *(["kd_logits", "kd_hidden"] if self.objective.balancer.uses_teacher else [])]
            names += ["lm"] if self.objective.balancer.uses_labels else []
            names += ["router"] if self.has_experts else []
        rows = [Sums(*row) for row in sums.tolist()]
        means, of_each = _means(rows, names, validation), [name for name in names if name not in _OF_THE_STEP]
        for teacher, row in zip(self.teachers, rows, strict=False):
            if teacher and row.tokens and (validation or self.objective.balancer.uses_teacher):
                means |= {f"{name}/{teacher}": mean for name, mean in _means([row], of_each, validation).items()}
        return {f"val_{name}" if validation else name: mean for name, mean in means.items()}


class Criterion(_Loss):
    def __init__(self, tracker: LossTracker, config: TransformerConfig, teacher_width: int, vocab_size: int, seed: int):
        super().__init__()
        self.tracker, self.vocab_size = tracker, vocab_size
        self.sequence_parallel = config.sequence_parallel
        objective = tracker.objective
        self.pair_loss = PairLoss(
            objective.pairs, config.hidden_size, teacher_width, shared=objective.shared_projection, seed=seed
        ).to(config.params_dtype)
        for weight in self.parameters():
            weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(
        self,
        student: Head,
        _: object = None,
        *,
        targets: Targets | None,
        batch: Batch,
        states: States,
        validation: bool,
        trained_rows: TrainedRows | None = None,
    ) -> Tensor:
        """The micro-batch's `Sums`, stacked for each teacher. Validation computes every term, whatever its weight."""
        found = {
            part.teacher: self._sums(student, part, batch, states, validation, trained_rows)
            for part in (targets.parts() if targets else [TaughtRows(0, slice(None), None)])
        }
        if batch.numbers is not None:
            # Not `loss`: a balancer's weights would carry one sequence's fault into all the others.
            heads = [student, targets.head] if targets and targets.head else [student]
            terms = torch.stack([each.kd_logits + each.kd_hidden + each.lm for each in found.values()]).sum()
            self.tracker.sequences.append((batch.numbers, _broken_sequences(batch, terms.detach(), heads)))
        rows = {teacher: torch.stack(sums) for teacher, sums in found.items()}
        blank = torch.zeros_like(next(iter(rows.values())))
        return torch.stack([rows.get(teacher, blank) for teacher in range(len(self.tracker.sums))])

    def _sums(
        self,
        whole: Head,
        part: TaughtRows,
        batch: Batch,
        states: States,
        validation: bool,
        trained_rows: TrainedRows | None,
    ) -> Sums:
        student, labels, targets = whole.with_hidden(whole.hidden[part.rows]), batch.labels[part.rows], part.targets
        objective, weights = self.tracker.objective, self.tracker.weights()
        predicts = validation or (objective.balancer.uses_teacher and not objective.logit_layers)
        head = fused_head(
            student,
            targets if predicts else None,
            labels if validation or objective.balancer.uses_labels else None,
            loss=objective.logits,
            kd_weight=0.0 if objective.logit_layers else weights.kd_logits,
            lm_weight=weights.lm,
            vocab_size=self.vocab_size,
            group=parallel_state.get_tensor_model_parallel_group(),
            score_teacher=validation,
            trained_rows=trained_rows,
        )
        loss, kd_logits, kd_hidden = head.loss, head.kd_logits, torch.zeros_like(head.lm)

        def counted(slot: Slot) -> Tensor:
            return states[slot].flatten(0, 1).index_select(0, batch.counted_here)

        if targets is not None and objective.logit_layers:
            ours = counted(Slot("student", objective.logit_layers[0]))
            theirs = counted(Slot("teacher", objective.logit_layers[1]))
            identity = torch.eye(ours.size(1), dtype=ours.dtype, device=ours.device)
            kd_logits = self._whole(
                fused_head(Head(ours, identity), Head(theirs, identity), loss=objective.logits).loss
            )
            loss = loss + weights.kd_logits * kd_logits
        if targets is not None and objective.pairs:
            students = [counted(Slot("student", pair.student)) for pair in objective.pairs]
            teachers = [counted(Slot("teacher", pair.teacher)) for pair in objective.pairs]
            kd_hidden = self._whole(self.pair_loss(students, teachers))
            loss = loss + weights.kd_hidden * kd_hidden
        tokens = torch.full_like(head.lm, len(labels))
        sums = head._asdict() | {"loss": loss, "kd_logits": kd_logits, "kd_hidden": kd_hidden, "tokens": tokens}
        if validation and targets and self.tracker.has_kl:
            is_kl = _is_plain_kl(objective.logits) and targets.is_plain
            sums["kl"] = head.kd_logits if is_kl else self._kl(student, targets)
        return Sums.of(**sums | (targets.totals(validation) if targets else {}))

    def _kl(self, student: Head, targets: Targets) -> Tensor:
        """The one measure that runs with different objectives share."""
        group = parallel_state.get_tensor_model_parallel_group()
        return fused_head(student, targets.divergence_alone(), vocab_size=self.vocab_size, group=group).kd_logits

    def _whole(self, total: Tensor) -> Tensor:
        """Under sequence parallelism, each rank has summed only its slice. The gradient stays with that slice."""
        return tensor_parallel.reduce_from_tensor_model_parallel_region(total) if self.sequence_parallel else total


def _is_plain_kl(loss: LogitLoss) -> bool:
    return type(loss.divergence) is ForwardKL and (loss.temperature, loss.top_k, loss.top_p or 1) == (1, None, 1)


def _broken_sequences(batch: Batch, loss: Tensor, heads: list[Head]) -> Tensor:
    """For each sequence of a micro-batch, whether it is to blame for a loss that is not finite. Stays on the device.

    Those whose final states are not finite are. If there are none, all that count are.
    """
    owners = batch.counted % len(batch.tokens)
    states = torch.stack([head.hidden.detach().sum(-1, dtype=torch.float32) for head in heads]).sum(0)
    broken = ~states.isfinite()
    broken |= ~broken.any() & ~loss.isfinite()
    return owners.new_zeros(len(batch.tokens)).index_add_(0, owners, broken.long()) > 0
