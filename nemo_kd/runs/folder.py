"""A run's `out_dir`."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, UserError, invalid
from nemo_kd.files.atomic import clear_leftovers, clear_partial_files, write_bytes, write_text
from nemo_kd.files.hashing import Checksums, checksums_of, digest, mismatch
from nemo_kd.files.lease import HeldError, Lease
from nemo_kd.files.owned import LORA_OUTPUTS, RUN_MARKER, RUN_OUTPUTS, SCORES, files_in, is_empty, is_run
from nemo_kd.files.paths import user_path
from nemo_kd.files.privacy import EVERYONE, restrict
from nemo_kd.files.text import read_object
from nemo_kd.runs import migrate
from nemo_kd.runs.samples import read_samples

log = logging.getLogger(__name__)
_PROGRESS, _CHECKSUMS = "progress.json", "checksums.json"
_FORMATS = {RUN_MARKER: 2, _PROGRESS: 2, _CHECKSUMS: 1}


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a checkpoint stands, and the settings that brought it there."""

    step: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0
    max_steps: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    split: dict[str, Any] = field(default_factory=dict)  # the fields of the data's `Split`
    retention: dict[str, Any] = field(default_factory=dict)
    source_dtype: str | None = None  # that of the student's first weights, as torch names it
    is_last: bool = False  # a callback has ended the run here

    @property
    def lora_tokens(self) -> list[int]:
        """Those whose embedding and output rows train beside a LoRA student's adapters."""
        return self.settings.get("lora_tokens", [])


@dataclass(frozen=True)
class Fitted:
    """How a job's training ended."""

    step: int  # which is saved
    stopped_by_callback: bool
    callbacks: list[dict[str, bytes | None]]  # the attributes of the user's own, pickled


def _read(file: Path) -> tuple[int | None, dict[str, Any]]:
    """Its format, or `None` if it is missing or damaged, and its values."""
    values, latest = read_object(file) or {}, _FORMATS[file.name]
    version = values.pop("format", None)
    if isinstance(version, int) and version > latest:
        raise UserError(f"{file} has format {version}, and this release reads format {latest}. Upgrade nemo_kd.")
    return (version, values) if version in range(1, latest + 1) else (None, {})


def _write(file: Path, values: dict[str, Any]) -> None:
    write_text(file, json.dumps({"format": _FORMATS[file.name]} | values, indent=2) + "\n")


