"""Which files this package wrote, and putting new ones into a folder without harm to any other."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nemo_kd.errors import UserError
from nemo_kd.files.atomic import beside, check_still_ours, clear_leftovers, flushed, is_disk_full, sole_writer, staging
from nemo_kd.files.lease import HeldError
from nemo_kd.files.text import read_object

RUN_MARKER, RECORDING_MARKER, CACHE_MARKER = "run.json", "recording.json", ".seal"
RUN_OUTPUTS = (
    *("config.yaml", "metrics.jsonl", "samples.jsonl", "report.html", "pruning.json", "logs/rank_0.log"),
    *("checkpoints", "hf", "hf_quantized"),
)
LORA_OUTPUTS, SCORES = ("adapter", "base"), "scores"
_SET_ASIDE = ("damaged_", "earlier_hf", "earlier_adapter", "earlier_base")

_WITHIN, _NEW, _OLD = "nemo_kd.files", ".nemo_kd.new", ".nemo_kd.old"  # in a folder, while its files are exchanged
# A reader takes a folder for whole if it has one of these, so they come last and go first.
_TELLING = ("config.json", "adapter_config.json", "latest_checkpointed_iteration.txt", ".metadata", RECORDING_MARKER)


def is_run(folder: Path) -> bool:
    """Whether its `run.json` is one of ours. A damaged one is known by what lies beside it."""
    if not (folder / RUN_MARKER).is_file():
        return False
    state = read_object(folder / RUN_MARKER) or {}
    if isinstance(state.get("format"), int) and "exported_step" in state:
        return True
    config = folder / "config.yaml"
    has_begun = (folder / "logs/rank_0.log").exists() and config.is_file() and b"\nbalancer:" in config.read_bytes()
    return has_begun or any(folder.glob("checkpoints/step_*/progress.json"))


def is_output(path: Path) -> bool:
    """Whether it is a part of a run, a recording or an entry of the cache, which a search for data passes over."""
    if path.match("logs/*.log"):
        return is_run(path.parents[1])
    if path.name in (RUN_MARKER, "tensorboard", "wandb", *RUN_OUTPUTS) or path.name.startswith(_SET_ASIDE):
        return is_run(path.parent)
    if path.name in LORA_OUTPUTS:
        return is_run(path.parent) and any(path.glob("*.safetensors"))
    if path.name == SCORES and is_run(path.parent):
        return any(path.glob("step_*.json"))
    if (path / RECORDING_MARKER).is_file():
        return "shard_size" in (read_object(path / RECORDING_MARKER) or {})
    return (path / CACHE_MARKER).is_file()


def lies_in(path: Path, folder: Path) -> bool:
    """Also if it is that folder, and through any link."""
    return path.resolve().is_relative_to(folder.resolve())


def files_in(folder: Path) -> list[str]:
    """By their paths within it. A link counts as a file, wherever it leads."""
    return sorted(
        Path(parent, name).relative_to(folder).as_posix()
        for parent, folders, files in os.walk(folder)
        for name in (*files, *(name for name in folders if Path(parent, name).is_symlink()))
    )


def is_empty(folder: Path) -> bool:
    """Also if it doesn't exist yet, or is the root of a new file system."""
    names = (path.name for path in folder.iterdir()) if folder.is_dir() else ()
    return all(name == "lost+found" or name.startswith(".nemo_kd.") for name in names)


@dataclass
class Incoming:
    folder: Path
    """For the new files."""
    replaces: Collection[str] = ()
    """The destination's files that go. All its others stay."""


@contextlib.contextmanager
def incoming(destination: Path) -> Iterator[Incoming]:
    """New files for a folder. They arrive together if the block succeeds, and none displaces a file that stays.

    A new folder appears in one step. One that exists is filled from within, as it may be a mount point or a link.
    """
    if os.path.lexists(destination) and not destination.is_dir():
        raise UserError(f"{destination} is not a folder. Choose another destination.")
    clear_leftovers(destination.parent)
    is_within = destination.is_dir() and not beside(destination, "lease").exists()
    name = destination / _WITHIN if is_within else destination
    try:
        with sole_writer(name, "Choose another destination.", wait=False) as lease, staging(name, lease) as staged:
            settle(destination)
            with flushed(staged):
                yield (new := Incoming(staged))
            check_still_ours(destination, lease)
            _move_in(new, destination)
    except HeldError:
        raise UserError(f"Another command is writing {destination}. Choose another destination.") from None
    except Exception as error:
        if isinstance(error, UserError) or not (is_disk_full(error) or isinstance(error, OSError)):
            raise
        cause = (
            "The disk that holds it is full. Free some space, or" if is_disk_full(error) else f"{error}. Mend that, or"
        )
        raise UserError(f"Can't write {destination}, and nothing of it was kept. {cause} write elsewhere.") from error


def final_place(folder: Path) -> Path:
    """Where the files of an `Incoming.folder` will lie. Any other folder is its own."""
    name = folder.name.removeprefix(".").removesuffix(".partial") if folder.match(".*.partial") else folder.name
    return folder.parent if name == _WITHIN else folder.with_name(name)


def _move_in(new: Incoming, destination: Path) -> None:
    if not destination.exists():
        new.folder.rename(destination)
        return
    for name in files_in(new.folder):
        blocking = (each for each in Path(name).parents if not (destination / each).is_dir())
        for taken in (each for each in (Path(name), *blocking) if os.path.lexists(destination / each)):
            if taken.as_posix() not in new.replaces:
                raise UserError(
                    f"{destination / taken} is in the way, and is not this command's to replace. Move it away, or "
                    "choose another destination."
                )
    try:
        _move(reversed(_telling_last(new.replaces)), destination, destination / _OLD)
        new.folder.rename(destination / _NEW)
    finally:
        settle(destination)


def settle(destination: Path) -> None:
    """End an exchange, also one that was killed. It goes ahead once the old files are all out, and is undone before."""
    new, old = destination / _NEW, destination / _OLD
    if new.is_dir():
        shutil.rmtree(old, ignore_errors=True)
    for hidden in (new, old):
        if hidden.is_dir() and not hidden.is_symlink():
            free = [name for name in files_in(hidden) if not os.path.lexists(destination / name)]
            _move(_telling_last(free), hidden, destination)
            shutil.rmtree(hidden, ignore_errors=True)


def _telling_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: Path(name).name in _TELLING)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        os.renames(source / name, target / name)
