"""A run's `out_dir`."""

import contextlib
import dataclasses
import fcntl
import functools
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_kd.errors import Problem, UserError, invalid
from nemo_kd.files.atomic import clear_leftovers, clear_partial_files, write_bytes, write_text
from nemo_kd.files.hashing import Checksums, checksums_of, mismatch
from nemo_kd.files.lease import HeldError, Lease
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_object
from nemo_kd.report.samples import read_samples

log = logging.getLogger(__name__)
FORMAT = 1
_PROGRESS, _CHECKSUMS = "progress.json", "checksums.json"
_OUTPUTS = (
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "checkpoints",
    "hf",
    "hf_quantized",
    "report.html",
    "pruning.json",
)


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a checkpoint stands, and the settings that brought it there."""

    step: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0
    max_steps: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Fitted:
    """How a job's training ended."""

    step: int  # which is saved
    stopped_by_callback: bool
    callbacks: list[dict[str, bytes | None]]  # the attributes of the user's own, pickled


def _read(file: Path) -> dict[str, Any] | None:
    """`None` if the file is missing or damaged."""
    values = read_object(file) or {}
    version = values.pop("format", None)
    if isinstance(version, int) and version > FORMAT:
        raise UserError(f"{file} has format {version}, and this release reads format {FORMAT}. Upgrade nemo_kd.")
    return values if version == FORMAT else None


def _write(file: Path, values: dict[str, Any]) -> None:
    write_text(file, json.dumps({"format": FORMAT} | values, indent=2) + "\n")


def set_aside(path: Path) -> Path:
    """Rename something damaged, so that no run reads it, and none deletes it."""
    names = (f"damaged_{path.name}{f'_{number}' if number > 1 else ''}" for number in itertools.count(1))
    return path.rename(next(aside for aside in map(path.with_name, names) if not aside.exists()))


