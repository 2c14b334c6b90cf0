"""Adding to `samples.jsonl`. The report reads that file too, so its format is in `report/samples.py`."""

import os
from collections.abc import Iterable
from pathlib import Path

from nemo_kd.files.privacy import EVERYONE
from nemo_kd.report.samples import Comparison, FirstAnswers, Sample, Written, read_samples

__all__ = ["SampleLog", "Written"]


class SampleLog:
    """The file appears with the first sample."""

    def __init__(self, path: Path, mode: int = EVERYONE) -> None:
        self._path, self._mode = path, mode
        self._first = FirstAnswers(read_samples(path))

    def write(self, step: int, written: Iterable[Written]) -> list[Comparison]:
        samples = [Sample(step, each) for each in written]
        if samples:
            self._path.touch(self._mode & 0o666)
            with self._path.open("ab") as file:
                file.writelines(sample.line() for sample in samples)
                file.flush()
                os.fsync(file.fileno())  # samples are few, so they need not wait for the next checkpoint
        return [self._first.compare(sample) for sample in samples]
