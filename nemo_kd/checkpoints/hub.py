"""Downloads from the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nemo_kd.errors import UserError

_ID = re.compile(r"([A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*(@[\w./-]+)?", re.ASCII)


class UnreachableError(UserError):
    """The Hub didn't answer, or not without a token. The model may well exist."""


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name)) and not name.endswith((".nemo", ".model", ".json"))


def download(name: str, patterns: Sequence[str], what: str) -> Path:
    """The folder with the matching files of `OWNER/NAME` or `OWNER/NAME@REVISION`, from the cache when offline."""
    if not is_id(name):
        raise UserError(f"The {what} {name} doesn't exist. Give a path that does, or a Hugging Face id.")
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = name.partition("@")
    cache = os.environ.get("HF_HUB_CACHE")  # the library reads it only once, and `launch` sets it later
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns), cache_dir=cache)
        )
    except (OSError, ValueError) as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        is_absent = type(error) in (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
        raise (UserError if is_absent else UnreachableError)(
            f"The {what} {name} doesn't exist here, and Hugging Face didn't give it ({reason}). "
            "Check the spelling. A gated or private model needs `hf auth login`."
        ) from error


def at_revision_of(name: str, folder: Path) -> str:
    """The id with the commit that `download` gave as `folder`. A branch may move on between two downloads."""
    return f"{name.partition('@')[0]}@{folder.name}"
