"""One rank of `evaluate` or `record`: the trainer's model, layout and schedule, with no optimizer or gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch.trainer.states import TrainerFn
from megatron.core import parallel_state, tensor_parallel
from nemo.lightning.megatron_parallel import MegatronParallel
from torch import Tensor
from torch.nn.modules.loss import _Loss

from nemo_kd import portable
from nemo_kd.data.recording import Recording
from nemo_kd.errors import RunError
from nemo_kd.losses.head import Head, default_chunk_tokens, product
from nemo_kd.losses.recorded import Recorded
from nemo_kd.portable.attention import context_slice
from nemo_kd.portable.speed import fastest_products
from nemo_kd.runs.children import Rank
from nemo_kd.runs.folder import Progress
from nemo_kd.runs.work import ForwardWork
from nemo_kd.training.batch import Batch
from nemo_kd.training.culprits import named
from nemo_kd.training.data_module import PreparedDataModule
from nemo_kd.training.ledger import Sums
from nemo_kd.training.model import DistillationGPTModel
from nemo_kd.training.setup import make_model, make_trainer


@fastest_products()
def evaluate(rank: Rank, work: ForwardWork) -> dict[str, float]:
    model = make_model(work)
    data, chunks = _start(rank, work, model)
    data.validate(chunks)
    return model.ledger.metrics(model.ledger.sums, validation=True) | {"tokens": Sums(*model.ledger.sums).tokens.item()}


@fastest_products()
def record(rank: Rank, work: ForwardWork, recording: Recording, shards: list[int]) -> None:
    """Each data-parallel replica takes whole files, which one rank of its last stage writes."""
    recorder = _Recorder(recording, work)
    model = make_model(work, _RecordedModel)
    model.make_recorder = lambda: recorder
    data, chunks = _start(rank, work, model)
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    for first in range(0, len(shards), replicas):
        together = shards[first : first + replicas]
        numbers = recording.numbers_in(together[replica]) if replica < len(together) else range(0)
        recorder.begin(numbers)
        data.run_forward(chunks, numbers, len(recording.numbers_in(together[0])))
        if recorder.predictions:
            try:
                recording.write_shard(together[replica], recorder.predictions)
            except OSError as error:
                raise RunError(f"Can't write to {recording.folder}: {error.strerror}. Run again to go on.") from error
        if rank.index == 0:
            rank.report(len(together))
    torch.distributed.barrier()


def _start(rank: Rank, work: ForwardWork, model: DistillationGPTModel) -> tuple[PreparedDataModule, MegatronParallel]:
    portable.install()
    trainer = make_trainer(rank, work, trains=False)
    trainer.state.fn = TrainerFn.TESTING  # the one state in which NeMo makes no gradient buffers
    trainer.datamodule, trainer.strategy.trainer = PreparedDataModule(work, Progress()), trainer
    model.trainer = trainer
    trainer.callbacks += model.configure_callbacks()
    trainer.strategy.connect(model)
    trainer.strategy.setup_environment()
    model.configure_model()
    trainer.strategy.setup_megatron_parallel(trainer)
    return trainer.datamodule, trainer.strategy.megatron_parallel


class _RecordedModel(DistillationGPTModel):
    make_recorder: Callable[[], "_Recorder"]

    def _criterion(self, vocab_size: int) -> _Loss:
        return self.make_recorder()


class _Recorder(_Loss):
    """In the criterion's place, it sees the micro-batches in the order of their samples."""

    def __init__(self, recording: Recording, work: ForwardWork) -> None:
        super().__init__()
        self.recording, self.work, self.seq_length = recording, work, work.config.data.seq_length

    def begin(self, numbers: range) -> None:
        self.numbers = iter(numbers)
        self.predictions: list[tuple[np.ndarray, np.ndarray]] = []

    def forward(self, head: Head, _: None, *, batch: Batch, **__: Any) -> Tensor:
        size, length = batch.tokens.shape
        context = parallel_state.get_context_parallel_group()
        places = context_slice(torch.arange(length * context.size()), context.rank(), context.size())
        writes = parallel_state.get_tensor_model_parallel_rank() == context.rank() == 0
        for index, number in zip(range(size), self.numbers, strict=False):
            rows = batch.counted % size == index
            where = places[(batch.counted[rows] // size).cpu()].numpy()
            parts: list[Any] = [None] * context.size()
            mine = self._predict(Head(head.hidden[rows], head.weight), batch.labels[rows], number, where)
            torch.distributed.all_gather_object(parts, (where, *mine), context)
            where, ids, values = map(np.concatenate, zip(*parts, strict=True))
            if not np.isfinite(values).all():
                raise RunError(f"The teacher's predictions are not finite for:\n{named([number], self.work)}")
            if writes:
                self.predictions.append((ids[where.argsort()], values[where.argsort()]))
        return head.hidden.new_zeros(len(Sums._fields), dtype=torch.float32)

    def _predict(self, head: Head, labels: Tensor, number: int, where: np.ndarray) -> list[np.ndarray]:
        recording = self.recording
        offsets = torch.from_numpy(np.random.default_rng([recording.seed, number]).random(self.seq_length)[where])
        step, parts = default_chunk_tokens(labels.device, recording.vocab_size), []
        for hidden, targets, offset in zip(
            head.hidden.split(step), labels.split(step), offsets.split(step), strict=True
        ):
            logits = product(hidden, head.weight.T)
            if len(logits):
                logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits)
            else:
                logits = logits.new_empty(0, recording.vocab_size)
            draws = offset.to(logits.device) if recording.kind == "sampled" else None
            parts.append(
                Recorded.of(
                    logits[:, : recording.vocab_size], targets, recording.k, recording.temperature, draws
                ).pack()
            )
        return [torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True)]
