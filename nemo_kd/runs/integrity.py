"""Checksums of the folders that a run writes, taken as they are written and compared before they are trusted."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from nemo_kd.files.hashing import file_hashes

Checksums = Mapping[str, str]
"""Each file's XXH3-128, by its path within the folder."""


def checksums_of(folder: Path, pattern: str = "**/*", *, known: Collection[str] = ()) -> dict[str, str]:
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.glob(pattern)) if path.is_file())
    new = [name for name in names if name not in known]
    return dict(zip(new, file_hashes([folder / name for name in new]), strict=True))


def mismatch(folder: Path, checksums: Checksums) -> str | None:
    """What is wrong with the folder, if anything is. An `OSError` says nothing of its files, and is left to rise."""
    if missing := [name for name in checksums if not (folder / name).is_file()]:
        return f"{missing[0]} is missing"
    found = file_hashes([folder / name for name in checksums])
    wrong = [name for name, checksum in zip(checksums, found, strict=True) if checksums[name] != checksum]
    return f"{wrong[0]} fails its checksum" if wrong else None


def read_object(file: Path) -> dict | None:
    """A JSON object, or `None` if the file is missing or holds none."""
    try:
        values = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return values if isinstance(values, dict) else None
