"""The LightningModule."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fiddle
import lightning.pytorch as pl
import torch
from megatron.core import parallel_state, tensor_parallel
from nemo.collections import llm
from nemo.lightning import OptimizerModule
from nemo.lightning.base import get_vocab_size
from nemo.utils.model_utils import unwrap_model
from torch import Tensor
from torch.nn.modules.loss import _Loss

from nemo_kd import portable
from nemo_kd.config.distill_file import objective_from_file
from nemo_kd.errors import UserError
from nemo_kd.losses import Objective
from nemo_kd.portable.versions import check_versions
from nemo_kd.training.batch import Batch
from nemo_kd.training.building import build_chunks, choose_layers, in_layout_of
from nemo_kd.training.criterion import Criterion
from nemo_kd.training.distiller import Distiller, make_distillers
from nemo_kd.training.extra_states import norm_extra_states
from nemo_kd.training.ledger import Ledger
from nemo_kd.training.loading import holds_quantizers, load_weights, teacher_provider
from nemo_kd.training.step import DistillationSteps, SumReduction

PathLike = str | os.PathLike[str]
_CHECKPOINT_KEY = "nemo_kd_means"


class DistillationGPTModel(llm.GPTModel):
    """A student that learns from a frozen teacher, under `MegatronStrategy`. Its checkpoints hold a plain student.

    The positional arguments are those of NeMo's class of this name.

    Args:
        objective: What to minimize, in place of `distillation_config_path`. Default: forward KL.
        student_ckpt_path: The student's starting weights, in any format.
        vocab_size: The real tokens; later rows are padding. Default: the tokenizer's count, else all shared rows.
        local_layers: Use torch's layers even where Transformer Engine is installed.
        seed: For the projections' starting weights.
    """

    _batches_bring_the_teacher = False
    _quantize: Callable[[Any], None] | None = None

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
    ) -> None:
        check_versions()
        portable.install()
        super().__init__(config, optim, tokenizer, model_transform)
        refuse_model_transform(model_transform)
        if distillation_config_path and objective:
            raise UserError("Give either distillation_config_path or objective, not both.")
        objective = objective_from_file(distillation_config_path) if distillation_config_path else objective
        objective = objective or Objective()
        has_teacher = teacher_config is not None and teacher_ckpt_path is not None
        predicted = has_teacher or self._batches_bring_the_teacher
        if (objective.balancer.uses_teacher and not predicted) or (objective.tapped and not has_teacher):
            raise UserError("This objective needs a teacher: give teacher_config and teacher_ckpt_path.")
        self.ledger = Ledger(objective, predicted)
        self._teacher_config = teacher_config if has_teacher else None
        self._teacher_ckpt_path, self._student_ckpt_path = teacher_ckpt_path, student_ckpt_path
        self._vocab_size, self._local_layers, self._seed = vocab_size, local_layers, seed
        self._reduction = (SumReduction(),)  # in a tuple, so that it is no submodule
        self._later_chunks: list[Distiller] = []

    def io_init(self, **arguments: Any) -> fiddle.Config:
        """What NeMo saves as a checkpoint's context: a plain `GPTModel`, which opens without this package."""
        return fiddle.Config(llm.GPTModel, **{name: arguments.get(name) for name in ("config", "optim", "tokenizer")})

    def configure_callbacks(self) -> list[pl.Callback]:
        return [DistillationSteps()]

    def configure_model(self, vp_stage: int | None = None) -> None:
        if hasattr(self, "module"):
            return
        refuse_model_transform(self.model_transform)
        self._average_over_tokens()
        if self.config.virtual_pipeline_model_parallel_size:
            # With two stages, a batched exchange silently swaps the activations and gradients bound for one peer.
            # An overlapped one frees an activation that gloo is still sending.
            self.config.batch_p2p_comm = False
            self.config.overlap_p2p_comm &= torch.cuda.is_available()
        if not tensor_parallel.get_cuda_rng_tracker().is_initialized():  # NeMo seeds it only where there is a GPU
            tensor_parallel.model_parallel_cuda_manual_seed(
                1234 + 100 * parallel_state.get_pipeline_model_parallel_rank()
            )
        vocab_size = self._settle_vocabulary()
        options = {"local": self._local_layers, "packed": _packs_examples(self.trainer.datamodule)}
        tapped = self.ledger.objective.tapped

        restored = holds_quantizers(self._student_ckpt_path)
        quantized = restored or self._quantize is not None
        choose_layers(self.config, paired=[name for name, _ in tapped], quantized=quantized, **options)
        students = build_chunks(self.config, self.tokenizer)
        if self._student_ckpt_path is not None:
            load_weights(students, self._student_ckpt_path, self.trainer)
        if self._quantize and not restored:  # before distilling: else ModelOpt would quantize the teacher too
            self._quantize(students[0])
        teachers = None
        if self._teacher_config is not None and self._teacher_ckpt_path is not None:
            config = in_layout_of(self.config, self._teacher_config)
            quantized = holds_quantizers(self._teacher_ckpt_path)
            choose_layers(config, paired=[name for _, name in tapped], quantized=quantized, **options)
            teacher = teacher_provider(config, self._teacher_ckpt_path, self.tokenizer, self.trainer)
            teachers = list(teacher) if isinstance(teacher, torch.nn.ModuleList) else [teacher]
        chunks = make_distillers(students, teachers, self.ledger, lambda: self._criterion(vocab_size))
        self.module, *self._later_chunks = chunks

    def _criterion(self, vocab_size: int) -> _Loss:
        teacher_width = self._teacher_config.hidden_size if self._teacher_config else 0
        return Criterion(self.ledger, self.config, teacher_width, vocab_size, self._seed)

    def reinit(self) -> "DistillationGPTModel":
        """NeMo asks for a copy for each further virtual stage. The chunks exist already, as they load together."""
        stage = type(self)(self.config, self._teacher_config, self._teacher_ckpt_path, objective=self.ledger.objective)
        stage.module, stage.ledger = self._later_chunks.pop(0), self.ledger
        return stage

    def _average_over_tokens(self) -> None:
        """Without this, a mean over the global batch silently depends on how the batch is split."""
        self.config.calculate_per_token_loss = True
        ddp_config = getattr(self.trainer.strategy, "ddp_config", None)
        if ddp_config is None or ddp_config.use_megatron_fsdp or ddp_config.use_custom_fsdp:
            raise UserError("Distillation needs MegatronStrategy with Megatron's data parallelism, and no FSDP.")
        ddp_config.average_in_collective = False

    def _settle_vocabulary(self) -> int:
        """Pad the student's rows so that they split over the ranks, and return the number of real tokens."""
        tokens = self._vocab_size or getattr(self.tokenizer, "vocab_size", None)
        configs = [config for config in (self.config, self._teacher_config) if config is not None]
        if tokens is None and not all(getattr(config, "vocab_size", None) for config in configs):
            raise UserError("The vocabulary's size is unknown: give a tokenizer, or vocab_size in both configs.")
        rows = [
            getattr(c, "vocab_size", None) or get_vocab_size(c, tokens, c.make_vocab_size_divisible_by) for c in configs
        ]
        if tokens is not None and tokens > min(rows):
            raise UserError(f"The tokenizer has {tokens} tokens, but a model has only {min(rows)} embedding rows.")
        ranks = self.config.tensor_model_parallel_size
        self.config.vocab_size = rows[0] if rows[0] % ranks == 0 else math.ceil(rows[0] / (8 * ranks)) * 8 * ranks
        return tokens or min(rows)

    @property
    def core_module(self) -> Distiller:
        return unwrap_model(self.module)

    @property
    def vp_stage(self) -> int | None:
        return getattr(self.core_module, "vp_stage", None)

    def data_step(self, dataloader_iter: Iterator[Any]) -> Batch:
        batch = next(dataloader_iter)
        return Batch.from_loader(batch[0] if isinstance(batch, tuple) else batch, self.config.sequence_parallel)

    def forward_step(self, batch: Batch) -> Tensor:
        return self.module(batch=batch)

    @property
    def training_loss_reduction(self) -> SumReduction:
        return self._reduction[0]

    validation_loss_reduction = training_loss_reduction

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Straight to the distiller, which knows that checkpoints hold no teacher."""
        state = {key.split("module.")[-1]: value for key, value in state_dict.items()}
        return self.core_module.load_state_dict(state, strict=strict, assign=assign)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = self.ledger.state()
        checkpoint["norm_extra_states"] = norm_extra_states(
            self.trainer.strategy.megatron_parallel.sharded_state_dict()
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.ledger.restore(checkpoint.get(_CHECKPOINT_KEY, {}))
        for index in range(self.config.virtual_pipeline_model_parallel_size or 0):  # a chunk may hold no weights
            checkpoint.setdefault("state_dict", {}).setdefault(f"model_{index}", {})


def refuse_model_transform(model_transform: object) -> None:
    if model_transform is not None:
        raise UserError("model_transform (LoRA and the like) is not supported: all of the student's weights train.")


def _packs_examples(datamodule: object) -> bool:
    """Examples are kept apart where `position_ids` restart. These are the ways NeMo's data modules say that they do."""
    restarts = getattr(datamodule, "reset_position_ids", False)
    if getattr(datamodule, "reset_attention_mask", restarts) != restarts:
        raise UserError("The data module must set reset_position_ids and reset_attention_mask both, or neither.")
    return restarts or getattr(datamodule, "packed_sequence_size", 0) > 0
