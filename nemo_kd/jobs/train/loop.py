"""One rank of `train`, and what surrounds each step: the learning rate, metrics, validation, saving and stopping."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from nemo.lightning.megatron_parallel import MegatronStep

from nemo_kd.architecture.tensors import forward_flops, training_flops
from nemo_kd.distillation.teachers import make_teacher
from nemo_kd.distillation.teachers.served import giving_up_when
from nemo_kd.errors import LastingError, ServerError
from nemo_kd.jobs.train.inputs import TrainingInputs
from nemo_kd.jobs.train.model import UsersCallbacks, make_model
from nemo_kd.jobs.train.samples import SampleGenerator
from nemo_kd.jobs.train.saving import Saver, last_whole
from nemo_kd.jobs.train.scoring import Scoring
from nemo_kd.portable.startup import start_writer_queue
from nemo_kd.portable.transfers import gathered, over_ranks
from nemo_kd.processes.children import Rank
from nemo_kd.processes.watchdog import made_progress
from nemo_kd.runs.console import Phase
from nemo_kd.runs.folder import Fitted
from nemo_kd.runs.metrics import Metrics, best_step, is_out_of_patience, was_validated
from nemo_kd.training.rollouts import Policy, generator_settings
from nemo_kd.training.speed import matmul_rate, peak_memory
from nemo_kd.training.trainer import PreparedDataModule, make_trainer


def fit(
    rank: Rank, inputs: TrainingInputs, context: Path, deadline: float | None, callbacks: bytes | None = None
) -> Fitted:
    """Train until the last step or a request to stop.

    `context` is copied into each checkpoint. The last checkpoint must be whole by the time `deadline`.
    """
    start_writer_queue()
    users = UsersCallbacks(callbacks)
    loop, teacher = Loop(rank, inputs, context, deadline, users), make_teacher(inputs)
    loop.announce(Phase("Loading the models"))
    trainer = make_trainer(
        rank,
        inputs.config,
        inputs.student.dtype,
        max_steps=max(inputs.start.max_steps, inputs.start.step + 1),  # a job may have only the last validation left
        default_root_dir=str(inputs.folder.path),  # as text: NeMo would patch the class of a Path
        val_check_interval=loop.interval,  # `EarlyStopping` reads these two
        check_val_every_n_epoch=None,
    )
    trainer.callbacks += [*users.all, loop]  # NeMo would deep-copy them as an argument, open files and all
    checkpoint = inputs.folder.checkpoint(inputs.start.step) if inputs.start.step else None
    data = PreparedDataModule(inputs, teacher, inputs.start.step, inputs.start.consumed_samples, loop.is_taught)
    trainer.fit(make_model(inputs, teacher), data, ckpt_path=checkpoint)
    return Fitted(loop.progress.step, loop.stopped_by_callback, users.attributes() if rank.index == 0 else [])


class Loop(pl.Callback):
    """Everything here follows from the config and the step's number, so a resumed run needs no more than that."""

    def __init__(
        self, rank: Rank, inputs: TrainingInputs, context: Path, deadline: float | None, users: UsersCallbacks
    ) -> None:
        self.rank, self.inputs, self.config = rank, inputs, inputs.config
        self.progress, self.deadline = inputs.start, deadline
        self.metrics = (
            Metrics(inputs.folder, inputs.config, inputs.start.step, inputs.mode) if rank.index == 0 else None
        )
        self.saver = Saver(rank, inputs, context)
        self.interval = self.config.trainer.steps_between_validations(inputs.start.max_steps)
        self._scoring: Scoring | None = None
        self._users, self.stopped_by_callback = users, False
        self._saved_step, self._step_seconds = inputs.start.step, 0.0

    def is_taught(self, step: int) -> bool:
        """Whether the teacher reads the data's own sequences in this step."""
        is_ordinary = step <= self.inputs.start.max_steps and not self.config.on_policy.includes(step)
        return is_ordinary and self.inputs.objective.balancer.uses_teacher

    def announce(self, phase: Phase) -> None:
        if self.rank.index == 0:
            self.rank.report(phase)

    def setup(self, *_: object, **__: object) -> None:
        """Before the models load, so that the trial product never takes memory beside them."""
        ours, length = self.inputs.student, self.config.data.seq_length
        flops = training_flops(ours.architecture, length, frozen=bool(self.config.student.lora.rank))
        for name, own in self.inputs.by_teacher.items():
            if own.teacher and self.inputs.objective.balancer.uses_teacher:
                flops += self.inputs.data.share_of(name) * forward_flops(own.teacher.architecture, length)
        self._most_tokens = matmul_rate(ours.dtype) * self.rank.placement.world_size / flops  # a second
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()

    def on_train_start(self, trainer: pl.Trainer, model: Any) -> None:
        self._pipeline, data = trainer.strategy.megatron_parallel, trainer.datamodule
        student = model.student.generator(*generator_settings(self.inputs))
        self._policy, self._samples = Policy(student, data, self.inputs), None
        teacher_generator = data.teacher.generator(*generator_settings(self.inputs))
        if self.config.log.samples and len(self.inputs.data.val):
            self._samples = SampleGenerator(student, teacher_generator, data, self.inputs)
        if self.inputs.data.scored:
            self._scoring = Scoring(self.rank, student, teacher_generator, self.inputs)
        if self.progress.step == 0 or (data.teacher.is_served and self._lacks_its_validation()):
            self._validate(trainer, model)
        # A wish to stop this early waits for the first step, as only a step can be saved.
        self.stopped_by_callback = trainer.should_stop
        trainer.should_stop = self.progress.step == self.progress.max_steps
        self.announce(Phase("Training"))

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        made_progress()
        self._started = time.perf_counter()
        optim, step = self.config.optim, self.progress.step + 1
        self._lr = optim.rate(step, self.progress.max_steps)
        # Set each time, as loading a checkpoint brings back the settings that it was saved with.
        for group in trainer.optimizers[0].param_groups:
            decay = optim.weight_decay * group["pre_wd_mult"]
            group.update(lr=self._lr, weight_decay=decay, betas=(optim.beta1, optim.beta2), eps=optim.eps)
            group["bias_correction"] = True  # Transformer Engine's Adam needs it, and older checkpoints lack it
        # Tensor-parallel ranks share a seed, from which Megatron derives one for each.
        place = (parallel_state.get_pipeline_model_parallel_rank(), parallel_state.get_data_parallel_rank(True))
        seed = np.random.SeedSequence([self.config.seed, step, *place]).generate_state(1)[0]
        tensor_parallel.model_parallel_cuda_manual_seed(int(seed))

    def on_megatron_step_start(self, step: MegatronStep) -> MegatronStep:
        """On an on-policy step, the student's own answers take the place of the data's. A server answers first."""
        if step.forward_only:
            return step
        on_policy = self.config.on_policy.includes(self.progress.step + 1)
        step.pl_module.tracker.begin_step(on_policy=on_policy)
        trainer, self._of_the_step = step.pl_module.trainer, dict[str, float]()
        batches, count, data = step.data, step.num_microbatches, trainer.datamodule
        if on_policy:
            self._gather_weights()
            batches, count, self._of_the_step = self._policy.for_step(self.progress.step + 1, batches)
        if data.teacher.is_served:
            count = count or data.data_sampler.num_microbatches
            with self._saving_if_the_server_fails(trainer):
                batches, self._of_the_step["teacher_wait_seconds"] = data.awaited(batches, count)
        return dataclasses.replace(step, data=batches, num_microbatches=count)

    def on_train_batch_end(self, trainer: pl.Trainer, model: Any, *_: object) -> None:
        terms = model.tracker.metrics(model.tracker.sums, validation=False) | self._of_the_step
        terms["grad_norm"] = float(trainer.callback_metrics["grad_norm"])
        tokens, seconds = int(model.tracker.total.tokens), time.perf_counter() - self._started
        self._step_seconds = seconds
        self.progress = progress = dataclasses.replace(
            self.progress,
            step=self.progress.step + 1,
            consumed_samples=self.progress.consumed_samples + self.config.data.global_batch_size,
            consumed_tokens=self.progress.consumed_tokens + tokens,
        )
        counts = {"lr": self._lr, "step_tokens": tokens, "consumed_tokens": progress.consumed_tokens}
        rate = tokens / seconds
        speed = {"step_seconds": seconds, "tokens_per_second": rate, "share_of_limit": rate / self._most_tokens}
        self._record(trainer, "train", terms | counts | speed | {"peak_memory_gb": peak_memory() / 1e9})

        last = progress.step == progress.max_steps
        if validates := last or progress.step % self.interval == 0:
            self._validate(trainer, model)
        is_told = trainer.should_stop or self.stopped_by_callback
        wishes = (
            self.saver.is_due(progress.step) or (validates and self._is_best()),
            self._must_stop() or is_told or (validates and self._gives_up()),
            is_told,
        )
        # Clocks and signals differ between ranks. If any rank wants to save or stop, every rank does.
        save, stop, self.stopped_by_callback = map(bool, over_ranks(wishes))
        if self.stopped_by_callback and not validates:  # this is the last step after all
            self._validate(trainer, model)
        if save or stop or last:
            self._save(trainer, is_last=self.stopped_by_callback)
        self.saver.wait(trainer, blocking=stop or last)
        if stop or last:
            torch.distributed.barrier()  # no task ends before the checkpoint has its name
        elif save or validates:
            self.announce(Phase("Training"))
        trainer.should_stop = stop

    def teardown(self, *_: object, **__: object) -> None:
        if self.metrics:
            self.metrics.close()
        if self._scoring:
            self._scoring.close()

    def _save(self, trainer: pl.Trainer, *, is_last: bool = False) -> None:
        self.announce(Phase("Saving"))
        if self.metrics:
            self.metrics.flush()
        self.saver.save(trainer, dataclasses.replace(self.progress, is_last=is_last))
        self._saved_step = self.progress.step

    @contextlib.contextmanager
    def _saving_if_the_server_fails(self, trainer: pl.Trainer) -> Iterator[None]:
        """All ranks get that error together, and between two steps."""
        try:
            with giving_up_when(self._must_stop):
                yield
        except ServerError as error:
            if self.progress.step > self._saved_step:
                self._save(trainer)
            self.saver.wait(trainer)
            torch.distributed.barrier()
            saved = f"Step {self.progress.step:,} is saved. " * bool(self.progress.step)
            raise ServerError(f"{error}\n{saved}Run the same command again to go on.") from None

    def _lacks_its_validation(self) -> bool:
        """As after a server has failed during it."""
        step = self.progress.step
        is_due = step % self.interval == 0 or step == self.progress.max_steps
        return any(over_ranks([bool(self.metrics) and is_due and not was_validated(self.inputs.folder, step)]))

    def _gives_up(self) -> bool:
        patience = self.config.trainer.patience
        return bool(self.metrics) and is_out_of_patience(self.inputs.folder, patience, self.progress.step)

    def _is_best(self) -> bool:
        """Rank 0 decides, as it writes the metrics."""
        if self.config.export.step != "best" or not self.metrics:
            return False
        return best_step(self.inputs.folder, [*self.inputs.folder.steps(), self.progress.step]) == self.progress.step

    def _must_stop(self) -> bool:
        needed = 2 * self._step_seconds + self.saver.longest_seconds
        return self.rank.asked_to_stop or (self.deadline is not None and time.time() + needed > self.deadline)

    def _validate(self, trainer: pl.Trainer, model: Any) -> None:
        """Not left to Lightning, which validates neither before the first step nor after the last."""
        if not self.inputs.data.has_validation:
            return
        self._gather_weights()
        with self._saving_if_the_server_fails(trainer), self._users.validating(trainer) as metrics:
            metrics |= self._measure(trainer, model) if len(self.inputs.data.val) else {}
            if self._scoring and all(map(math.isfinite, metrics.values())):
                self.announce(Phase("Scoring"))
                metrics |= self._scoring.measure(self.progress.step)
            self._record(trainer, "val", metrics)
        if self._samples:
            self.announce(Phase("Writing samples"))
            with self._saving_if_the_server_fails(trainer):
                written = self._samples.generate()
            if written and self.metrics:
                self.rank.report(self.metrics.write_samples(self.progress.step, written))

    def _measure(self, trainer: pl.Trainer, model: Any) -> dict[str, float]:
        if self.inputs.data.prompts_alone:
            self.announce(Phase("Answering the held-out prompts"))
            batches, count, of_answers = self._policy.for_validation(keeps_answers=True)
        else:
            (batches, count), of_answers = trainer.datamodule.validation_batches(), {}
        batches, _ = trainer.datamodule.awaited(batches, count)
        sizes = {"seq_length": self.config.data.seq_length, "micro_batch_size": self.config.data.micro_batch_size}
        with torch.no_grad():
            self._pipeline.eval().validation_step(self._announced(batches, count), num_microbatches=count, **sizes)
        self._pipeline.train()
        return model.tracker.metrics(model.tracker.sums, validation=True) | of_answers

    def _announced(self, batches: Iterator[Any], count: int) -> Iterator[Any]:
        for done, batch in enumerate(batches):
            if done % math.ceil(count / 100) == 0:
                self.announce(Phase("Validating", done + 1, count))
            yield batch

    def _gather_weights(self) -> None:
        """An overlapped gather would wait for the next forward pass, which a rank with no prompts doesn't make."""
        if self._pipeline.ddp_config.overlap_param_gather:
            self._pipeline.force_param_sync()

    def _record(self, trainer: pl.Trainer, split: str, values: dict[str, float]) -> None:
        if broken := [f"{name} is {value}" for name, value in values.items() if not math.isfinite(value)]:
            self.saver.wait(trainer)
            why = _why_not_finite(trainer.lightning_module.tracker.sequences, trainer.datamodule)
            raise LastingError(
                f"At step {self.progress.step}, {' and '.join(broken)}, so the run stopped without saving it. "
                f"{last_whole(self.inputs.folder)}\n{why}"
            )
        if self.metrics:
            self.metrics.write(row := {"split": split, "step": self.progress.step} | values)
            self.rank.report(row)


def _why_not_finite(seen: list[tuple[torch.Tensor, torch.Tensor]], data: PreparedDataModule) -> str:
    """The cause and the way out, from each micro-batch's sequence numbers and their flags. All ranks call it."""
    ranks = gathered([(numbers.tolist(), broken.tolist()) for numbers, broken in seen])
    flags = [flag for rank in ranks for batch in rank for flag in zip(*batch, strict=True) if flag[0] >= 0]
    everything, broken = {number for number, _ in flags}, sorted({number for number, bad in flags if bad})
    if len(broken) == len(everything) > 1:
        return f"All {len(broken)} sequences give that. Check the models' weights, or lower optim.lr."
    cause = f"It comes from {len(broken)} of {len(everything)} sequence(s):"
    if not broken:
        cause, broken = "The forward pass was finite. The gradient overflowed on one of these:", sorted(everything)
    return f"{cause}\n{data.blame(broken)}"
