"""Passes of Megatron's schedule: a training step over a global batch, and frozen models alone."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from nemo.lightning.megatron_parallel import MegatronLossReduction, MegatronStep
from torch import Tensor, nn

from nemo_kd.backends import FrozenModel
from nemo_kd.distillation.criterion import Sums
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import Payload, Slot, States, order_exchanges

T = TypeVar("T")


class SumReduction(MegatronLossReduction):
    """Gives Megatron a sum and a count, which it divides once, over the global batch. A mean here would be wrong."""

    def forward(self, batch: object, sums: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        named = Sums(*sums.sum(0))
        return named.loss.clone(), named.tokens.detach().int(), {"sums": sums.detach()}

    def reduce(self, outputs: list[dict[str, Tensor]]) -> Tensor:
        return outputs[0]["mean"]


class DistillationStep(MegatronStep):
    adjust_tensor_shapes_fn = None  # NeMo's knows only its own payload

    def __call__(self) -> list[dict[str, Tensor]]:
        tracker, step = self.pl_module.tracker, self._within_the_data()
        if not self.forward_only and tracker.needs_priming:
            batches = list(itertools.islice(self.data, 1 if self.has_global_batch_sampler else self.num_microbatches))
            with torch.no_grad():
                dataclasses.replace(self, data=iter(batches), forward_only=True)._run()
            tracker.learn()
            step = dataclasses.replace(self, data=iter(batches))
        is_last_stage = step._run()
        if not self.forward_only:
            tracker.learn()
        sums = tracker.total
        # NeMo logs this, from the last stage. As in NeMo's own distillation, `val_loss` is the language-model loss.
        mean = (sums.lm if self.forward_only else sums.loss) / sums.tokens.clamp(min=1)
        return [{"mean": mean.float()}] if is_last_stage else []

    def _within_the_data(self) -> "DistillationStep":
        """Lightning's limits count micro-batches. Past one, the first stage would stop while the others wait for it."""
        length = None if self.has_global_batch_sampler else getattr(self.data, "length", None)
        if length is None or (left := length - self.data.fetched) >= self.num_microbatches:
            return self
        if parallel_state.get_virtual_pipeline_model_parallel_world_size():
            left -= left % parallel_state.get_pipeline_model_parallel_world_size()
        if not (left and self.forward_only):
            raise StopIteration
        return dataclasses.replace(self, num_microbatches=left)

    def _run(self) -> bool:
        """Leave the global sums in the tracker, on every rank. Returns whether this rank computed the loss."""
        tracker, rows = self.pl_module.tracker, self.pl_module.core_module.payload.rows(self.micro_batch_size)
        tracker.sequences.clear()
        outputs = MegatronStep.__call__(dataclasses.replace(self, micro_batch_size=rows))
        tracker.add_up(output["sums"] for output in outputs)
        return bool(outputs)


class DistillationSteps(pl.Callback):
    """Puts `DistillationStep` in place of NeMo's, and logs each term. The model adds it to any trainer."""

    def on_megatron_step_start(self, step: MegatronStep) -> DistillationStep:
        return DistillationStep(**{field.name: getattr(step, field.name) for field in dataclasses.fields(step)})

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        """A gradient that is accumulated within its product would silently pass by a hook that a user has set."""
        for module in trainer.strategy.megatron_parallel.modules():
            weights = module.parameters(recurse=False)
            if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights):
                for flag in ("gradient_accumulation_fusion", "fuse_wgrad_accumulation"):  # Megatron's, the engine's
                    if hasattr(module, flag):
                        setattr(module, flag, False)

    def on_train_batch_end(self, trainer: pl.Trainer, model: Any, *_: object) -> None:
        model.tracker.sums = model.tracker.sums.cpu()  # one wait, for all who read them
        model.log_dict(model.tracker.metrics(model.tracker.sums, validation=False), batch_size=1)

    def on_validation_epoch_start(self, *_: object) -> None:
        self._validation_sums: list[Tensor] = []

    def on_validation_batch_end(self, trainer: pl.Trainer, model: Any, *_: object) -> None:
        self._validation_sums.append(model.tracker.sums)

    def on_validation_epoch_end(self, trainer: pl.Trainer, model: Any) -> None:
        if self._validation_sums:
            metrics = model.tracker.metrics(torch.stack(self._validation_sums).sum(0), validation=True)
            model.log_dict({name: float(value) for name, value in metrics.items()})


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
