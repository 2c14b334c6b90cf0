"""NeMo's trainer on a rank, and the data module that feeds it. Jobs that train nothing use only its strategy."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning.megatron_parallel import MegatronStep
from torch.distributed import distributed_c10d
from torch.utils.data import DataLoader, Dataset, default_collate

from nemo_kd.backends import FrozenModel, ModelFiles
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import Prompt, Sample, blank_sample
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.errors import NAMED_AT_MOST, listed
from nemo_kd.files.read_ahead import read_ahead
from nemo_kd.modeling.building import pad_vocabulary
from nemo_kd.modeling.spec import ModelSpec, config_in_layout, layout_settings
from nemo_kd.planning.inputs import Inputs
from nemo_kd.processes.children import Rank
from nemo_kd.processes.watchdog import made_progress

_BATCHES_AHEAD = 4
_NO_LIMIT = timedelta(days=7)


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
            distributed_c10d._set_pg_timeout(_NO_LIMIT, group)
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
    trainer.strategy.store.set_timeout(_NO_LIMIT)  # NCCL's ranks wait there for each other, at a group's first use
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


class _DataSampler(nl.MegatronDataSampler):
    def on_megatron_step_start(self, step: MegatronStep) -> MegatronStep:
        """A validation and an on-policy step bring their own number of micro-batches."""
        filled = super().on_megatron_step_start(step)
        filled.num_microbatches = step.num_microbatches or filled.num_microbatches
        return filled

    def transform_dataloader(self, dataloader: DataLoader, consumed_samples: int = 0) -> DataLoader:
        loader = super().transform_dataloader(dataloader, consumed_samples)
        return _ReadingAhead(loader.dataset, batch_sampler=loader.batch_sampler)


class _ReadingAhead(DataLoader):
    def __iter__(self) -> Any:
        return read_ahead(super().__iter__(), _BATCHES_AHEAD)


class PreparedDataModule(pl.LightningDataModule):
    def __init__(self, inputs: Inputs, teacher: Teacher, step: int = 0, consumed_samples: int = 0) -> None:
        super().__init__()
        self.data, self.config, self.teacher = inputs.data, inputs.config.data, teacher
        self.skipped = set(self.config.skip_sequences)
        self.reset_position_ids = self.config.pack
        self.data_sampler = _DataSampler(
            self.config.seq_length,
            self.config.micro_batch_size,
            self.config.global_batch_size,
            init_consumed_samples=consumed_samples,
            init_global_step=step,
            output_log=False,
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(_Endless(self))

    def sample(self, number: int | None) -> Sample:
        """`None` gives a blank."""
        made_progress()
        number = None if number in self.skipped else number
        return self.with_columns(
            blank_sample(self.config.seq_length) if number is None else self.data.sequences[number], number
        )

    def with_columns(self, sample: Sample, number: int | None, answered: Sequence[Prompt] = ()) -> Sample:
        """Adds the number of the sequence that it comes from, and what the teacher reads."""
        numbered = sample | {"sequence_number": np.array(-1 if number is None else number)}
        return self.teacher.annotate(numbered, number, answered)

    def prompts(self, number: int) -> list[Prompt]:
        return [] if number < 0 or number in self.skipped else self.data.sequences.prompts(number)

    def blame(self, broken: list[int]) -> str:
        """Where these sequences come from, and how to leave them out."""
        skip, shown = ",".join(map(str, sorted({*self.skipped, *broken}))), broken[:NAMED_AT_MOST]
        lines = [f"  sequence {number}: {listed(self.data.sequences.places(number), '; ')}" for number in shown]
        way_out = f"To go past them, add 'data.skip_sequences=[{skip}]'. If others follow, check the models' weights."
        return "\n".join([*lines, way_out])

    def batched(self, samples: Iterable[Sample], most: int) -> tuple[Iterator[Any], int]:
        """This data-parallel rank's micro-batches, and their count. Blanks make up the `most` that a rank has."""
        interleaved = parallel_state.get_virtual_pipeline_model_parallel_world_size()
        group = parallel_state.get_pipeline_model_parallel_world_size() if interleaved else 1
        size = self.config.micro_batch_size
        count = math.ceil(most / (size * group)) * group
        samples = itertools.chain(samples, map(self.sample, itertools.repeat(None)))
        batches = (default_collate(list(itertools.islice(samples, size))) for _ in range(count))
        return read_ahead(batches, _BATCHES_AHEAD), count

    def validation_numbers(self) -> dict[int, int]:
        """This data-parallel rank's sequences, by their position in the validation data."""
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        return {position: len(self.data.train.by_id) + position for position in range(rank, len(self.data.val), ranks)}

    def validation_batches(self) -> tuple[Iterator[Any], int]:
        """Over all the ranks, they hold each validation token once."""
        most = math.ceil(len(self.data.val) / parallel_state.get_data_parallel_world_size())
        return self.batched(map(self.sample, self.validation_numbers().values()), most)


class _Endless(Dataset):
    def __init__(self, module: PreparedDataModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return 2**48  # to Lightning, a run is one epoch that never ends

    def __getitem__(self, position: int) -> Sample:
        return self.module.sample(self.module.data.train.sample_id(position)) | {"position": np.array(position)}
