"""Prepared samples, dealt out to the data-parallel ranks."""

import itertools
import math
from collections.abc import Sequence

import lightning.pytorch as pl
import numpy as np
import torch
from megatron.core import parallel_state
from nemo import lightning as nl
from nemo.lightning.megatron_parallel import MegatronParallel, MegatronStep
from torch.utils.data import DataLoader, Dataset, default_collate

from nemo_kd.data import Sample, blank_sample
from nemo_kd.runs.folder import Progress
from nemo_kd.runs.watchdog import made_progress
from nemo_kd.runs.work import ForwardWork


class _Sampler(nl.MegatronDataSampler):
    def on_megatron_step_start(self, step: MegatronStep) -> MegatronStep:
        """A validation brings its own number of micro-batches."""
        filled = super().on_megatron_step_start(step)
        filled.num_microbatches = step.num_microbatches or filled.num_microbatches
        return filled


class PreparedDataModule(pl.LightningDataModule):
    def __init__(self, work: ForwardWork, start: Progress) -> None:
        super().__init__()
        self.data, self.config, self.recording = work.data, work.config.data, work.recording
        self.skipped = set(self.config.skip_sequences)
        self.reset_position_ids = self.config.pack
        self.data_sampler = _Sampler(
            self.config.seq_length,
            self.config.micro_batch_size,
            self.config.global_batch_size,
            init_consumed_samples=start.consumed_samples,
            init_global_step=start.step,
            output_log=False,
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(_Endless(self))

    def sample(self, number: int | None) -> Sample:
        """`None` gives a blank."""
        made_progress()
        number = None if number in self.skipped else number
        sample = blank_sample(self.config.seq_length) if number is None else self.data.by_number(number)
        sample["sequence_number"] = np.array(-1 if number is None else number)
        return self.recording.attach(sample, number) if self.recording else sample

    def run_forward(self, chunks: MegatronParallel, numbers: Sequence[int], most: int) -> None:
        """Pass this data-parallel rank's samples through the model. Blanks make up for the `most` that a rank has."""
        size, interleaved = (
            self.config.micro_batch_size,
            parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        )
        group = parallel_state.get_pipeline_model_parallel_world_size() if interleaved else 1
        count = math.ceil(most / (size * group)) * group
        samples = map(self.sample, itertools.chain(numbers, itertools.repeat(None)))
        batches = (default_collate(list(itertools.islice(samples, size))) for _ in range(count))
        with torch.no_grad():
            chunks.eval().validation_step(
                batches, num_microbatches=count, seq_length=self.config.seq_length, micro_batch_size=size
            )
        chunks.train()

    def validate(self, chunks: MegatronParallel) -> None:
        """Count each validation token once, into the model's ledger."""
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        numbers = range(self.data.train.num_ids, self.data.train.num_ids + len(self.data.val))
        self.run_forward(chunks, numbers[rank::ranks], len(numbers[::ranks]))


class _Endless(Dataset):
    def __init__(self, module: PreparedDataModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return 2**48  # to Lightning, a run is one epoch that never ends

    def __getitem__(self, position: int) -> Sample:
        return self.module.sample(self.module.data.train.sample_id(position))
