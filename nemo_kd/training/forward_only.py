"""One rank of `evaluate` or `record`. They use the strategy's process groups and loader, and train nothing."""

import itertools
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.backends import FrozenModel
from nemo_kd.data.recording import Recording
from nemo_kd.distillation.criterion import Criterion
from nemo_kd.distillation.frozen import run_frozen
from nemo_kd.distillation.teachers import LiveTeacher, Teacher
from nemo_kd.distillation.tracker import LossTracker, Sums
from nemo_kd.errors import RunError
from nemo_kd.losses import LogitLoss, Objective, ReverseKL
from nemo_kd.losses.head import default_chunk_tokens
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.targets import Head
from nemo_kd.modeling.attention import context_slice
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import pad_vocabulary
from nemo_kd.modeling.nemo_config import config_in_layout
from nemo_kd.modeling.payload import STUDENT, TEACHER, Slot, States
from nemo_kd.modeling.spec import ModelSpec
from nemo_kd.planning.spec import RunSpec
from nemo_kd.processes.children import Rank
from nemo_kd.training.culprits import named
from nemo_kd.training.data_module import PreparedDataModule
from nemo_kd.training.rollouts import Policy, writing_settings
from nemo_kd.training.setup import frozen_model, make_teacher, make_trainer

_MEASURES = {"tokens": "tokens", "loss": "lm", "teacher_loss": "teacher_lm"} | {
    name: name for name in ("kl", "top1_agreement", "bits_per_byte", "teacher_bits_per_byte", "aligned_share")
}


def evaluate(rank: Rank, spec: RunSpec, speed: bool = False) -> dict[str, float]:
    """A training run's validation, and the same on the model's own answers."""
    student, teacher = frozen_model(spec, spec.student, spec.student_weights, STUDENT), make_teacher(spec)
    models: dict[Slot, FrozenModel | Teacher] = {STUDENT: student, TEACHER: teacher}
    config, data = load_frozen(rank, spec, spec.student, models), PreparedDataModule(spec, teacher)

    def validate(batches: Iterator[Any], count: int, loss: LogitLoss, has_kl: bool) -> LossTracker:
        tracker = LossTracker(Objective(logits=loss), has_teacher=teacher.predicts, has_kl=has_kl, has_experts=False)
        criterion = Criterion(tracker, config, teacher.width, spec.vocab_size, seed=0)

        def sums(batch: Batch, states: States) -> Tensor:
            targets = teacher.targets(states, batch)
            return criterion(student.head(states, batch), targets=targets, batch=batch, states=states, validation=True)

        tracker.add_up(run_frozen(models, config, batches, count, sums))
        return tracker

    measured = {}
    if spec.data.has_answers:
        tracker = validate(*data.validation_batches(), LogitLoss(), teacher.gives_kl)
        metrics = tracker.metrics(tracker.sums, validation=True)
        measured = {name: metrics[f"val_{term}"] for name, term in _MEASURES.items() if f"val_{term}" in metrics}
    if spec.config.on_policy.fraction:
        measured = measured if measured.get("tokens") else {}
        batches, count, of_answers = Policy(student.generator(*writing_settings(spec)), data, spec).for_evaluation()
        sums = Sums(*validate(batches, count, LogitLoss(ReverseKL()), has_kl=False).sums)
        compared = sums.aligned if sums.bytes else sums.tokens
        measured |= {"rollout_kl": float(sums.kd_logits / compared.clamp(min=1))} | of_answers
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


def record(rank: Rank, spec: RunSpec, recording: Recording, shards: list[int]) -> None:
    """Each data-parallel replica takes whole files, which one rank of its last stage writes."""
    assert spec.teacher is not None
    teacher = make_teacher(spec)
    config, data = load_frozen(rank, spec, spec.teacher, {TEACHER: teacher}), PreparedDataModule(spec, teacher)
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    writes = parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_context_parallel_rank() == 0
    for first in range(0, len(shards), replicas):
        together = shards[first : first + replicas]
        numbers = recording.numbers_in(together[replica]) if replica < len(together) else range(0)
        batches = data.batched(map(data.sample, numbers), len(recording.numbers_in(together[0])))
        results = run_frozen({TEACHER: teacher}, config, *batches, partial(_predictions, spec, recording, teacher))
        predictions = [each for batch in results for each in batch]
        if predictions and numbers and writes:
            try:
                recording.write_shard(together[replica], predictions[: len(numbers)], spec.mode)
            except OSError as error:
                raise RunError(f"Can't write to {recording.folder}: {error.strerror}. Run again to go on.") from error
        if rank.index == 0:
            rank.report(len(together))
    torch.distributed.barrier()


def load_frozen(rank: Rank, spec: RunSpec, first: Architecture, models: Mapping[Slot, FrozenModel | Teacher]) -> Any:
    """All take the vocabulary and the layout of the first, whose config this returns."""
    strategy, config = (
        make_trainer(rank, spec).strategy,
        config_in_layout(first, spec.config.parallel, spec.dtype, spec.config.data.seq_length),
    )
    strategy.setup_environment()
    like = ModelSpec(
        role="student", config=config, local_layers=spec.config.trainer.local_layers, packed=spec.config.data.pack
    )
    pad_vocabulary(like)
    for model in models.values():
        model.load(like, [], strategy)
    return config


def _predictions(
    spec: RunSpec, recording: Recording, teacher: Teacher, batch: Batch, states: States
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each sequence, the ids and values of its counted tokens in order, from all the context-parallel ranks."""
    head = (targets := teacher.targets(states, batch)) and targets.head
    assert head
    (size, length), context = batch.tokens.shape, parallel_state.get_context_parallel_group()
    places = context_slice(torch.arange(length * context.size()), context.rank(), context.size())
    predictions = []
    for index, number in enumerate(batch.columns["sequence_number"].tolist()):
        rows, where = batch.counted % size == index, places[batch.loss_mask[:, index]].numpy()
        offsets = np.random.default_rng([recording.seed, max(number, 0)]).random(spec.config.data.seq_length)[where]
        mine = _reduced(recording, head, rows.nonzero()[:, 0], batch.labels[rows], torch.from_numpy(offsets))
        parts: list[Any] = [None] * context.size()
        torch.distributed.all_gather_object(parts, (where, *mine), context)
        where, ids, values = map(np.concatenate, zip(*parts, strict=True))
        if not np.isfinite(values).all():
            raise RunError(f"The teacher's predictions are not finite for:\n{named([number], spec)}")
        predictions.append((ids[where.argsort()], values[where.argsort()]))
    return predictions


def _reduced(recording: Recording, head: Head, rows: Tensor, labels: Tensor, offsets: Tensor) -> list[np.ndarray]:
    step, parts = default_chunk_tokens(labels.device, recording.vocab_size), []
    for some, targets, offset in zip(rows.split(step), labels.split(step), offsets.split(step), strict=True):
        logits = head.logits(some)
        if len(logits):
            logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits)[:, : recording.vocab_size]
        else:
            logits = logits.new_empty(0, recording.vocab_size)
        draws = offset.to(logits.device) if recording.kind == "sampled" else None
        parts.append(Recorded.of(logits, targets, recording.k, recording.temperature, draws).pack())
    return [torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True)]
