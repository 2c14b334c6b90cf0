"""What each entry of `data.path` stands for: files, a Hugging Face dataset, or Megatron's indexed pairs."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_kd.config.data import DataConfig, weighted_paths
from nemo_kd.data.notices import plural
from nemo_kd.data.sources.decoding import OnBytes, arrow_rows
from nemo_kd.data.sources.readers import READERS, PlacedRow, data_suffix
from nemo_kd.errors import Problem, UserError, collecting, did_you_mean, first_line
from nemo_kd.files.hub import COMMIT, HubId, hub_id
from nemo_kd.files.owned import is_output
from nemo_kd.files.text import read_object
from nemo_kd.portable.startup import import_datasets

_INDEXED = (".bin", ".idx")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class HubDataset:
    name: str
    id: HubId

    @property
    def split(self) -> str:
        return self.id.revision or "train"

    @cached_property
    def dataset(self) -> Any:
        """Downloaded once into the `datasets` cache, which also serves it offline."""
        datasets, revision = import_datasets(), self.id.dataset_revision
        try:  # before release 4, `datasets` would otherwise offer to run a dataset's script
            dataset = datasets.load_dataset(
                self.id.repository, self.id.subset, split=self.split, revision=revision, trust_remote_code=False
            )
        except Exception as error:  # its errors share no base class
            raise UserError(
                f"{self.name} is no file or folder, and doesn't load as a Hugging Face dataset: {first_line(error)} "
                "Check the path, or name the dataset as owner/name:subset@split#revision."
            ) from error
        # Where the Hub can't be asked, the library takes the commit that it used last, whichever was asked for.
        found = {Path(file["filename"]).parent.name for file in dataset.cache_files}
        if revision and COMMIT.fullmatch(revision) and any(map(COMMIT.fullmatch, found - {revision})):
            raise UserError(
                f"{self.name}: the Hub can't be reached, and the cache gives another commit. Try again later."
            )
        return dataset

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(Path(file["filename"]) for file in self.dataset.cache_files)

    def rows(self, progress: OnBytes) -> Iterator[PlacedRow]:
        size = sum(path.stat().st_size for path in self.paths)
        for row in arrow_rows(self.name, self.dataset.with_format("arrow").iter(256)):
            progress(size // len(self.dataset))
            yield row


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def saved_dataset_files(folder: Path) -> tuple[Path, ...]:
    """The files that `save_to_disk` wrote, and not the caches that `map` leaves beside them."""
    if splits := (read_object(folder / "dataset_dict.json") or {}).get("splits"):  # the others may be empty or gone
        if "train" not in splits and len(splits) > 1:
            raise UserError(f"{folder} has the splits {', '.join(splits)}. Name one, as in {folder / splits[0]}.")
        folder = folder / ("train" if "train" in splits else splits[0])
    # `load_from_disk` refuses every column type that is newer than the installed `datasets`, though Arrow reads it.
    try:
        names = [Path(file["filename"]).name for file in (read_object(folder / "state.json") or {})["_data_files"]]
    except (KeyError, TypeError):
        names = []
    if not names or (lost := next((name for name in names if not (folder / name).is_file()), None)):
        cause = f"{lost} is missing" if names else "its state.json names no file"
        raise UserError(f"The dataset saved in {folder} is empty or can't be read: {cause}. Save it again.")
    return tuple(folder / name for name in names)


@dataclass(frozen=True)
class DataFiles:
    name: str
    paths: tuple[Path, ...]
    skipped: tuple[Path, ...] = ()
    """Files in the folder that are in no known format."""


@dataclass(frozen=True)
class IndexedPair:
    name: str
    prefix: Path

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(Path(f"{self.prefix}{suffix}") for suffix in _INDEXED)


Source = DataFiles | IndexedPair | HubDataset


def skipped_files(source: Source) -> str:
    skipped = source.skipped if isinstance(source, DataFiles) else ()
    return f"{plural(len(skipped), 'file')} in no known format skipped, such as {skipped[0]}" if skipped else ""


def source_problems(config: DataConfig) -> list[Problem]:
    """Data that isn't there. Reads no rows and downloads nothing."""
    problems: list[Problem] = []
    for key, paths in config.named_paths().items():
        with collecting(problems):
            for _, name in weighted_paths(key, paths):
                with collecting(problems):
                    find_sources(key, name)
    return problems


