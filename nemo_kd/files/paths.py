"""Paths as users type them."""

import os
from pathlib import Path

from nemo_kd.errors import UserError


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for a file that is called `~draft`)
    if str(path).startswith("~") and not os.path.lexists(path.parts[0]):
        raise UserError(f"{name}: there is no user or home folder {path.parts[0]}. Check the path.")
    return path
