"""Telling whether two models are the same, wherever they lie and whenever they were written."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import xxhash

from nemo_kd.architecture import Architecture
from nemo_kd.checkpoints.storage.stored import Span
from nemo_kd.files.hashing import Stretch, checksum, content_hash, digest

_BY_CONTENT = "content:"
_SAMPLE_BYTES, _SAMPLE_BLOCK = 2**30, 2**16
STAMP_HINT = (
    "An early release knew this model by its path and its files' times. If it was only copied or downloaded again, "
    "add resume.allow_changes=true."
)


@dataclass(frozen=True)
class Identity:
    """Nothing is read until a hash is asked for."""

    settings: str
    weights: tuple[Stretch, ...] = ()
    memory: Path | None = None
    """Where the hash of the weights is remembered."""
    files: tuple[Span, ...] = ()
    """Those that hold the weights."""

    @cached_property
    def fingerprint(self) -> str:
        """What runs, recordings and the cache know it by. It covers every byte of every tensor."""
        return _BY_CONTENT + digest(self.settings, content_hash(self.weights, self.memory))

    @cached_property
    def sampled_fingerprint(self) -> str:
        """What release 0.1.0 stored for a model of over 1 GiB: a hash of evenly spaced blocks of each tensor."""
        if (share := _SAMPLE_BYTES / max(sum(stretch.size for stretch in self.weights), 1)) >= 1:
            return self.fingerprint
        checksums = "".join(checksum(_sample(stretch, share)) for stretch in self.weights)
        return _BY_CONTENT + digest(self.settings, xxhash.xxh3_128_hexdigest(checksums.encode()))

    def matches(self, stored: str) -> bool:
        return stored == self.fingerprint or stored == self.sampled_fingerprint

    def derived(self, *change: object) -> "Identity":
        """That of a model which is computed from this one."""
        return Identity(digest(self.fingerprint, change))


def _sample(stretch: Stretch, share: float) -> list[Stretch]:
    path, start, size = stretch
    if (count := max(int(size * share) // _SAMPLE_BLOCK, 2)) * _SAMPLE_BLOCK >= size:
        return [stretch]
    return [Stretch(path, start + (size - _SAMPLE_BLOCK) * at // (count - 1), _SAMPLE_BLOCK) for at in range(count)]


def is_stamp(stored: str) -> bool:
    return not stored.startswith(_BY_CONTENT)


def stated_settings(architecture: Architecture) -> dict[str, object]:
    """Those that differ from their defaults, so that a release with one more setting gives the same hash."""
    values = {field.name: (getattr(architecture, field.name), field.default) for field in fields(architecture)}
    return {name: value for name, (value, default) in values.items() if value != default}
