"""Passing micro-batches through frozen models, in Megatron's schedule, with no student to train."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from nemo_kd.backends import FrozenModel
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import Payload, Slot, States, order_exchanges

T = TypeVar("T")


class _ScheduledChunk(nn.Module):
    """What the schedule asks of a chunk."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: Any, vp_stage: int | None) -> None:
        super().__init__()
        self.config, self.vp_stage = config, vp_stage

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        (self.received,) = received


class _Exchanges(P2PCommunicator):
    """The overlapped schedule waits for each send after it has begun the next, and so never for the last."""

    last_send: Any = None

    def send_forward_recv_forward(self, *args: Any, **options: Any) -> Any:
        received, requests = super().send_forward_recv_forward(*args, **options)
        self.last_send = requests.get("send_next")
        return received, requests


@contextlib.contextmanager
def _exchanging(config: Any) -> Iterator[dict[str, Any]]:
    """The schedule's further arguments, if its exchanges overlap with computation."""
    order_exchanges(config)
    if not config.overlap_p2p_comm:
        yield {}
        return
    config.overlap_p2p_comm_warmup_flush = True  # to the schedule, a run with no backward pass is all warm-up
    exchanges = _Exchanges(parallel_state.get_pipeline_model_parallel_group(), config)
    yield {"p2p_communicator": exchanges, "pg_collection": ProcessGroupCollection.use_mpu_process_groups()}
    if exchanges.last_send is not None:
        exchanges.last_send.wait()


@torch.no_grad()
def run_frozen(
    models: Mapping[Slot, FrozenModel | Teacher],
    config: Any,
    loader: Iterator[Any],
    count: int,
    finish: Callable[[Batch, States], T],
) -> list[T]:
    """What `finish` gives for each of `count` micro-batches, on the last stage. `config` is the first model's."""
    payload = Payload({slot: model.width for slot, model in models.items() if model.width}, config.hidden_size)

    def step(batches: Iterator[Any], stage: _ScheduledChunk) -> tuple[Tensor, Callable[..., T] | None]:
        batch = Batch.from_loader(next(batches), config.sequence_parallel)
        states = payload.unpack(stage.received, len(batch.tokens))
        for model in models.values():
            states |= model.advance(stage.vp_stage or 0, states, batch)
        if not parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage.vp_stage):
            return payload.pack(states, config.pipeline_dtype), None
        result = finish(batch, states)
        return batch.tokens, lambda *_, **__: result

    chunks = config.virtual_pipeline_model_parallel_size
    stages = [_ScheduledChunk(config, index) for index in range(chunks)] if chunks else [_ScheduledChunk(config, None)]
    first = next(loader)
    size, length = first["tokens"].shape
    with _exchanging(config) as exchanges:
        return get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=list(itertools.tee(itertools.chain([first], loader), len(stages))),
            model=stages,
            num_microbatches=count,
            seq_length=length,
            micro_batch_size=payload.rows(size) if payload.widths else size,
            forward_only=True,
            collect_non_loss_data=True,
            **exchanges,
        )
