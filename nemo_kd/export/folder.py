"""One of a run's exports. The user may add files to it and edit ours, and both outlast the next export."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from nemo_kd.files.hashing import checksums_for, checksums_of
from nemo_kd.files.owned import incoming, settle
from nemo_kd.runs import migrate
from nemo_kd.runs.folder import RunFolder, free_name

log = logging.getLogger(__name__)

Listing = dict[str, list[str]]
"""The checksums that each file of ours may have. While an export replaces another, there are two."""


def _is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def _is_json(file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, ValueError, RecursionError):
        return isinstance(json.loads(file.read_bytes()), dict)
    return False


class ExportFolder:
    def __init__(self, run: RunFolder, path: Path, config: str = "config.json") -> None:
        self._run, self.path, self._config = run, path, config
        settle(path)  # first, or the files of an exchange that was killed would pass for the user's
        self._unlisted = run.state.get("unlisted_exports", {}).get(path.name)

    @cached_property
    def _listing(self) -> Listing:
        if self._unlisted is not None:
            return migrate.export_listing(self.path, self._unlisted)
        return self._run.state.get("exports", {}).get(self.path.name, {})

    @cached_property
    def _untouched(self) -> dict[str, str]:
        found = checksums_for(self.path, self._listing)
        return {name: checksum for name, checksum in found.items() if checksum in self._listing[name]}

    def is_whole(self) -> bool:
        """If its weights or one of its JSON files are damaged, its files are moved aside."""
        weights = list(filter(_is_weights, self._listing))
        if not weights or not any((self.path / name).exists() for name in (*self._untouched, *weights)):
            return False
        wrong = [name for name in weights if name not in self._untouched]
        changed = {self._config, *(name for name in self._listing if (self.path / name).exists())} - {*self._untouched}
        wrong += [name for name in sorted(changed) if name.endswith(".json") and not _is_json(self.path / name)]
        if wrong:
            aside = free_name(self.path, "damaged")
            for name in (name for name in {*self._untouched, *wrong} if (self.path / name).exists()):
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.path / name, aside / name)  # the export may be on another disk
            self._untouched = {}
            log.warning("The export's %s is not as it was written. The export is kept as %s", wrong[0], aside)
        return not wrong

    @contextlib.contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yields a folder for the new files."""
        with incoming(self.path) as new:
            yield new.folder
            fresh, new.replaces = checksums_of(new.folder), list(self._untouched)
            edited = {name for name in self._listing.keys() - self._untouched.keys() if (self.path / name).exists()}
            if self._unlisted is not None:
                edited |= {name for name in fresh.keys() - self._listing.keys() if (self.path / name).exists()}
                self._copy_what_may_be_edited(fresh)
            for name in sorted(edited & fresh.keys(), reverse=True):
                self._give_way(new.folder, name, fresh, edited)
            listing = {name: self._listing.get(name, []) for name in edited} | {name: [fresh[name]] for name in fresh}
            self._note(
                {name: [*self._listing.get(name, ()), *listing.get(name, ())] for name in self._listing | listing}
            )
        self._note(listing)
        with contextlib.suppress(OSError):
            self.path.rmdir()  # if nothing is left in it

    def _give_way(self, staged: Path, name: str, fresh: dict[str, str], edited: set[str]) -> None:
        """To the user's version of a file. Ours goes beside it, if it has changed since they began with it."""
        if (checksum := fresh.pop(name)) in self._listing.get(name, ()):
            (staged / name).unlink()
            return
        other = f"{name}.new"
        while other in edited:
            other += ".new"
        (staged / name).rename(staged / other)
        fresh[other] = checksum
        log.warning(
            "Your %s stays as it is. The one for this export is %s beside it.", self.path / name, Path(other).name
        )

    def _copy_what_may_be_edited(self, fresh: dict[str, str]) -> None:
        differing = (name for name, checksum in self._untouched.items() if fresh.get(name) != checksum)
        if names := [name for name in differing if not _is_weights(name)]:
            migrate.copy_before_replacing(self.path, names, copies := free_name(self.path, "earlier"))
            log.info("The files of %s that this export replaces, other than weights, are kept in %s", self.path, copies)

    def _note(self, listing: Listing) -> None:
        state, name = self._run.state, self.path.name
        unlisted = {other: weights for other, weights in state.get("unlisted_exports", {}).items() if other != name}
        self._run.note(
            exports=state.get("exports", {}) | {name: listing},
            unlisted_exports=unlisted,
            written=sorted({*state["written"], name}),
        )
