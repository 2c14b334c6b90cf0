"""Adding to `samples.jsonl`. The report reads that file too, so its format is in `report/samples.py`."""

import os
from collections.abc import Iterable
from pathlib import Path

from nemo_kd.report.samples import Comparison, FirstAnswers, Sample, Written, read_samples

__all__ = ["SampleLog", "Written"]


class SampleLog:
    """The file appears with the first sample."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first = FirstAnswers(read_samples(path))

    def write(self, step: int, written: Iterable[Written]) -> list[Comparison]:
        samples = [Sample(step, each) for each in written]
        if samples:
            with self._path.open("ab") as file:
                file.writelines(sample.line() for sample in samples)
                file.flush()
                os.fsync(file.fileno())  # samples are few, so they need not wait for the next checkpoint
        return [self._first.compare(sample) for sample in samples]