def find_sources(key: str, name: str) -> list[Source]:
    """The sources behind one path. Only `.bin`/`.idx` pairs give more than one."""
    try:
        return _find(key, name)
    except OSError as error:
        raise UserError(f"{key}: can't read {error.filename or name}: {error.strerror}.") from error


def _find(key: str, name: str) -> list[Source]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
    if is_saved_dataset(path):
        return [DataFiles(name, saved_dataset_files(path))]
    if not path.is_file() and any(Path(f"{path}{suffix}").is_file() for suffix in _INDEXED):
        return [_pair(key, path)]
    if path.is_dir():
        found = list(_walk(path))
        _refuse_mixed_splits(key, name, [file.relative_to(path) for file in found if _is_data(file)])
        return _group(key, name, found)
    if path.is_file():
        return [_pair(key, path.with_suffix(""))] if path.suffix in _INDEXED else [DataFiles(name, (path,))]
    if path.exists():
        raise UserError(f"{key}={name} is a pipe or a device, which can't be read twice. Save it to a file.")
    if (named := hub_id(name)) and (name.startswith("hf://") or not _is_a_slip(Path(named.repository))):
        return [HubDataset(name, named)]
    if matches := _matches(path):
        found = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
        return _group(key, name, list(dict.fromkeys(found)))
    if re.search(r"[*?[]", name):
        raise UserError(f"{key}={name} matches no file. Check the pattern; `**` looks in subfolders.")
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    raise UserError(f"{key}={name} doesn't exist.{did_you_mean(path.name, neighbours) or ' Check the path.'}")


def _is_a_slip(path: Path) -> bool:
    """Whether something that could be a dataset's id is more likely a mistyped relative path."""
    return path.parent.exists() or _is_data(path)


def _is_data(path: Path) -> bool:
    return data_suffix(path) in READERS or path.suffix in _INDEXED


def _matches(pattern: Path) -> list[Path]:
    # Leading folders that exist are taken literally, brackets and all.
    root = next(parent for parent in pattern.parents if parent.is_dir()) if pattern.parents else pattern
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    paths = {match: [Path(match), *Path(match).parents][:-1] for match in found}
    outputs = {inner for inner in set().union(*paths.values()) if is_output(root / inner)}
    return sorted(root / match for match in found if outputs.isdisjoint(paths[match]))


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__", "~$")) or _NOT_DATA.fullmatch(path.name) or is_output(path):
            continue
        if is_saved_dataset(path):
            yield from saved_dataset_files(path)
        elif path.is_dir():
            yield from _walk(path, above | {real})
        else:
            yield path


def _group(key: str, name: str, found: list[Path]) -> list[Source]:
    if prefixes := dict.fromkeys(path.with_suffix("") for path in found if path.suffix in _INDEXED):
        if other := next((path for path in found if data_suffix(path) in READERS), None):
            raise UserError(
                f"{key}={name} holds both .bin/.idx files and {other.name}, which may be the same data twice. "
                "Name the ones you want, with a glob such as *.bin or a list."
            )
        return [_pair(key, prefix) for prefix in prefixes]
    known = tuple(path for path in found if _is_data(path))
    if not known:
        raise UserError(f"{key}={name} holds no data file. Their names end in {', '.join(READERS)}, or .bin and .idx.")
    for path in known:
        path.stat()  # names a link that leads nowhere
    return [DataFiles(name, known, tuple(path for path in found if not _is_data(path)))]


def _pair(key: str, prefix: Path) -> IndexedPair:
    pair = IndexedPair(str(prefix), prefix)
    for path in pair.paths:
        if not path.is_file():
            raise UserError(f"{key}: {path} doesn't exist. Megatron's data needs the .bin and the .idx side by side.")
    return pair


def _refuse_mixed_splits(key: str, name: str, files: list[Path]) -> None:
    training = [file for file in map(str, files) if _TRAINING.search(file)]
    held_out = [file for file in map(str, files) if _HELD_OUT.search(file) and not _TRAINING.search(file)]
    if training and held_out:
        raise UserError(
            f"{key}={name} holds both {training[0]} and {held_out[0]}, which look like different splits. "
            f"Choose with a glob, such as {Path(name, '**', '*train*')}, or take them all with {Path(name, '*')}."
        )
