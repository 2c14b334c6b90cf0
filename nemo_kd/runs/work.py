"""What the supervising process hands to each rank, and what it hears back."""

from dataclasses import dataclass
from pathlib import Path

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import PreparedData
from nemo_kd.data.recording import Recording
from nemo_kd.losses import Objective
from nemo_kd.runs.folder import Progress, RunFolder


@dataclass(frozen=True, kw_only=True)
class ForwardWork:
    """Enough to run the models over the data."""

    config: RunConfig
    objective: Objective
    dtype: torch.dtype
    vocab_size: int
    student: Architecture
    student_weights: Path | None  # None when resuming
    teacher: Architecture | None
    teacher_weights: Path | None
    recording: Recording | None
    data: PreparedData


class Saved:
    """Rank 0's message that a checkpoint has got its name."""


@dataclass(frozen=True, kw_only=True)
class Work(ForwardWork):
    """Enough to train."""

    folder: RunFolder
    context: Path  # copied into each checkpoint
    start: Progress
    deadline: float | None  # the time by which the last checkpoint must be whole
