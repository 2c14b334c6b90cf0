"""NeMo's model and trainer for one rank, made from the config."""

from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl
from torch.distributed import distributed_c10d

from nemo_kd.architecture import Architecture
from nemo_kd.portable.layers import has_transformer_engine
from nemo_kd.runs.children import Rank
from nemo_kd.runs.quantizing import quantization_config
from nemo_kd.runs.watchdog import made_progress
from nemo_kd.runs.work import ForwardWork
from nemo_kd.training.gpt_config import gpt_config
from nemo_kd.training.loading import Checked
from nemo_kd.training.model import DistillationGPTModel
from nemo_kd.training.quantizing import calibrate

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


class _FromRecording(DistillationGPTModel):
    _batches_bring_the_teacher = True


def make_model(work: ForwardWork, kind: type[DistillationGPTModel] = DistillationGPTModel) -> DistillationGPTModel:
    config = work.config
    student = gpt_config(
        work.student,
        hidden_dropout=config.student.hidden_dropout,
        attention_dropout=config.student.attention_dropout,
        **_RECOMPUTE[config.parallel.recompute],
        **_fusions(work.student),
    )
    if config.student.router_loss_weight is not None:
        student.moe_aux_loss_coeff = config.student.router_loss_weight
    optimizer = OptimizerConfig(lr=config.optim.lr, clip_grad=config.optim.clip_grad, use_distributed_optimizer=True)
    teacher = gpt_config(work.teacher, **_fusions(work.teacher)) if work.teacher else None
    model = (_FromRecording if work.recording else kind)(
        student,
        teacher,
        work.teacher_weights and Checked(work.teacher_weights),
        optim=nl.MegatronOptimizerModule(optimizer),
        objective=work.objective,
        student_ckpt_path=work.student_weights and Checked(work.student_weights),
        vocab_size=work.vocab_size,
        local_layers=config.trainer.local_layers,
        seed=config.seed,
    )
    if name := config.student.quantize:
        samples = [work.data.train[position] for position in range(config.student.calibration_sequences)]
        model._quantize = lambda chunk: calibrate(chunk, quantization_config(name), samples)
    return model


def make_trainer(rank: Rank, work: ForwardWork, *, trains: bool, **options: Any) -> nl.Trainer:
    """Validation, saving and progress are left to the caller."""
    precision = "bf16-mixed" if work.dtype == torch.bfloat16 else "32"
    trainer = nl.Trainer(
        accelerator="gpu" if torch.cuda.is_available() else "cpu",
        devices=rank.placement.devices,
        num_nodes=rank.placement.num_nodes,
        strategy=_strategy(rank, work, trains),
        plugins=[nl.MegatronMixedPrecision(precision, params_dtype=work.dtype), TorchElasticEnvironment()],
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


def _fusions(architecture: Architecture) -> dict[str, bool]:
    """Those of NeMo's Llama recipes. SwiGLU's needs no Transformer Engine, and halves what an MLP keeps."""
    swiglu = architecture.gated_linear_unit and architecture.activation == "silu"
    rope = architecture.position_embedding_type == "rope" and not architecture.rotary_interleaved
    wanted = {"apply_rope_fusion": rope, "bias_activation_fusion": swiglu, "bias_dropout_fusion": True}
    return wanted if has_transformer_engine() else {"bias_activation_fusion": swiglu}


def _strategy(rank: Rank, work: ForwardWork, trains: bool) -> nl.MegatronStrategy:
    parallel = work.config.parallel
    replicated = rank.placement.world_size > parallel.tp * parallel.pp
    return _Strategy(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.interleaved else None,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        setup_optimizers=trains,
        sequence_parallel=parallel.sp,
        pipeline_dtype=work.dtype,
        ckpt_async_save=work.config.checkpoint.async_save,
        ddp=DistributedDataParallelConfig(
            overlap_grad_reduce=parallel.overlap_grad_reduce and replicated,
            overlap_param_gather=parallel.overlap_param_gather and replicated,
            bucket_size=parallel.bucket_size,
        ),
    )
