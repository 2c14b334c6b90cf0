"""The one criterion that ModelOpt calls, on the last pipeline stage."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.modules.loss import _Loss

from nemo_kd.losses import Head, fused_head
from nemo_kd.losses.pairs import PairLoss
from nemo_kd.training.batch import Batch
from nemo_kd.training.culprits import broken_sequences
from nemo_kd.training.ledger import Ledger, Sums
from nemo_kd.training.payload import Slot, States


class Criterion(_Loss):
    def __init__(self, ledger: Ledger, config: TransformerConfig, teacher_width: int, vocab_size: int, seed: int):
        super().__init__()
        self.ledger, self.vocab_size = ledger, vocab_size
        self.sequence_parallel = config.sequence_parallel
        objective = ledger.objective
        self.pair_loss = PairLoss(
            objective.pairs, config.hidden_size, teacher_width, shared=objective.shared_projection, seed=seed
        ).to(config.params_dtype)
        for weight in self.parameters():
            weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, student: Head, teacher: Head | None, *, batch: Batch, states: States, validation: bool) -> Tensor:
        """The micro-batch's `Sums`, stacked. Validation computes every term, whatever its weight."""
        objective, weights = self.ledger.objective, self.ledger.weights()
        predicts = validation or (objective.balancer.uses_teacher and not objective.logit_layers)
        head = fused_head(
            student,
            (teacher or batch.recorded) if predicts else None,
            batch.labels if validation or objective.balancer.uses_labels else None,
            loss=objective.logits,
            kd_weight=0.0 if objective.logit_layers else weights.kd_logits,
            lm_weight=weights.lm,
            vocab_size=self.vocab_size,
            group=parallel_state.get_tensor_model_parallel_group(),
            score_teacher=validation,
        )
        loss, kd_logits, kd_hidden = head.loss, head.kd_logits, torch.zeros_like(head.lm)

        def counted(slot: Slot) -> Tensor:
            return states[slot].flatten(0, 1).index_select(0, batch.counted_here)

        if teacher is not None and objective.logit_layers:
            ours = counted(Slot("student", objective.logit_layers[0]))
            theirs = counted(Slot("teacher", objective.logit_layers[1]))
            identity = torch.eye(ours.size(1), dtype=ours.dtype, device=ours.device)
            kd_logits = self._whole(
                fused_head(Head(ours, identity), Head(theirs, identity), loss=objective.logits).loss
            )
            loss = loss + weights.kd_logits * kd_logits
        if teacher is not None and objective.pairs:
            students = [counted(Slot("student", pair.student)) for pair in objective.pairs]
            teachers = [counted(Slot("teacher", pair.teacher)) for pair in objective.pairs]
            kd_hidden = self._whole(self.pair_loss(students, teachers))
            loss = loss + weights.kd_hidden * kd_hidden
        if batch.numbers is not None:
            # Not `loss`: a balancer's weights would carry one sequence's fault into all the others.
            heads, terms = [student, teacher] if teacher else [student], kd_logits + kd_hidden + head.lm
            self.ledger.sequences.append((batch.numbers, broken_sequences(batch, terms.detach(), heads)))
        tokens = torch.full_like(head.lm, len(batch.counted))
        return torch.stack(
            Sums(loss, kd_logits, kd_hidden, head.lm, head.teacher_lm, head.top1_agreement, tokens, tokens * 0)
        )

    def _whole(self, total: Tensor) -> Tensor:
        """Under sequence parallelism, each rank has summed only its slice. The gradient stays with that slice."""
        return tensor_parallel.reduce_from_tensor_model_parallel_region(total) if self.sequence_parallel else total
