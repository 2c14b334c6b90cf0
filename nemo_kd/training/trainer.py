"""NeMo's trainer on a rank, and the data module that feeds it. Jobs that train nothing use only its strategy."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from torch.utils.data import DataLoader, Dataset

from nemo_kd.backends import FrozenModel, ModelFiles
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import Prompt, Sample, blank_sample
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.distillation.teachers.served import await_together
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
    asks_a_server = False

    def on_megatron_step_start(self, step: MegatronStep) -> MegatronStep:
        """A validation and an on-policy step bring their own number of micro-batches."""
        filled = super().on_megatron_step_start(step)
        filled.num_microbatches = step.num_microbatches or filled.num_microbatches
        return filled

    def transform_dataloader(self, dataloader: DataLoader, consumed_samples: int = 0) -> DataLoader:
        loader = super().transform_dataloader(dataloader, consumed_samples)
        reading = _ReadingAhead(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=_collate)
        if self.asks_a_server:  # which then works on one step while the ranks take the one before
            reading.batches = max(self.num_microbatches, _BATCHES_AHEAD)
        return reading


class _ReadingAhead(DataLoader):
    batches = _BATCHES_AHEAD

    def __iter__(self) -> Any:
        return read_ahead(super().__iter__(), self.batches)


def _collate(samples: list[Sample]) -> dict[str, Any]:
    """A server's replies are objects, which no tensor holds."""
    columns = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    return {name: each if each.dtype == object else torch.from_numpy(each) for name, each in columns.items()}


class PreparedDataModule(pl.LightningDataModule):
    def __init__(
        self,
        inputs: Inputs,
        teacher: Teacher,
        step: int = 0,
        consumed_samples: int = 0,
        is_taught: Callable[[int], bool] = lambda _: True,
    ) -> None:
        """`is_taught` says whether the teacher reads the data's own sequences in a step."""
        super().__init__()
        self._step, self._consumed_samples, self._is_taught = step, consumed_samples, is_taught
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
        self.data_sampler.asks_a_server = teacher.is_served

    def train_dataloader(self) -> DataLoader:
        return DataLoader(_Endless(self))

    def training_sample(self, position: int) -> Sample:
        step = self._step + 1 + (position - self._consumed_samples) // self.config.global_batch_size
        sample = self.sample(self.data.train.sample_id(position), is_taught=self._is_taught(step))
        return sample | {"position": np.array(position)}

    def sample(self, number: int | None, *, is_taught: bool = True) -> Sample:
        """`None` gives a blank."""
        made_progress()
        number = None if number in self.skipped else number
        sample = blank_sample(self.config.seq_length) if number is None else self.data.sequences[number]
        return self.with_columns(sample, number) if is_taught else _numbered(sample, number)

    def with_columns(self, sample: Sample, number: int | None, answered: Sequence[Prompt] = ()) -> Sample:
        """Adds the number of the sequence that it comes from, and what the teacher reads."""
        return self.teacher.annotate(_numbered(sample, number), number, answered)

    def awaited(self, batches: Iterator[Any], count: int) -> tuple[Iterator[Any], float]:
        """The next `count` of them, once a served teacher has answered them all, and the seconds that this took.

        So a step never begins that a server's absence would cut short. All ranks call this together.
        """
        if not self.teacher.is_served:
            return batches, 0.0
        ready = [each[0] if isinstance(each, tuple) else each for each in itertools.islice(batches, count)]
        columns = (column for batch in ready for column in batch.values() if isinstance(column, np.ndarray))
        return iter(ready), await_together([reply for column in columns for reply in column if reply])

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
        batches = (_collate(list(itertools.islice(samples, size))) for _ in range(count))
        return read_ahead(batches, _BATCHES_AHEAD), count

    def validation_numbers(self) -> dict[int, int]:
        """This data-parallel rank's sequences, by their position in the validation data."""
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        return {position: len(self.data.train.by_id) + position for position in range(rank, len(self.data.val), ranks)}

    def validation_batches(self) -> tuple[Iterator[Any], int]:
        """Over all the ranks, they hold each validation token once."""
        most = math.ceil(len(self.data.val) / parallel_state.get_data_parallel_world_size())
        return self.batched(map(self.sample, self.validation_numbers().values()), most)


def _numbered(sample: Sample, number: int | None) -> Sample:
    return sample | {"sequence_number": np.array(-1 if number is None else number)}


class _Endless(Dataset):
    def __init__(self, module: PreparedDataModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return 2**48  # to Lightning, a run is one epoch that never ends

    def __getitem__(self, position: int) -> Sample:
        return self.module.training_sample(position)
