"""One rank of `record`."""

from functools import partial

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_kd.data.recording import Recording
from nemo_kd.distillation.schedule import run_frozen
from nemo_kd.distillation.teachers import live
from nemo_kd.errors import RunError
from nemo_kd.losses import Head
from nemo_kd.losses.head import default_chunk_tokens
from nemo_kd.losses.recorded import Recorded
from nemo_kd.modeling.attention import context_slice
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import TEACHER, States
from nemo_kd.planning.inputs import Inputs
from nemo_kd.portable.transfers import gathered
from nemo_kd.processes.children import Rank
from nemo_kd.training.trainer import PreparedDataModule, load_frozen


def record(rank: Rank, inputs: Inputs, name: str, recording: Recording, shards: list[int], mode: int) -> None:
    """For the teacher of this `name`. Each replica takes whole files, which one rank of its last stage writes."""
    assert inputs.teacher
    teacher = live.make(inputs)
    config, data = load_frozen(rank, inputs.config, inputs.teacher, teacher), PreparedDataModule(inputs, teacher)
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    writes = parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_context_parallel_rank() == 0
    for first in range(0, len(shards), replicas):
        together = shards[first : first + replicas]
        own = [
            [each for each in recording.numbers_in(shard) if inputs.data.teacher_of(each) == name] for shard in together
        ]
        numbers = own[replica] if replica < len(together) else []
        batches = data.batched(map(data.sample, numbers), max(1, *map(len, own)))
        results = run_frozen({TEACHER: teacher}, config, *batches, partial(_predictions, recording, data))
        if results and replica < len(together) and writes:
            predictions = (each for batch in results for each in batch)
            recording.write_shard(together[replica], dict(zip(numbers, predictions, strict=False)), mode)
        if rank.index == 0:
            rank.report(len(together))
    torch.distributed.barrier()


def _predictions(
    recording: Recording, data: PreparedDataModule, batch: Batch, states: States
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each sequence, the ids and values of its counted tokens in order, from all the context-parallel ranks."""
    head = (targets := data.teacher.targets(states, batch)) and targets.head
    assert head
    (size, length), context = batch.tokens.shape, parallel_state.get_context_parallel_group()
    places = context_slice(torch.arange(length * context.size()), context.rank(), context.size())
    predictions = []
    for index, number in enumerate(batch.columns["sequence_number"].tolist()):
        rows, where = batch.counted % size == index, places[batch.loss_mask[:, index]].numpy()
        offsets = np.random.default_rng([recording.seed, max(number, 0)]).random(data.config.seq_length)[where]
        mine = _reduced(recording, head, rows.nonzero()[:, 0], batch.labels[rows], torch.from_numpy(offsets))
        parts = gathered((where, *mine), context)
        where, ids, values = map(np.concatenate, zip(*parts, strict=True))
        if not np.isfinite(values).all():
            raise RunError(f"The teacher's predictions are not finite for:\n{data.blame([number])}")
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
