"""A rank's trainer, models and teacher, made from the `RunSpec`."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl
from torch.distributed import distributed_c10d

from nemo_kd.architecture import Architecture
from nemo_kd.backends import FrozenModel, ModelFiles, backend_of
from nemo_kd.distillation.model import DistillationGPTModel
from nemo_kd.distillation.teachers import LiveTeacher, NoTeacher, OwnTokensTeacher, RecordedTeacher, Teacher
from nemo_kd.modeling.loading import Checked
from nemo_kd.modeling.lora import AddAdapters
from nemo_kd.modeling.nemo_config import config_in_layout, layout_settings
from nemo_kd.modeling.payload import TEACHER, Slot
from nemo_kd.modeling.quantizing import Quantize
from nemo_kd.modeling.spec import Transform
from nemo_kd.planning.quantizing import quantization_config
from nemo_kd.planning.spec import RunSpec
from nemo_kd.processes.children import Rank
from nemo_kd.processes.watchdog import made_progress

_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


class _Strategy(nl.MegatronStrategy):
    def connect(self, model: Any) -> None:
        """A dense student's config would refuse the expert parallelism that its teacher uses."""
        ranks: int = self.expert_model_parallel_size
        self.expert_model_parallel_size: int = ranks if model.config.num_moe_experts else 1
        super().connect(model)
        self.expert_model_parallel_size = ranks

    def setup_distributed(self) -> None:
        """The supervisor ends a job that hangs. torch's own limits would come first, and blame a rank that waits."""
        super().setup_distributed()
        for group in distributed_c10d._world.pg_map:
            distributed_c10d._set_pg_timeout(timedelta(days=7), group)
        made_progress()

    @property
    def sharded_state_dict_metadata(self) -> dict[str, Any]:
        """Each rank saves its own part of the optimizer, in a form that loads in any layout.

        NeMo's default loads only in the same layout. Its other choice gathers the whole state on the host, and
        misplaces it when a gradient bucket ends in padding.
        """
        return super().sharded_state_dict_metadata | {"distrib_optim_sharding_type": "fully_sharded_model_space"}


def make_teacher(spec: RunSpec) -> Teacher:
    if spec.recording:
        return RecordedTeacher(spec.recording)
    if spec.teacher and spec.teacher_weights:
        side, length = spec.data.teacher_side, spec.config.data.seq_length
        model = frozen_model(spec, spec.teacher, spec.teacher_weights, TEACHER, side.longest_example if side else 0)
        return (
            OwnTokensTeacher(model, spec.data, length, spec.config.parallel.sequence_parts)
            if side
            else LiveTeacher(model)
        )
    return NoTeacher()


def frozen_model(
    spec: RunSpec, architecture: Architecture, weights: Path | None, slot: Slot, length: int = 0
) -> FrozenModel:
    files = ModelFiles(architecture, weights, spec.dtype)
    return backend_of(architecture).frozen(files, spec.config.parallel, length or spec.config.data.seq_length, slot)


def make_model(spec: RunSpec, teacher: Teacher) -> DistillationGPTModel:
    config, student = spec.config, spec.config.student
    settings = (
        student.model_dump(include={"hidden_dropout", "attention_dropout"}) | _RECOMPUTE[config.parallel.recompute]
    )
    settings["gradient_accumulation_fusion"] = True
    if student.router_loss_weight is not None:
        settings["moe_aux_loss_coeff"] = student.router_loss_weight
    transforms: list[Transform] = (
        [AddAdapters(student.lora, config.seed, spec.lora_tokens)] if student.lora.rank else []
    )
    if student.quantize and not spec.start.step:  # a checkpoint brings its quantizers along
        samples = [spec.data.train[position] for position in range(student.calibration_sequences)]
        transforms.append(Quantize(quantization_config(student.quantize), samples))
    optimizer = OptimizerConfig(lr=config.optim.lr, clip_grad=config.optim.clip_grad, use_distributed_optimizer=True)
    return DistillationGPTModel(
        config_in_layout(spec.built_student, config.parallel, spec.dtype, config.data.seq_length, **settings),
        teacher_config=None,
        teacher_ckpt_path=None,
        optim=nl.MegatronOptimizerModule(optimizer),
        objective=spec.objective,
        student_ckpt_path=spec.student_weights and Checked(spec.student_weights),
        vocab_size=spec.vocab_size,
        local_layers=config.trainer.local_layers,
        seed=config.seed,
        _teacher=teacher,
        _transforms=transforms,
    )


def make_trainer(rank: Rank, spec: RunSpec, **options: Any) -> nl.Trainer:
    """Validation, saving and progress are left to the caller."""
    parallel, precision = spec.config.parallel, "bf16-mixed" if spec.dtype == torch.bfloat16 else "32"
    replicated = rank.placement.world_size > parallel.tp * parallel.pp
    ddp = DistributedDataParallelConfig(
        overlap_grad_reduce=parallel.overlap_grad_reduce and replicated,
        overlap_param_gather=parallel.overlap_param_gather and replicated,
        bucket_size=parallel.bucket_size,
    )
    trainer = nl.Trainer(
        accelerator="gpu" if torch.cuda.is_available() else "cpu",
        devices=rank.placement.devices,
        num_nodes=rank.placement.num_nodes,
        strategy=_Strategy(
            **layout_settings(parallel, spec.dtype), ckpt_async_save=spec.config.checkpoint.async_save, ddp=ddp
        ),
        plugins=[nl.MegatronMixedPrecision(precision, params_dtype=spec.dtype), TorchElasticEnvironment()],
        limit_val_batches=0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        **options,
    )
    trainer.strategy.store = rank.store()
    return trainer
