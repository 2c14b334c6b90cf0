"""Names on the Hugging Face Hub, and downloads from it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nemo_kd.errors import TYPED_NAMES, UserError, first_line

_ID = re.compile(r"(?:hf://(?:datasets/)?)?((?:\w[\w.-]*/)?\w[\w.-]*)(?::([^@]+))?(?:@(.+))?", re.ASCII)
CARD = "README.md"
_FILE_SUFFIXES = (".nemo", ".model", ".json", ".jinja", ".j2")


class HubId(NamedTuple):
    """`[hf://][OWNER/]NAME[:SUBSET][@REVISION]`. Only a dataset has a subset, and names its split after the `@`."""

    repository: str
    subset: str | None
    revision: str | None


def hub_id(name: str) -> HubId | None:
    """`None` if the name is that of a path, whether or not the path exists."""
    match = _ID.fullmatch(name)
    if not match or os.path.lexists(name) or name.endswith(_FILE_SUFFIXES):
        return None
    return HubId(*match.groups())


class UnreachableError(UserError):
    """The Hub didn't answer, or not without a token. The model may well exist."""


def download(name: str, patterns: Sequence[str], what: str) -> Path:
    """The folder with the matching files of `OWNER/NAME` or `OWNER/NAME@REVISION`, from the cache when offline."""
    if not (named := hub_id(name)) or named.subset:
        raise UserError(f"The {what} {name} doesn't exist. Give a path that does, or a Hugging Face id.")
    from huggingface_hub import errors, snapshot_download, utils

    class Bar(utils.tqdm):
        """Shows only once a download has taken a while, and so not for files in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"desc": f"Downloading {name}", "delay": 3, "leave": False})

    repository, _, revision = named
    wanted = [*patterns, CARD]  # the card states the licence, which an export repeats where there may be no network
    try:
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=wanted, cache_dir=_cache(), tqdm_class=Bar
        )
    except (OSError, ValueError) as error:
        is_absent = type(error) in (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
        raise (UserError if is_absent else UnreachableError)(
            f"The {what} {name} doesn't exist here, and Hugging Face didn't give it: {first_line(error)} "
            "Check the spelling. A gated or private model needs `hf auth login`."
        ) from error
    TYPED_NAMES.setdefault(str(folder), name)
    return Path(folder)


def downloaded(name: str) -> Path | None:
    """The folder that `download` gave for this model, if it did. Asks the Hub nothing."""
    if not (named := hub_id(name)):
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(named.repository, "config.json", _cache(), named.revision)
    return Path(config).parent if isinstance(config, str) else None


def _cache() -> str | None:
    return os.environ.get("HF_HUB_CACHE")  # the library reads it only once, and `launch` sets it later


def at_revision_of(name: str, folder: Path) -> str:
    """The id with the commit that `download` gave as `folder`. A branch may move on between two downloads."""
    return f"{name.partition('@')[0]}@{folder.name}"
