"""What a run gives its trainer: the LightningModule that its keys describe, and the user's own callbacks."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import lightning.pytorch as pl
import torch
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl

from nemo_kd.backends import backend_of
from nemo_kd.distillation.model import DistillationGPTModel
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.jobs.train.inputs import TrainingInputs
from nemo_kd.jobs.train.quantizing import quantization_config
from nemo_kd.modeling.loading import Checked
from nemo_kd.modeling.lora import AddAdapters
from nemo_kd.modeling.quantizing import Quantize
from nemo_kd.modeling.spec import Transform

_SET_BY_LIGHTNING = ("log", "log_dict")


def make_model(inputs: TrainingInputs, teacher: Teacher) -> DistillationGPTModel:
    config, student, files = inputs.config, inputs.config.student, inputs.student
    trained = backend_of(files.architecture).trained(files, config)
    transforms: list[Transform] = (
        [AddAdapters(student.lora, config.seed, inputs.start.lora_tokens)] if student.lora.rank else []
    )
    if student.quantize and not inputs.start.step:  # a checkpoint brings its quantizers along
        samples = [inputs.data.train[position] for position in range(student.calibration_sequences)]
        transforms.append(Quantize(quantization_config(student.quantize), samples))
    optimizer = OptimizerConfig(lr=config.optim.lr, clip_grad=config.optim.clip_grad, use_distributed_optimizer=True)
    return DistillationGPTModel(
        trained.config,
        teacher_config=None,
        teacher_ckpt_path=None,
        optim=nl.MegatronOptimizerModule(optimizer),
        objective=inputs.objective,
        student_ckpt_path=files.weights and Checked(files.weights),
        vocab_size=inputs.vocab_size,
        local_layers=config.trainer.local_layers,
        seed=config.seed,
        _student=trained,
        _teacher=teacher,
        _transforms=transforms,
    )


class UsersCallbacks:
    def __init__(self, pickled: bytes | None) -> None:
        self.all: list[pl.Callback] = cloudpickle.loads(pickled) if pickled else []  # made by this job's caller

    @contextlib.contextmanager
    def validating(self, trainer: pl.Trainer) -> Iterator[dict[str, float]]:
        """Lightning's own validation loop doesn't run, so its hooks are called here. Yields the metrics to fill."""
        metrics: dict[str, float] = {}
        self._call(trainer, "on_validation_start", "on_validation_epoch_start")
        yield metrics
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        self._call(trainer, "on_validation_epoch_end", "on_validation_end")

    def attributes(self) -> list[dict[str, bytes | None]]:
        """Each callback's, for its original to take on. `None` stands for one that can't leave this process."""
        return [_pickled(vars(callback)) for callback in self.all]

    def _call(self, trainer: pl.Trainer, *hooks: str) -> None:
        for hook in hooks:
            for callback in self.all:
                getattr(callback, hook)(trainer, trainer.lightning_module)


def _pickled(attributes: Mapping[str, Any]) -> dict[str, bytes | None]:
    pickled: dict[str, bytes | None] = {name: None for name in attributes if name not in _SET_BY_LIGHTNING}
    for name in pickled:
        with contextlib.suppress(Exception):
            pickled[name] = cloudpickle.dumps(attributes[name])
    return pickled
