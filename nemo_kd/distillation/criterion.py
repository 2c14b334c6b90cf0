"""The one criterion that ModelOpt calls, on the last pipeline stage."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.modules.loss import _Loss

from nemo_kd.distillation.tracker import LossTracker, Sums
from nemo_kd.losses import ForwardKL, Head, LogitLoss, fused_head
from nemo_kd.losses.head import TrainedRows
from nemo_kd.losses.objective import PairLoss
from nemo_kd.losses.targets import Targets
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import Slot, States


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
        """The micro-batch's `Sums`, stacked. Validation computes every term, whatever its weight."""
        objective, weights = self.tracker.objective, self.tracker.weights()
        predicts = validation or (objective.balancer.uses_teacher and not objective.logit_layers)
        head = fused_head(
            student,
            targets if predicts else None,
            batch.labels if validation or objective.balancer.uses_labels else None,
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
        if batch.numbers is not None:
            # Not `loss`: a balancer's weights would carry one sequence's fault into all the others.
            heads = [student, targets.head] if targets and targets.head else [student]
            terms = kd_logits + kd_hidden + head.lm
            self.tracker.sequences.append((batch.numbers, _broken_sequences(batch, terms.detach(), heads)))
        tokens = torch.full_like(head.lm, len(batch.counted))
        sums = head._asdict() | {"loss": loss, "kd_logits": kd_logits, "kd_hidden": kd_hidden, "tokens": tokens}
        if validation and targets and self.tracker.has_kl:
            is_kl = _is_plain_kl(objective.logits) and targets.is_plain
            sums["kl"] = head.kd_logits if is_kl else self._kl(student, targets)
        return torch.stack(Sums.of(**sums | (targets.totals(validation) if targets else {})))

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
