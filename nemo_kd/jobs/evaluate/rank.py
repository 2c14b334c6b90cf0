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
from nemo_kd.losses import TVD, LogitLoss, Objective, ReverseKL
from nemo_kd.losses.head import default_chunk_tokens
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import STUDENT, TEACHER, Slot, States
from nemo_kd.planning.inputs import Inputs
from nemo_kd.processes.children import Rank
from nemo_kd.scoring.scores import Generated
from nemo_kd.training.rollouts import Policy, answer_scored, generator_settings, scored_requests
from nemo_kd.training.trainer import PreparedDataModule, load_frozen

_MEASURES = {"tokens": "tokens", "loss": "lm", "teacher_loss": "teacher_lm"} | {
    name: name for name in ("kl", "top1_agreement", "bits_per_byte", "teacher_bits_per_byte", "aligned_share")
}


def evaluate(rank: Rank, inputs: Inputs, speed: bool) -> tuple[dict[str, float], Generated | None, Generated | None]:
    """A training run's validation, the same on the model's own answers, and each model's answers to score."""
    student, teacher = frozen_model(inputs.student, inputs.config, STUDENT), make_teacher(inputs)
    models: dict[Slot, FrozenModel | Teacher] = {STUDENT: student, TEACHER: teacher}
    config = load_frozen(rank, inputs.config, inputs.student, student, teacher)
    data = PreparedDataModule(inputs, teacher)

    def validate(
        batches: Iterator[Any], count: int, loss: LogitLoss, name: str, has_kl: bool = False
    ) -> dict[str, float]:
        """The divergence of `loss`, with no term for the labels, is given under `name`."""
        tracker = LossTracker(Objective(logits=loss), has_teacher=teacher.predicts, has_kl=has_kl, has_experts=False)
        criterion = Criterion(tracker, config, teacher.hidden_size, inputs.vocab_size, seed=0)

        def sums(batch: Batch, states: States) -> Tensor:
            targets = (given := teacher.targets(states, batch)) and given.divergence_alone()
            return criterion(student.head(states, batch), targets=targets, batch=batch, states=states, validation=True)

        tracker.add_up(run_frozen(models, config, batches, count, sums))
        total, metrics = Sums(*tracker.sums), tracker.metrics(tracker.sums, validation=True)
        compared = (total.aligned if total.bytes else total.tokens).clamp(min=1)
        return metrics | {name: float(total.kd_logits / compared)} if teacher.predicts else metrics

    metrics: dict[str, float] = {}
    if inputs.data.has_answers and teacher.predicts and not inputs.config.teacher.cross_tokenizer:
        metrics = validate(*data.validation_batches(), LogitLoss(TVD()), "distance", has_kl=True)
    elif inputs.data.has_answers:
        metrics = validate(*data.validation_batches(), LogitLoss(), "val_kl")
    measured = {name: metrics[f"val_{term}"] for name, term in _MEASURES.items() if f"val_{term}" in metrics}
    if "distance" in metrics:  # Σ min(p, q) is 1 less the total variation distance
        measured["acceptance"] = 1 - metrics["distance"]
    if inputs.config.on_policy.fraction:
        policy = Policy(student.generator(*generator_settings(inputs)), data, inputs)
        batches, count, of_answers = policy.for_validation(keeps_answers=False)
        measured = measured if measured.get("tokens") else {}
        measured |= {"rollout_kl": validate(batches, count, LogitLoss(ReverseKL()), "reverse")["reverse"]} | of_answers
    if speed and inputs.data.has_answers:
        measured["tokens_per_second"] = _speed(STUDENT, LiveTeacher(student), config, data)
    if speed and inputs.data.has_answers and teacher.predicts:
        measured["teacher_tokens_per_second"] = _speed(TEACHER, teacher, config, data)
    if not inputs.data.scored:
        return measured, None, None
    ours, theirs = (model.generator(*generator_settings(inputs)) for model in (student, teacher))
    assert ours
    answers = answer_scored(ours, scored_requests(inputs))
    return measured, answers, answer_scored(theirs, scored_requests(inputs, of_the_teacher=True)) if theirs else None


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
