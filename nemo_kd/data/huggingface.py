"""Hugging Face datasets, on the Hub or saved to disk. Both come down to Arrow files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_kd.errors import UserError, first_line
from nemo_kd.files.hub import COMMIT, HubId
from nemo_kd.files.text import read_object
from nemo_kd.portable.importing import import_datasets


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