class RunFolder:
    """Anything whose name starts with a dot is unfinished, or on its way out."""

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path).absolute()
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.hf = self.path / "hf"
        self.hf_quantized = self.path / "hf_quantized"
        self.adapter, self.base = self.path / "adapter", self.path / "base"
        self._checkpoints = self.path / "checkpoints"
        self._marker = self.path / "run.json"

    def problems(self, *, has_adapters: bool = False) -> Iterator[Problem]:
        outputs = [*_OUTPUTS, *(self.adapter.name, self.base.name) * has_adapters]
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        unfit = functools.partial(invalid, "out_dir", self.path)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            yield unfit(f"can't be written: {existing} is not a writable folder. Choose another.")
        elif not self._marker.exists() and (taken := [name for name in outputs if (self.path / name).exists()]):
            yield unfit(f"holds {taken[0]}, which no run wrote. Choose another, or move that away.")
        elif not self.steps() and self._has_results():
            way_on = f"; student.path={self.hf} starts from its student" if self.hf.exists() else ""
            yield unfit(
                "holds a run whose checkpoints are gone, and starting over would overwrite its results. "
                f"Put them back, or choose another out_dir{way_on}."
            )

    def _has_results(self) -> bool:
        """An unfinished run whose checkpoints were all found damaged may start over: nothing of it is deleted."""
        lost_them = self.state.get("has_saved") and not any(self._checkpoints.glob("damaged_*"))
        return bool(self.hf.exists() or self.state.get("exported_step") or lost_them)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Lease]:
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lease = stack.enter_context(Lease(self.path / ".lease", wait=False))
                if (older := self.path / ".lock").exists():  # a chain that release 0.1.0 queued may still be running
                    fcntl.lockf(stack.enter_context(older.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (HeldError, BlockingIOError):
                message = f"Another job is running in out_dir={self.path}. Wait for it, or choose another."
                raise UserError(message) from None
            except OSError as error:
                raise UserError(f"out_dir={self.path} can't be written: {error.strerror}.") from error
            yield lease

    @property
    def state(self) -> dict[str, Any]:
        """`run.json`. All that it holds can be done without, so a damaged one counts as empty."""
        return _read(self._marker) or {}

    def note(self, **changes: Any) -> None:
        _write(self._marker, {"exported_step": None} | self.state | changes)

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", folder.name) for folder in self._checkpoints.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step_{step:08d}"

    def staging(self, step: int) -> Path:
        return self._checkpoints / f".step_{step:08d}_partial"

    def progress(self) -> Progress:
        """Of the newest checkpoint in which it is readable. The weights are left to `damage`."""
        return next(filter(None, map(self._progress, reversed(self.steps()))), Progress())

    def _progress(self, step: int) -> Progress | None:
        folder = self.checkpoint(step)
        values, checksums = _read(folder / _PROGRESS), self._checksums(step) or {}
        if values is None or (_PROGRESS in checksums and mismatch(folder, {_PROGRESS: checksums[_PROGRESS]})):
            return None
        return Progress(**values) if set(values) == set(vars(Progress())) else None

    def _checksums(self, step: int) -> Checksums | None:
        files = (_read(self.checkpoint(step) / _CHECKSUMS) or {}).get("files")
        return files if isinstance(files, dict) else None

    def damage(self, step: int) -> str | None:
        """Read a whole checkpoint back, and say what is wrong with it, if anything is."""
        from nemo_kd import checkpoints

        folder = self.checkpoint(step)
        if self._progress(step) is None:
            return f"{_PROGRESS} is missing or damaged"
        if (folder / _CHECKSUMS).exists():
            checksums = self._checksums(step)
            return mismatch(folder, checksums) if checksums else f"{_CHECKSUMS} is damaged"
        try:  # release 0.1.0 took no checksums, but each of torch's chunks has a CRC
            checkpoints.open_model(folder)
            checkpoints.check_tensors(folder / "weights")
        except checkpoints.DamagedError as error:
            return error.fault
        return None

    def set_aside_if_damaged(self, step: int) -> bool:
        if damage := self.damage(step):
            aside = set_aside(self.checkpoint(step))
            log.warning("The checkpoint of step %d is damaged: %s. It is kept as %s", step, damage, aside)
        return bool(damage)

    def commit(self, progress: Progress, context: Path, checksums: Checksums) -> None:
        """Turn the weights in `staging` into a checkpoint, in one step. `checksums` are those already taken."""
        staged = self.staging(progress.step)
        shutil.copytree(context, staged / "context")
        _write(staged / _PROGRESS, dataclasses.asdict(progress))
        _write(staged / _CHECKSUMS, {"files": {**checksums, **checksums_of(staged, known=checksums)}})
        staged.rename(self.checkpoint(progress.step))

    def delete(self, steps: list[int]) -> None:
        for step in steps:
            shutil.rmtree(self.checkpoint(step).rename(self.staging(step)))

    def clear_unfinished(self) -> None:
        """Only for the job that holds the lock."""
        clear_leftovers(self.path)
        clear_partial_files(self.path)
        for folder in self._checkpoints.glob(".step_*_partial"):
            shutil.rmtree(folder, ignore_errors=True)

    def forget_metrics_after(self, step: int) -> None:
        """Those steps will be trained again. Metrics and samples up to a checkpoint are on disk before it is."""
        self._forget_samples_after(step)
        content = self.metrics.read_bytes() if self.metrics.exists() else b""
        lines = [line.rpartition(b"\0")[2] for line in content.split(b"\n")[:-1]]  # a crash may leave NUL bytes
        rows = [(at, line) for line in lines if step and (at := _step_of(line)) is not None and at <= step]
        if lost := len(set(range(1, step + 1)) - {at for at, _ in rows}):
            log.warning("%s is damaged, and lacks %d step(s). Training is not affected.", self.metrics, lost)
        if (kept := b"".join(line + b"\n" for _, line in rows)) != content or not self.metrics.exists():
            write_bytes(self.metrics, kept)

    def _forget_samples_after(self, step: int) -> None:
        kept = b"".join(sample.line() for sample in read_samples(self.samples) if step and sample.step <= step)
        if self.samples.exists() and kept != self.samples.read_bytes():
            write_bytes(self.samples, kept)


def _step_of(line: bytes) -> int | None:
    try:
        row = json.loads(line.decode())
        return int(row["step"]) if row["split"] in ("train", "val") else None
    except (ValueError, TypeError, KeyError):
        return None
