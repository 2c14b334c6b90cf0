"""One rank of `evaluate` or `record`. They use the strategy's process groups and loader, and train nothing."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.data.recording import Recording
from nemo_kd.distillation.criterion import divergence_alone
from nemo_kd.distillation.frozen import run_frozen
from nemo_kd.distillation.payload import STUDENT, TEACHER, Slot
from nemo_kd.distillation.teachers import Targets, Teacher, Translated
from nemo_kd.distillation.tracker import Sums, across_tokenizers
from nemo_kd.errors import RunError
from nemo_kd.losses import LogitLoss, ReverseKL
from nemo_kd.losses.head import Head, default_chunk_tokens, fused_head
from nemo_kd.losses.recorded import Recorded
from nemo_kd.modeling.attention import context_slice
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import pad_vocabulary
from nemo_kd.modeling.spec import ModelSpec
from nemo_kd.planning.spec import RunSpec
from nemo_kd.processes.children import Rank
from nemo_kd.training.culprits import named
from nemo_kd.training.data_module import PreparedDataModule
from nemo_kd.training.rollouts import Policy, writing_settings
from nemo_kd.training.setup import frozen_model, make_teacher, make_trainer, model_config

_OF_THE_TEACHER = {"teacher_loss": "teacher_lm", "kl": "kl", "top1_agreement": "top1_agreement"}


def evaluate(rank: Rank, spec: RunSpec, speed: bool = False) -> dict[str, float]:
    """The count of validation tokens and the mean of each term over them, and the same on the model's own answers."""
    student, teacher = frozen_model(spec, spec.student, spec.student_weights, STUDENT), make_teacher(spec)
    run = load_frozen(rank, spec, spec.student, {STUDENT: student, TEACHER: teacher})
    data = PreparedDataModule(spec, teacher)

    def means(batches: Iterator[Any], count: int, loss: LogitLoss) -> dict[str, float]:
        total = torch.zeros(len(Sums._fields), dtype=torch.float64, device=torch.cuda.current_device())
        total = sum(run(batches, count, partial(_sums, loss, spec.vocab_size)), total)
        torch.distributed.all_reduce(total)
        sums = dict(zip(Sums._fields, total.tolist(), strict=True))
        terms = {"loss": "lm"} | (_OF_THE_TEACHER if teacher.predicts else {})
        found = {name: sums[term] / max(sums["tokens"], 1) for name, term in terms.items()}
        if sums["bytes"]:
            del found["teacher_loss"]
            found |= across_tokenizers(sums)
        return {"tokens": int(sums["tokens"])} | found

    measured = means(*data.validation_batches(), LogitLoss()) if spec.data.has_answers else {}
    if spec.config.on_policy.fraction:
        measured = measured if measured.get("tokens") else {}
        batches, count, of_answers = Policy(student.writer(*writing_settings(spec)), data, spec).for_evaluation()
        measured |= {"rollout_kl": means(batches, count, LogitLoss(ReverseKL()))["kl"]} | of_answers
    if speed:
        models: dict[str, dict[Slot, Teacher]] = {"tokens_per_second": {STUDENT: student}}
        models |= {"teacher_tokens_per_second": {TEACHER: teacher}} if teacher.predicts else {}
        measured |= {name: _speed(partial(run_frozen, one, run.args[1]), data, spec) for name, one in models.items()}
    return measured


def _speed(run: Callable[..., list[Any]], data: PreparedDataModule, spec: RunSpec) -> float:
    """Of one model alone, up to its logits, on all the ranks. Padding counts, as it takes as long as any token."""
    length, size = spec.config.data.seq_length, spec.config.data.micro_batch_size
    loader, count = data.validation_batches()
    batches = [each | {"loss_mask": torch.ones_like(each["loss_mask"])} for each in itertools.islice(loader, count)]

    def predict(batch: Batch, targets: Head | Translated) -> None:
        head = targets.own if isinstance(targets, Translated) else targets
        rows = torch.arange(len(head.hidden), device=head.hidden.device)
        for some in rows.split(default_chunk_tokens(rows.device, len(head.weight))):
            head.logits(some)

    def seconds() -> float:
        started = time.perf_counter()
        run(iter(batches), count, predict)
        torch.distributed.all_reduce(done := torch.zeros(1, device=torch.cuda.current_device()))
        done.item()  # waits for the device, and for the last stage
        return time.perf_counter() - started

    return count * size * length * parallel_state.get_data_parallel_world_size() / min(seconds(), seconds())


def _sums(loss: LogitLoss, vocab_size: int, batch: Batch, student: Head, teacher: Targets | None) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    teacher = divergence_alone(teacher)
    sums = fused_head(student, teacher, batch.labels, loss=loss, vocab_size=vocab_size, group=group, score_teacher=True)
    terms = sums._asdict() | {"kl": sums.kd_logits}
    terms |= teacher.totals(score_teacher=True) if isinstance(teacher, Translated) else {}
    return torch.stack(Sums.of(tokens=sums.lm.new_tensor(len(batch.labels)), **terms)).double() * (
        group.rank() == 0
    )  # the others hold copies


def record(rank: Rank, spec: RunSpec, recording: Recording, shards: list[int]) -> None:
    """Each data-parallel replica takes whole files, which one rank of its last stage writes."""
    assert spec.teacher is not None
    teacher = make_teacher(spec)
    run, data = load_frozen(rank, spec, spec.teacher, {TEACHER: teacher}), PreparedDataModule(spec, teacher)
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    writes = parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_context_parallel_rank() == 0
    for first in range(0, len(shards), replicas):
        together = shards[first : first + replicas]
        numbers = recording.numbers_in(together[replica]) if replica < len(together) else range(0)
        batches = data.batched(map(data.sample, numbers), len(recording.numbers_in(together[0])))
        predictions = [each for batch in run(*batches, partial(_predictions, spec, recording)) for each in batch]
        if predictions and numbers and writes:
            try:
                recording.write_shard(together[replica], predictions[: len(numbers)], spec.mode)
            except OSError as error:
                raise RunError(f"Can't write to {recording.folder}: {error.strerror}. Run again to go on.") from error
        if rank.index == 0:
            rank.report(len(together))
    torch.distributed.barrier()


def load_frozen(rank: Rank, spec: RunSpec, first: Architecture, models: dict[Slot, Teacher]) -> partial[list[Any]]:
    """`run_frozen` for these models. All take the vocabulary and the layout of the first."""
    strategy, config = make_trainer(rank, spec).strategy, model_config(spec, first)
    strategy.setup_environment()
    like = ModelSpec(
        role="student", config=config, local_layers=spec.config.trainer.local_layers, packed=spec.config.data.pack
    )
    pad_vocabulary(like)
    for model in models.values():
        model.load(like, [], strategy)
    return partial(run_frozen, models, config)


def _predictions(spec: RunSpec, recording: Recording, batch: Batch, head: Head) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each sequence, the ids and values of its counted tokens in order, from all the context-parallel ranks."""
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
