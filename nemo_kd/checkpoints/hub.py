"""Downloads from the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from nemo_kd.errors import UserError

_ID = re.compile(r"([A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*(@[\w./-]+)?", re.ASCII)


def download(name: str, patterns: Sequence[str], what: str) -> Path:
    """The folder with the matching files of `OWNER/NAME` or `OWNER/NAME@REVISION`, from the cache when offline."""
    if not _ID.fullmatch(name) or name.endswith((".nemo", ".model", ".json")):
        raise UserError(f"The {what} {name} doesn't exist. Give a path that does, or a Hugging Face id.")
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"The {what} {name} doesn't exist here, and Hugging Face didn't give it ({reason}). "
            "Check the spelling. A gated or private model needs `hf auth login`."
        ) from error
