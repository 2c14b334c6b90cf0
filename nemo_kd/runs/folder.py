"""A run's `out_dir`."""

import dataclasses
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_kd.errors import UserError
from nemo_kd.files import write_text

FORMAT = 1
_PROGRESS = "progress.json"
_OUTPUTS = ("config.yaml", "metrics.jsonl", "checkpoints", "hf", "report.html", "pruning.json")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a checkpoint stands, and the settings that brought it there."""

    step: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0
    max_steps: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


def _read(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
        version = values.pop("format")
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise UserError(f"{file} is missing or damaged. Move {file.parent} away, or choose another out_dir.") from error
    if version != FORMAT:
        raise UserError(f"{file} has format {version}, and this release reads format {FORMAT}. Upgrade nemo_kd.")
    return values


def _write(file: Path, values: dict[str, Any]) -> None:
    write_text(file, json.dumps({"format": FORMAT} | values, indent=2) + "\n")


class RunFolder:
    """Anything whose name starts with a dot is unfinished, or on its way out."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.metrics = self.path / "metrics.jsonl"
        self.hf = self.path / "hf"
        self._checkpoints = self.path / "checkpoints"
        self._marker = self.path / "run.json"

    def problems(self) -> Iterator[str]:
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            yield f"out_dir={self.path} can't be written: {existing} is not a writable folder. Choose another."
        elif not self._marker.exists() and (taken := [name for name in _OUTPUTS if (self.path / name).exists()]):
            yield f"out_dir={self.path} holds {taken[0]}, which no run wrote. Choose another, or move that away."

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases this kind of lock when its process ends, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError) as error:
                raise UserError(
                    f"Another job is running in out_dir={self.path}. Wait for it, or choose another."
                ) from error
            except OSError as error:
                raise UserError(
                    f"out_dir={self.path} can't be locked: {error.strerror}. Choose another disk."
                ) from error
            yield

    @property
    def exported_step(self) -> int | None:
        """The step that `hf/` and the report show."""
        return _read(self._marker).get("exported_step") if self._marker.exists() else None

    def mark(self, exported_step: int | None) -> None:
        _write(self._marker, {"exported_step": exported_step})

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", folder.name) for folder in self._checkpoints.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step_{step:08d}"

    def staging(self, step: int) -> Path:
        return self._checkpoints / f".step_{step:08d}_partial"

    def progress(self) -> Progress:
        """Of the newest whole checkpoint."""
        steps = self.steps()
        return Progress(**_read(self.checkpoint(steps[-1]) / _PROGRESS)) if steps else Progress()

    def commit(self, progress: Progress, context: Path) -> None:
        """Turn the weights in `staging` into a checkpoint, in one step."""
        staged = self.staging(progress.step)
        shutil.copytree(context, staged / "context")
        _write(staged / _PROGRESS, dataclasses.asdict(progress))
        staged.rename(self.checkpoint(progress.step))

    def thin_out(self, keep: int, keep_every: int | None) -> None:
        for step in self.steps()[:-keep]:
            if not keep_every or step % keep_every:
                shutil.rmtree(self.checkpoint(step).rename(self.staging(step)))

    def clear_unfinished(self) -> None:
        for folder in [*self._checkpoints.glob(".step_*_partial"), *self.path.glob(".hf.*")]:
            shutil.rmtree(folder, ignore_errors=True)

    def forget_metrics_after(self, step: int) -> None:
        """Those steps will be trained again. Rows up to a checkpoint are on disk before it is."""
        lines = (
            self.metrics.read_text(encoding="utf-8").splitlines(keepends=True) if step and self.metrics.exists() else []
        )
        write_text(
            self.metrics, "".join(line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step)
        )
