"""Prepared samples, dealt out to the data-parallel ranks."""

import math
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from megatron.core import parallel_state
from nemo import lightning as nl
from nemo.lightning.megatron_parallel import MegatronStep
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from nemo_kd.data import Sample, blank_sample
from nemo_kd.runs.work import Work


class _Sampler(nl.MegatronDataSampler):
    def on_megatron_step_start(self, step: MegatronStep) -> MegatronStep:
        """A validation brings its own number of micro-batches."""
        filled = super().on_megatron_step_start(step)
        filled.num_microbatches = step.num_microbatches or filled.num_microbatches
        return filled


class _Endless(Dataset):
    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return 2**48  # to Lightning, a run is one epoch that never ends

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]


class PreparedDataModule(pl.LightningDataModule):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.data, self.config = work.data, work.config.data
        self.reset_position_ids = self.config.pack
        self.data_sampler = _Sampler(
            self.config.seq_length,
            self.config.micro_batch_size,
            self.config.global_batch_size,
            init_consumed_samples=work.start.consumed_samples,
            init_global_step=work.start.step,
            output_log=False,
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(_Endless(self.data.train))

    def validation_batches(self) -> tuple[int, Iterator[dict[str, Tensor]]]:
        """How many micro-batches this rank takes, and those. Blanks fill up the last, so each token counts once."""
        samples, size = self.data.val, self.config.micro_batch_size
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        interleaved = parallel_state.get_virtual_pipeline_model_parallel_world_size()
        group = parallel_state.get_pipeline_model_parallel_world_size() if interleaved else 1
        count = math.ceil(len(samples) / (size * ranks * group)) * group
        blank = blank_sample(self.config.seq_length)

        def batch(first: int) -> dict[str, Tensor]:
            return default_collate([samples[at] if at < len(samples) else blank for at in range(first, first + size)])

        return count, (batch((index * ranks + rank) * size) for index in range(count))
