"""The LightningModule."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import fiddle
import lightning.pytorch as pl
import torch
from nemo.collections import llm
from nemo.lightning import OptimizerModule
from nemo.utils.model_utils import unwrap_model
from torch import Tensor

from nemo_kd import portable
from nemo_kd.architecture.description import real_tokens
from nemo_kd.backends import TrainedModel
from nemo_kd.backends.megatron.model import MegatronModel
from nemo_kd.backends.megatron.student import MegatronStudent
from nemo_kd.config.distill_file import objective_from_file
from nemo_kd.distillation.criterion import LossTracker
from nemo_kd.distillation.distiller import Distiller, make_distillers
from nemo_kd.distillation.schedule import DistillationSteps, SumReduction
from nemo_kd.distillation.teachers import LiveTeacher, NoTeacher, Teacher
from nemo_kd.errors import UserError
from nemo_kd.losses import Objective
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import embedding_rows
from nemo_kd.modeling.loading import norm_extra_states
from nemo_kd.modeling.lora import AddAdapters, lora_of
from nemo_kd.modeling.payload import order_exchanges
from nemo_kd.modeling.spec import ModelSpec, PathLike, Transform
from nemo_kd.portable.any_device import track_tokenizer
from nemo_kd.portable.transfers import to_device
from nemo_kd.portable.versions import check_versions

_CHECKPOINT_KEY = "nemo_kd_means"
track_tokenizer()  # on import, as a user may make a tokenizer before any model


class DistillationGPTModel(llm.GPTModel):
    """A student that learns from a frozen teacher, under `MegatronStrategy`. Its checkpoints hold a plain student.

    The positional arguments are those of NeMo's class of this name.

    Args:
        model_transform: `llm.peft.LoRA(...)`, to train adapters alone. Checkpoints hold them merged too.
        objective: What to minimize, in place of `distillation_config_path`. Default: forward KL.
        student_ckpt_path: The student's starting weights, in any format.
        vocab_size: The real tokens; later rows are padding. At most the shared rows. Default: the tokenizer's count.
        local_layers: Use torch's layers even where Transformer Engine is installed.
        seed: For the projections' and the adapters' starting weights.

    `_student`, `_teacher` and `_transforms` are for this package's own commands, and may change.
    """

    def __init__(
        self,
        config: llm.GPTConfig,
        teacher_config: llm.GPTConfig | None,
        teacher_ckpt_path: PathLike | None,
        distillation_config_path: PathLike | None = None,
        optim: OptimizerModule | None = None,
        tokenizer: Any = None,
        model_transform: Callable[..., Any] | None = None,
        *,
        objective: Objective | None = None,
        student_ckpt_path: PathLike | None = None,
        vocab_size: int | None = None,
        local_layers: bool = False,
        seed: int = 0,
        _student: TrainedModel | None = None,
        _teacher: Teacher | None = None,
        _transforms: Sequence[Transform] = (),
    ) -> None:
        check_versions()
        portable.install()
        super().__init__(config, optim, tokenizer)  # NeMo's callback for a transform would adapt the teacher too
        if model_transform is not None:
            _transforms = [*_transforms, AddAdapters(lora_of(model_transform), seed)]
        if distillation_config_path and objective:
            raise UserError("Give either distillation_config_path or objective, not both.")
        objective = objective_from_file(distillation_config_path) if distillation_config_path else objective
        objective = objective or Objective()
        if teacher_config is not None and teacher_ckpt_path is not None:
            _teacher = LiveTeacher(MegatronModel(teacher_config, teacher_ckpt_path))
        self._teacher = teacher = _teacher or NoTeacher()
        if (objective.balancer.uses_teacher and not teacher.predicts) or (objective.tapped and not teacher.hidden_size):
            raise UserError("This objective needs a teacher: give teacher_config and teacher_ckpt_path.")
        self.student = _student or MegatronStudent(config)
        self.tracker = LossTracker(
            objective, teachers=teacher.names, has_kl=teacher.gives_kl, has_experts=self.student.balances_experts
        )
        self._teacher_config, self._student_ckpt_path, self._transforms = teacher_config, student_ckpt_path, _transforms
        self._vocab_size, self._local_layers, self._seed = vocab_size, local_layers, seed
        self._reduction = (SumReduction(),)  # in a tuple, so that it is no submodule
        self._later_chunks: list[Distiller] = []

    def io_init(self, **arguments: Any) -> fiddle.Config:
        """What NeMo saves as a checkpoint's context: a plain `GPTModel`, which opens without this package."""
        return fiddle.Config(llm.GPTModel, **{name: arguments.get(name) for name in ("config", "optim", "tokenizer")})

    def configure_callbacks(self) -> list[pl.Callback]:
        return [DistillationSteps()]

    def setup(self, stage: str) -> None:
        """Lightning puts a model's callbacks last, where the user's would read the metrics of the step before."""
        super().setup(stage)
        self.trainer.callbacks.sort(key=lambda callback: not isinstance(callback, DistillationSteps))

    def log(self, name: str, value: Any, prog_bar: bool = False, *args: Any, **options: Any) -> None:
        """Lightning would wait for the device to send it a number, and to fetch values for a bar that is not there."""
        if isinstance(value, int | float):
            value = to_device(torch.tensor(float(value)), self.device)
        super().log(name, value, prog_bar and bool(self.trainer.progress_bar_callback), *args, **options)

    def configure_model(self, vp_stage: int | None = None) -> None:
        if hasattr(self, "module"):
            return
        if self.model_transform is not None:
            raise UserError("Give model_transform to DistillationGPTModel or to distill(), not to llm.train().")
        self._average_over_tokens()
        order_exchanges(self.config)
        rows = [embedding_rows(config, self.tokenizer) for config in (self.config, self._teacher_config) if config]
        vocab_size = real_tokens(self._vocab_size or getattr(self.tokenizer, "vocab_size", None), rows)
        tapped, strategy = self.tracker.objective.tapped, self.trainer.strategy
        student = ModelSpec(
            role="student",
            config=self.config,
            weights=self._student_ckpt_path,
            tokenizer=self.tokenizer,
            transforms=self._transforms,
            local_layers=self._local_layers,
            packed=_packs_examples(self.trainer.datamodule),
            paired=[name for name, _ in tapped],
        )
        chunks = self.student.build(student, strategy)
        self._teacher.load(student, [name for _, name in tapped], strategy)
        self.module, *self._later_chunks = make_distillers(
            self.student, chunks, self._teacher, self.tracker, vocab_size, self._seed
        )
        self._rows = min(rows)

    def reinit(self) -> "DistillationGPTModel":
        """NeMo asks for a copy for each further virtual stage. The chunks exist already, as they load together."""
        stage = type(self)(self.config, None, None, objective=self.tracker.objective, _teacher=self._teacher)
        stage.module, stage.tracker, stage._rows = self._later_chunks.pop(0), self.tracker, self._rows
        return stage

    def _average_over_tokens(self) -> None:
        """Without this, a mean over the global batch silently depends on how the batch is split."""
        self.config.calculate_per_token_loss = True
        ddp_config = getattr(self.trainer.strategy, "ddp_config", None)
        if ddp_config is None or ddp_config.use_megatron_fsdp or ddp_config.use_custom_fsdp:
            raise UserError("Distillation needs MegatronStrategy with Megatron's data parallelism, and no FSDP.")
        ddp_config.average_in_collective = False

    @property
    def core_module(self) -> Distiller:
        return unwrap_model(self.module)

    @property
    def vp_stage(self) -> int | None:
        return getattr(self.core_module, "vp_stage", None)

    def data_step(self, dataloader_iter: Iterator[Any]) -> Batch:
        batch = next(dataloader_iter)
        batch = batch[0] if isinstance(batch, tuple) else batch
        # Split over ranks, an embedding and the head would take such an id for another rank's, and say nothing.
        if (highest := max(batch["tokens"].max(), (batch["labels"] * (batch["loss_mask"] != 0)).max())) >= self._rows:
            raise UserError(f"The data has the id {highest}, but a model has only {self._rows} embedding rows.")
        return Batch.from_loader(batch, self.config.sequence_parallel)

    def forward_step(self, batch: Batch) -> Tensor:
        return self.module(batch=batch)

    @property
    def training_loss_reduction(self) -> SumReduction:
        return self._reduction[0]

    validation_loss_reduction = training_loss_reduction

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Straight to the distiller, which knows that checkpoints hold no teacher."""
        state = {re.sub(r"^(\d+\.|module\.)+", "", key): value for key, value in state_dict.items()}
        return self.core_module.load_state_dict(state, strict=strict, assign=assign)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = self.tracker.state()
        checkpoint["norm_extra_states"] = norm_extra_states(
            self.trainer.strategy.megatron_parallel.sharded_state_dict()
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.tracker.restore(checkpoint.get(_CHECKPOINT_KEY, {}))
        for index in range(self.config.virtual_pipeline_model_parallel_size or 0):  # a chunk may hold no weights
            checkpoint.setdefault("state_dict", {}).setdefault(f"model_{index}", {})


def _packs_examples(datamodule: object) -> bool:
    """Examples are kept apart where `position_ids` restart. These are the ways NeMo's data modules say that they do."""
    restarts = getattr(datamodule, "reset_position_ids", False)
    if getattr(datamodule, "reset_attention_mask", restarts) != restarts:
        raise UserError("The data module must set reset_position_ids and reset_attention_mask both, or neither.")
    return restarts or getattr(datamodule, "packed_sequence_size", 0) > 0
