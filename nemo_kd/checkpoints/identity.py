"""Telling whether two models are the same, wherever they lie and whenever they were written."""

import copy
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from nemo_kd.architecture import Architecture
from nemo_kd.files.hashing import Stretch, digest, is_read_whole, sampled_hash

_BY_CONTENT = "content:"
STAMP_HINT = (
    "Release 0.1.0 knew a model by its path and its files' times. If it was only copied or downloaded again, add "
    "resume.allow_changes=true."
)


@dataclass(frozen=True)
class Identity:
    """Nothing is read until a hash is asked for."""

    settings: str
    weights: tuple[Stretch, ...] = ()
    stamp: str = ""
    """A hash of the files' paths and times, which is what release 0.1.0 stored in place of `fingerprint`."""

    @cached_property
    def fingerprint(self) -> str:
        """What runs and recordings store. It covers every tensor: whole in a small model, sampled in a large one."""
        return _BY_CONTENT + digest(self.settings, sampled_hash(self.weights))

    @cached_property
    def cache_key(self) -> str:
        """A sample may miss a few edited rows. So that they are never served stale, a large model's files count too."""
        if is_read_whole(self.weights):
            return self.fingerprint
        files = dict.fromkeys(stretch.path for stretch in self.weights)
        return digest(self.fingerprint, [_version(file.resolve()) for file in files])

    def cached_as(self, key: str) -> "Identity":
        """The same model, under the `cache_key` that an earlier copy of it had."""
        same = copy.copy(self)
        vars(same)["cache_key"] = key
        return same

    def derived(self, *change: object) -> "Identity":
        """That of a model which is computed from this one."""
        return Identity(digest(self.cache_key, change))


def is_stamp(stored: str) -> bool:
    return not stored.startswith(_BY_CONTENT)


def stated_settings(architecture: Architecture) -> dict[str, object]:
    """Those that differ from their defaults, so that a release with one more setting gives the same hash."""
    values = {field.name: (getattr(architecture, field.name), field.default) for field in fields(architecture)}
    return {name: value for name, (value, default) in values.items() if value != default}


def _version(file: Path) -> object:
    """The Hub's cache names each file by a hash of all its content."""
    return file.name if file.parent.name == "blobs" else (file, file.stat().st_mtime_ns)
