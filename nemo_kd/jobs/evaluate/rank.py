"""One rank of `evaluate`."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_kd.backends import FrozenModel, frozen_model
from nemo_kd.distillation.criterion import Criterion, LossTracker
from nemo_kd.distillation.schedule import run_frozen
from nemo_kd.distillation.teachers import LiveTeacher, Teacher, make_teacher
from nemo_kd.losses import TVD, LogitLoss, Objective, ReverseKL
from nemo_kd.losses.head import default_chunk_tokens
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import STUDENT, TEACHER, Slot, States
from nemo_kd.planning.inputs import Inputs
from nemo_kd.processes.children import Rank
from nemo_kd.scoring.scores import Generated
from nemo_kd.training.rollouts import Policy, answer_scored, generator_settings, scored_requests, teachers_answers
from nemo_kd.training.trainer import PreparedDataModule, load_frozen

_MEASURES = {"tokens": "tokens", "loss": "lm", "teacher_loss": "teacher_lm"} | {
    name: name
    for name in ("kl", "top1_agreement", "bits_per_byte", "teacher_bits_per_byte", "aligned_share", "teacher_top_mass")
}


def evaluate(rank: Rank, inputs: Inputs, speed: bool) -> tuple[dict[str, float], Generated | None, Generated | None]:
    """A training run's validation, the same on the model's own answers, and each model's answers to score."""
    student, teacher = frozen_model(inputs.student, inputs.config, STUDENT), make_teacher(inputs)
    models: dict[Slot, FrozenModel | Teacher] = {STUDENT: student, TEACHER: teacher}
    config = load_frozen(rank, inputs.config, inputs.student, student, teacher)
    data, suffixes = PreparedDataModule(inputs, teacher), ["", *(f"/{name}" for name in inputs.several)]

    def validate(
        batches: Iterator[Any], count: int, loss: LogitLoss, name: str, has_kl: bool = False
    ) -> dict[str, float]:
        """The divergence of `loss`, with no term for the labels, is given under `name`."""
        tracker = LossTracker(Objective(logits=loss), teachers=teacher.names, has_kl=has_kl, has_experts=False)
        criterion = Criterion(tracker, config, teacher.hidden_size, inputs.vocab_size, seed=0)

        def sums(batch: Batch, states: States) -> Tensor:
            targets = (given := teacher.targets(states, batch)) and given.divergence_alone()
            return criterion(student.head(states, batch), targets=targets, batch=batch, states=states, validation=True)

        tracker.add_up(run_frozen(models, config, data.awaited(batches, count)[0], count, sums))
        metrics = tracker.metrics(tracker.sums, validation=True)
        for suffix in (suffix for suffix in suffixes if f"val_kd_logits{suffix}" in metrics):
            metrics[name + suffix] = metrics[f"val_kd_logits{suffix}"] / (
                metrics.get(f"val_aligned_share{suffix}") or 1
            )
        return metrics

    metrics: dict[str, float] = {}
    if (
        inputs.data.has_answers
        and teacher.predicts
        and not any(side.translation for side in inputs.data.sides.values())
    ):
        metrics = validate(*data.validation_batches(), LogitLoss(TVD()), "distance", has_kl=True)
    elif inputs.data.has_answers:
        metrics = validate(*data.validation_batches(), LogitLoss(), "val_kl")
    measured: dict[str, float] = {}
    for suffix in suffixes:
        names = {name + suffix: f"val_{term}{suffix}" for name, term in _MEASURES.items()}
        measured |= {name: metrics[term] for name, term in names.items() if term in metrics}
        if f"distance{suffix}" in metrics:  # Σ min(p, q) is 1 less the total variation distance
            measured[f"acceptance{suffix}"] = 1 - metrics[f"distance{suffix}"]
    if inputs.config.on_policy.fraction:
        policy = Policy(student.generator(*generator_settings(inputs)), data, inputs)
        batches, count, of_answers = policy.for_validation(keeps_answers=False)
        measured = measured if measured.get("tokens") else {}
        metrics = validate(batches, count, LogitLoss(ReverseKL()), "rollout_kl")
        measured |= {name: value for name, value in metrics.items() if name.startswith("rollout_kl")} | of_answers
    if speed and inputs.data.has_answers:
        measured["tokens_per_second"] = _speed(STUDENT, LiveTeacher(student), config, inputs)
    if speed and inputs.data.has_answers and teacher.model:
        measured["teacher_tokens_per_second"] = _speed(TEACHER, teacher, config, inputs)
    if not inputs.data.scored:
        return measured, None, None
    ours, theirs = (model.generator(*generator_settings(inputs)) for model in (student, teacher))
    assert ours
    answers = answer_scored(ours, scored_requests(inputs))
    return measured, answers, teachers_answers(theirs, inputs) if theirs else None


def _speed(slot: Slot, model: Teacher, config: Any, inputs: Inputs) -> float:
    """Of one model alone, up to its logits, on all the ranks. Padding counts, as it takes as long as any token."""
    data = PreparedDataModule(inputs, model)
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
