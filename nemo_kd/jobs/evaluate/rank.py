"""One rank of `evaluate`."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_kd.backends import FrozenModel, frozen_model
from nemo_kd.distillation.criterion import Criterion, LossTracker, Sums
from nemo_kd.distillation.schedule import run_frozen
from nemo_kd.distillation.teachers import LiveTeacher, Teacher, make_teacher
from nemo_kd.losses import LogitLoss, Objective, ReverseKL
from nemo_kd.losses.head import default_chunk_tokens
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import STUDENT, TEACHER, Slot, States
from nemo_kd.planning.inputs import Inputs
from nemo_kd.processes.children import Rank
from nemo_kd.training.rollouts import Policy, generator_settings
from nemo_kd.training.trainer import PreparedDataModule, load_frozen

_MEASURES = {"tokens": "tokens", "loss": "lm", "teacher_loss": "teacher_lm"} | {
    name: name for name in ("kl", "top1_agreement", "bits_per_byte", "teacher_bits_per_byte", "aligned_share")
}


def evaluate(rank: Rank, inputs: Inputs, speed: bool) -> dict[str, float]:
    """A training run's validation, and the same on the model's own answers."""
    student, teacher = frozen_model(inputs.student, inputs.config, STUDENT), make_teacher(inputs)
    models: dict[Slot, FrozenModel | Teacher] = {STUDENT: student, TEACHER: teacher}
    config = load_frozen(rank, inputs.config, inputs.student, student, teacher)
    data = PreparedDataModule(inputs, teacher)

    def validate(batches: Iterator[Any], count: int, loss: LogitLoss) -> dict[str, float]:
        """Its `val_kl` is the divergence of `loss`, with no term for the labels."""
        tracker = LossTracker(Objective(logits=loss), has_teacher=teacher.predicts, has_kl=False, has_experts=False)
        criterion = Criterion(tracker, config, teacher.width, inputs.vocab_size, seed=0)

        def sums(batch: Batch, states: States) -> Tensor:
            targets = (given := teacher.targets(states, batch)) and given.divergence_alone()
            return criterion(student.head(states, batch), targets=targets, batch=batch, states=states, validation=True)

        tracker.add_up(run_frozen(models, config, batches, count, sums))
        total, metrics = Sums(*tracker.sums), tracker.metrics(tracker.sums, validation=True)
        compared = (total.aligned if total.bytes else total.tokens).clamp(min=1)
        return metrics | {"val_kl": float(total.kd_logits / compared)} if teacher.predicts else metrics

    metrics = validate(*data.validation_batches(), LogitLoss()) if inputs.data.has_answers else {}
    measured = {name: metrics[f"val_{term}"] for name, term in _MEASURES.items() if f"val_{term}" in metrics}
    if inputs.config.on_policy.fraction:
        policy = Policy(student.generator(*generator_settings(inputs)), data, inputs)
        batches, count, of_answers = policy.for_validation(keeps_answers=False)
        measured = measured if measured.get("tokens") else {}
        measured |= {"rollout_kl": validate(batches, count, LogitLoss(ReverseKL()))["val_kl"]} | of_answers
    if speed:
        measured["tokens_per_second"] = _speed(STUDENT, LiveTeacher(student), config, data)
    if speed and teacher.predicts:
        measured["teacher_tokens_per_second"] = _speed(TEACHER, teacher, config, data)
    return measured


def _speed(slot: Slot, model: Teacher, config: Any, data: PreparedDataModule) -> float:
    """Of one model alone, up to its logits, on all the ranks. Padding counts, as it takes as long as any token."""
    loader, count = data.validation_batches()
    batches = [each | {"loss_mask": torch.ones_like(each["loss_mask"])} for each in itertools.islice(loader, count)]

    def predict(batch: Batch, states: States) -> None:
        head = (targets := model.targets(states, batch)) and targets.computed()
        assert head
        rows = torch.arange(len(head.hidden), device=head.hidden.device)
        for some in rows.split(default_chunk_tokens(rows.device, len(head.weight))):
            head.logits(some)

    def seconds() -> float:
        started = time.perf_counter()
        run_frozen({slot: model}, config, iter(batches), count, predict)
        torch.distributed.all_reduce(done := torch.zeros(1, device=torch.cuda.current_device()))
        done.item()  # waits for the device, and for the last stage
        return time.perf_counter() - started

    tokens = count * data.config.micro_batch_size * data.config.seq_length
    return tokens * parallel_state.get_data_parallel_world_size() / min(seconds(), seconds())
