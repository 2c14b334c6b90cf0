"""NeMo's trainer on a rank. Jobs that train nothing use only its strategy, for the process groups and the loader."""

from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from megatron.core.distributed import DistributedDataParallelConfig
from nemo import lightning as nl
from nemo.collections import llm
from torch.distributed import distributed_c10d

from nemo_kd.backends import FrozenModel, ModelFiles
from nemo_kd.config.schema import RunConfig
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.modeling.building import pad_vocabulary
from nemo_kd.modeling.spec import ModelSpec, config_in_layout, layout_settings
from nemo_kd.processes.children import Rank
from nemo_kd.processes.watchdog import made_progress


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


def make_trainer(rank: Rank, config: RunConfig, dtype: torch.dtype, **options: Any) -> nl.Trainer:
    """Validation, saving and progress are left to the caller."""
    parallel, precision = config.parallel, "bf16-mixed" if dtype == torch.bfloat16 else "32"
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
        strategy=_Strategy(**layout_settings(parallel, dtype), ckpt_async_save=config.checkpoint.async_save, ddp=ddp),
        plugins=[nl.MegatronMixedPrecision(precision, params_dtype=dtype), TorchElasticEnvironment()],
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


def load_frozen(rank: Rank, config: RunConfig, leader: ModelFiles, *models: FrozenModel | Teacher) -> llm.GPTConfig:
    """All take the vocabulary and the layout of the `leader`, whose config this returns."""
    strategy = make_trainer(rank, config, leader.dtype).strategy
    leading = config_in_layout(leader.architecture, config.parallel, leader.dtype, config.data.seq_length)
    strategy.setup_environment()
    like = ModelSpec(role="student", config=leading, local_layers=config.trainer.local_layers, packed=config.data.pack)
    pad_vocabulary(like)
    for model in models:
        model.load(like, [], strategy)
    return leading
