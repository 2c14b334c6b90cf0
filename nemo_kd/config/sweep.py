"""Which numbered folder each job of a sweep has. A job is known by its settings, and not by its place in the list."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_kd.config.executor import ExecutorConfig
from nemo_kd.config.keys import validate, values_of
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError
from nemo_kd.files.atomic import write_text
from nemo_kd.files.hashing import digest
from nemo_kd.files.owned import is_run
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_object, read_yaml

_INDEX, _VERSION = ".sweep.json", 1

ValueHashes = dict[str, list[str]]
"""Hashes of each key's value, as it was typed and with absolute paths. The values themselves may be private."""


@dataclass
class _SweepIndex:
    jobs: dict[str, ValueHashes]  # by their folders' names
    swept: set[str]  # the keys that have ever varied

    @classmethod
    def of(cls, folder: Path) -> "_SweepIndex":
        """A run that the index lacks is known by its own config."""
        stored = read_object(folder / _INDEX) or {}
        if stored.get("version", _VERSION) != _VERSION:
            raise UserError(f"{folder / _INDEX} is from a newer release. Upgrade nemo_kd.")
        jobs = stored.get("jobs", {})
        others = {
            run.name: _hashes(_as_typed(run))
            for run in folder.glob("[0-9]*")
            if run.name.isdecimal() and run.name not in jobs and is_run(run) and (run / "config.yaml").is_file()
        }
        return cls(jobs | others, {*stored.get("swept", ()), *_varying(others.values())})


def numbered(configs: Sequence[RunConfig]) -> list[str | None]:
    """Each job's `out_dir`, below the one that it was given."""
    settings, index_of = list(map(_hashes, configs)), functools.cache(_SweepIndex.of)
    taken: list[str | None] = []
    varying = _varying(settings)
    for config, own in zip(configs, settings, strict=True):
        if not config.out_dir:
            taken.append(None)
            continue
        if not (folder := _seen_from_here(config, config.out_dir)):
            taken.append(str(Path(config.out_dir, digest({key: own[key][0] for key in varying})[:8])))
            continue
        index = index_of(folder)
        same = (name for name, other in index.jobs.items() if not _varying([own, other]) & (index.swept | varying))
        new = (name for name in map(str, itertools.count()) if name not in index.jobs)
        paths = (str(Path(config.out_dir, name)) for name in itertools.chain(same, new))
        taken.append(next(path for path in paths if path not in taken))
    return taken


def remember(configs: Sequence[RunConfig]) -> None:
    """Call it before the `numbered` jobs start, or are queued."""
    settings, indexes = list(map(_hashes, configs)), dict[Path, _SweepIndex]()
    for config, own in zip(configs, settings, strict=True):
        if run := _seen_from_here(config, config.out_dir or ""):
            index = indexes[run.parent] = indexes.get(run.parent) or _SweepIndex.of(run.parent)
            index.jobs[run.name] = own
    for folder, index in indexes.items():
        swept = sorted(index.swept | _varying(settings))
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / _INDEX, json.dumps({"version": _VERSION, "swept": swept, "jobs": index.jobs}))


def _seen_from_here(config: RunConfig, path: str) -> Path | None:
    executor = getattr(config, "executor", ExecutorConfig())
    return None if executor.ssh_host else user_path(executor.on_host(path))


def _hashes(config: RunConfig) -> ValueHashes:
    forms = (values_of(config), values_of(config.with_absolute_paths()))
    keys = (key for key in values_of(RunConfig()) if key not in ("out_dir", "cache_dir", "dry_run"))
    return {key: [digest(form[key]) for form in forms] for key in keys}


def _as_typed(run: Path) -> RunConfig:
    """Without the commits that `launch` adds to names on the Hub."""
    config, _ = validate(RunConfig, read_yaml(run / "config.yaml"))
    return config.with_paths(lambda _, name: re.sub(r"@[0-9a-f]{40}$", "", name))


def _varying(settings: Iterable[ValueHashes]) -> set[str]:
    first, *rest = list(settings) or [{}]
    return {key for other in rest for key in first.keys() & other.keys() if not {*first[key]} & {*other[key]}}
