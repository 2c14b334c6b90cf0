"""Hugging Face datasets, on the Hub or saved to disk. Both come down to Arrow files."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_kd.data.tokenizer import first_line
from nemo_kd.errors import UserError
from nemo_kd.portable.versions import FOR_DATASETS, check_versions

_NAME = re.compile(r"(?:hf://(?:datasets/)?)?([\w.-]+(?:/[\w.-]+)?)(?::([^@]+))?(?:@(.+))?", re.ASCII)


@dataclass(frozen=True)
class HubDataset:
    """`owner/name[:subset][@split]`."""

    name: str
    repository: str
    subset: str | None
    split: str

    @classmethod
    def parse(cls, name: str) -> "HubDataset | None":
        match = _NAME.fullmatch(name)
        return cls(name, match[1], match[2], match[3] or "train") if match else None

    @cached_property
    def dataset(self) -> Any:
        """Downloaded once into the `datasets` cache, which also serves it offline."""
        check_versions(FOR_DATASETS)
        import datasets

        try:  # before release 4, `datasets` would otherwise offer to run a dataset's script
            return datasets.load_dataset(self.repository, self.subset, split=self.split, trust_remote_code=False)
        except Exception as error:  # its errors share no base class
            raise UserError(
                f"{self.name} is no file or folder, and doesn't load as a Hugging Face dataset: {first_line(error)} "
                "Check the path, or name the dataset as owner/name:subset@split."
            ) from error

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(Path(file["filename"]) for file in self.dataset.cache_files)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def saved_dataset_files(folder: Path) -> tuple[Path, ...]:
    """The files that `save_to_disk` wrote, and not the caches that `map` leaves beside them."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if "train" not in splits and len(splits) > 1:
                raise UserError(f"{folder} has the splits {', '.join(splits)}. Name one, as in {folder / splits[0]}.")
            folder = folder / ("train" if "train" in splits else splits[0])
        state = json.loads((folder / "state.json").read_bytes())
        files = tuple(folder / file["filename"] for file in state["_data_files"])
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise UserError(f"The dataset saved in {folder} is damaged: {first_line(error)} Save it again.") from error
    for file in files:
        file.stat()  # names a missing shard
    return files
