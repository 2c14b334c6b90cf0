"""One pass of Megatron's schedule over a global batch."""

import dataclasses
import itertools
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from nemo.lightning.megatron_parallel import MegatronLossReduction, MegatronStep
from torch import Tensor

from nemo_kd.distillation.tracker import Sums


class SumReduction(MegatronLossReduction):
    """Gives Megatron a sum and a count, which it divides once, over the global batch. A mean here would be wrong."""

    def forward(self, batch: object, sums: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        named = Sums(*sums)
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
        sums = Sums(*tracker.sums)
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
        model.log_dict(model.tracker.metrics(model.tracker.sums, validation=False), batch_size=1)

    def on_validation_epoch_start(self, *_: object) -> None:
        self._validation_sums: list[Tensor] = []

    def on_validation_batch_end(self, trainer: pl.Trainer, model: Any, *_: object) -> None:
        self._validation_sums.append(model.tracker.sums)

    def on_validation_epoch_end(self, trainer: pl.Trainer, model: Any) -> None:
        if self._validation_sums:
            metrics = model.tracker.metrics(torch.stack(self._validation_sums).sum(0), validation=True)
            model.log_dict({name: float(value) for name, value in metrics.items()})
