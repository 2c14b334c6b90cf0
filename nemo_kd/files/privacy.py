"""Keeping a copy of the user's text no more readable than the text was."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

EVERYONE, GROUP, OWNER = 0o777, 0o770, 0o700
"""The most permissions that a copy may have. The umask narrows them further."""


def allowed_mode(sources: Iterable[Path], destination: Path) -> int:
    """For a copy of these files at `destination`. A closed folder above both guards the copy as it does them."""
    destination, files = destination.resolve(), {source.resolve() for source in sources}
    above = [destination, *destination.parents]
    home = next(filter(Path.exists, above)).stat()
    group = home.st_gid if home.st_mode & stat.S_ISGID else os.getegid()
    folders = {folder for file in files for folder in file.parents} - set(above)
    return min((_readers(path, group) for path in files | folders), default=EVERYONE)


def _readers(path: Path, group: int) -> int:
    status = path.stat()
    right = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    if not status.st_mode & right << 3:
        return OWNER
    if status.st_mode & right:
        return EVERYONE
    return GROUP if status.st_gid == group and not _has_access_list(path) else OWNER


def _has_access_list(path: Path) -> bool:
    """Then its bits for the group only bound the rights of those on the list."""
    with contextlib.suppress(OSError, AttributeError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def restrict(path: Path, mode: int) -> None:
    """Take from a file, or a folder and all in it, the permissions that `mode` lacks."""
    for each in (path, *path.rglob("*")) if mode != EVERYONE else ():
        with contextlib.suppress(FileNotFoundError, PermissionError):  # only its owner can
            if not each.is_symlink() and (present := stat.S_IMODE(each.stat().st_mode)) & EVERYONE & ~mode:
                each.chmod(present & (mode | ~EVERYONE))


def is_on_screen() -> bool:
    """Whether messages go to a terminal or a notebook, and not into a log."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