def free_name(path: Path, prefix: str) -> Path:
    names = (f"{prefix}_{path.name}{f'_{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(aside for aside in map(path.with_name, names) if not os.path.lexists(aside))


def set_aside(path: Path) -> Path:
    """Rename something damaged, so that no run reads it, and none deletes it."""
    return path.rename(free_name(path, "damaged"))


class RunFolder:
    """Anything whose name starts with a dot is unfinished, or on its way out."""

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path).absolute()
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.scores = self.path / SCORES
        self.tensorboard = self.path / "tensorboard"
        self.hf = self.path / "hf"
        self.hf_quantized = self.path / "hf_quantized"
        self.adapter, self.base = self.path / "adapter", self.path / "base"
        self._checkpoints = self.path / "checkpoints"
        self._marker = self.path / RUN_MARKER

    def outputs(self, config: RunConfig | None = None) -> list[Path]:
        has_adapters, has_scores = (bool(config.student.lora.rank), bool(config.score.function)) if config else (0, 0)
        return [
            self.path / name
            for name in (RUN_MARKER, *RUN_OUTPUTS, *LORA_OUTPUTS * has_adapters, *[SCORES] * has_scores)
        ]

    def problems(self, config: RunConfig | None = None) -> Iterator[Problem]:
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        unfit = functools.partial(invalid, "out_dir", self.path)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            yield unfit(f"can't be written: {existing} is not a writable folder. Choose another.")
        elif taken := next(filter(self._is_anothers, self.outputs(config)), None):
            is_unmarked = self.steps() and not self._marker.exists()
            way_out = (
                f"If a run did, put its {RUN_MARKER} back." if is_unmarked else "Choose another, or move that away."
            )
            yield unfit(f"holds {taken.relative_to(self.path)}, which no run wrote. {way_out}")
        elif not self.steps() and self._has_results():
            way_on = f"; student.path={self.hf} starts from its student" if self.hf.exists() else ""
            yield unfit(
                "holds a run whose checkpoints are gone, and starting over would overwrite its results. "
                f"Put them back, or choose another out_dir{way_on}."
            )

    def _is_anothers(self, output: Path) -> bool:
        if not os.path.lexists(output):
            return False
        ours = [RUN_MARKER, *self.state["written"]] if is_run(self.path) else []
        # An empty folder may be a mount point.
        is_waiting = output.is_dir() and is_empty(output)
        return output.relative_to(self.path).as_posix() not in ours and not is_waiting

    @property
    def answers(self) -> list[Path]:
        """The outputs that hold prompts of the user's, with the models' answers."""
        return list(filter(Path.exists, [self.samples, *[self.scores] * (SCORES in self.state["written"])]))

    def restrict_answers(self, mode: int) -> None:
        """The data may have been closed since they were written."""
        for path in (*self.answers, self.tensorboard, self.path / "report.html") if self.answers else ():
            restrict(path, mode)

    def claim(self, *names: str) -> None:
        """Call it before writing these for the first time."""
        for name in (name for name in names if self._is_anothers(self.path / name)):
            raise UserError(f"{self.path / name} has appeared, and no run wrote it. Move it away, and run again.")
        if not set(names) <= set(written := self.state["written"]):
            self.note(written=sorted({*written, *names}))

    def write(self, name: str, text: str, mode: int = EVERYONE) -> None:
        self.claim(name)
        write_text(self.path / name, text, mode)

    def _has_results(self) -> bool:
        """An unfinished run whose checkpoints were all found damaged may start over: nothing of it is deleted."""
        lost_them = self.state.get("has_saved") and not any(self._checkpoints.glob("damaged_*"))
        return bool((self.hf / "config.json").exists() or self.state.get("exported_step") or lost_them)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Lease]:
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lease = stack.enter_context(Lease(self.path / ".lease", wait=False))
            except HeldError:
                message = f"Another job is running in out_dir={self.path}. Wait for it, or choose another."
                raise UserError(message) from None
            except OSError as error:
                raise UserError(f"out_dir={self.path} can't be written: {error.strerror}.") from error
            yield lease

    @property
    def state(self) -> dict[str, Any]:
        """`run.json`. All that it holds can be done without, or found out again if it is damaged."""
        if not self._marker.exists():
            return {"id": uuid.uuid4().hex, "written": []}
        version, values = _read(self._marker)
        if version == _FORMATS[RUN_MARKER] and values.pop("check", None) == digest(values):
            return values
        return migrate.run_state(self.path, values if version == 1 else {})

    def note(self, **changes: Any) -> None:
        values = {"exported_step": None} | self.state | changes
        _write(self._marker, values | {"check": digest(values)})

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
        (version, values), checksums = _read(folder / _PROGRESS), self._checksums(step) or {}
        if not version or (_PROGRESS in checksums and mismatch(folder, {_PROGRESS: checksums[_PROGRESS]})):
            return None
        values = migrate.progress(values, self.state) if version == 1 else values
        return Progress(**values) if set(values) == set(vars(Progress())) else None

    def _checksums(self, step: int) -> Checksums | None:
        files = _read(self.checkpoint(step) / _CHECKSUMS)[1].get("files")
        return files if isinstance(files, dict) else None

    def retention(self, step: int) -> dict[str, Any]:
        return (self._progress(step) or Progress()).retention

    def holds_other_files(self, step: int) -> bool:
        """Than the ones that it was saved with."""
        found, saved = files_in(self.checkpoint(step)), self._checksums(step)
        if saved is None:
            return not all(name.startswith(("weights/", "context/")) or name in _FORMATS for name in found)
        return not set(found) <= {*saved, _CHECKSUMS}

    def damage(self, step: int) -> str | None:
        """Read a whole checkpoint back, and say what is wrong with it, if anything is."""
        folder = self.checkpoint(step)
        if self._progress(step) is None:
            return f"{_PROGRESS} is missing or damaged"
        if (folder / _CHECKSUMS).exists():
            checksums = self._checksums(step)
            return mismatch(folder, checksums) if checksums else f"{_CHECKSUMS} is damaged"
        return migrate.damage(folder)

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
        for file in self.scores.glob(f"step_{'[0-9]' * 8}.json") if self.scores in self.answers else ():
            if not step or int(file.stem.removeprefix("step_")) > step:
                file.unlink()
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
