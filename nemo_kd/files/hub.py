"""Names on the Hugging Face Hub, and downloads from it."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nemo_kd.errors import TYPED_NAMES, UserError, first_line
from nemo_kd.files.atomic import is_disk_full, remember
from nemo_kd.files.text import read_object

log = logging.getLogger(__name__)

T = TypeVar("T")

_ID = re.compile(
    r"(?:hf://(?:datasets/)?)?((?:\w[\w.-]*/)?\w[\w.-]*)(?::([^@#]+))?(?:@([^#]+))?(?:#([\w./-]+))?", re.ASCII
)
COMMIT = re.compile(r"[0-9a-f]{40}")
_PAUSES = (1, 2, 4, 8, 16, 32)  # seconds before each new try, unless the Hub says how long
_LONGEST_PAUSE = 300  # the window of its rate limits
_TOO_MANY_REQUESTS = 429
CARD = "README.md"
_FILE_SUFFIXES = (".nemo", ".model", ".json", ".jinja", ".j2")


class HubId(NamedTuple):
    """`[hf://][OWNER/]NAME[@REVISION]`, or for a dataset `[hf://][OWNER/]NAME[:SUBSET][@SPLIT][#REVISION]`."""

    repository: str
    subset: str | None
    revision: str | None  # a dataset's split
    dataset_revision: str | None


def hub_id(name: str) -> HubId | None:
    """`None` if the name is that of a path, whether or not the path exists."""
    match = _ID.fullmatch(name)
    if not match or os.path.lexists(name) or name.endswith(_FILE_SUFFIXES):
        return None
    return HubId(*match.groups())


class UnreachableError(UserError):
    """The Hub didn't answer, or not without a token. The model may well exist."""


def download(name: str, patterns: Sequence[str], what: str) -> Path:
    """The folder with all the matching files of `OWNER/NAME[@REVISION]`, from the cache if the Hub is away."""
    if not (named := hub_id(name)) or named.subset or named.dataset_revision:
        raise UserError(f"The {what} {name} doesn't exist. Give a path that does, or a Hugging Face id.")
    from huggingface_hub import errors

    # The card states the licence, which an export repeats where there may be no network.
    repository, revision = _Repository(named.repository, [*patterns, CARD]), named.revision or "main"
    folder = repository.snapshot(revision)
    try:
        if not (COMMIT.fullmatch(revision) and repository.lacking(folder) == []):
            folder = with_retries(lambda: repository.fetch(revision))
    except (OSError, ValueError) as error:
        if is_disk_full(error):
            raise UserError(f"The disk that holds {_cache()} is full. Free some space, or set HF_HOME.") from error
        folder = repository.snapshot(revision)
        # What another tool has downloaded can't be checked. It is taken only where the Hub can't be asked.
        lacking, is_busy = repository.lacking(folder), _status(error) == _TOO_MANY_REQUESTS
        if not folder.is_dir() or lacking or (lacking is None and is_busy):
            is_absent = type(error) in (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
            state = (
                "doesn't exist" if not folder.is_dir() else f"lacks {lacking[0]}" if lacking else "may be incomplete"
            )
            way_out = "Check the spelling. A gated or private model needs `hf auth login`."
            raise (UserError if is_absent else UnreachableError)(
                f"The {what} {name} {state} here, and Hugging Face didn't give it: {first_line(error)} "
                + ("Run the command again later." if is_busy else way_out)
            ) from error
    TYPED_NAMES.setdefault(str(folder), name)
    return folder


class _Repository:
    """Its part of the Hub's cache, whose folders (`refs/`, `snapshots/`) are read as huggingface_hub lays them out.

    The library can't tell a whole snapshot, so each commit's list of files is kept.
    """

    def __init__(self, name: str, patterns: Sequence[str]) -> None:
        self._name, self._patterns = name, patterns
        self._folder = _cache() / f"models--{name.replace('/', '--')}"

    def snapshot(self, revision: str) -> Path:
        reference = self._folder / "refs" / revision
        return self._folder / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)

    def lacking(self, snapshot: Path) -> list[str] | None:
        """`None` if it is not known which files the commit has."""
        files = (read_object(self._listing(snapshot.name)) or {}).get("files")
        return None if files is None else [name for name in self._wanted(files) if not (snapshot / name).is_file()]

    def fetch(self, revision: str) -> Path:
        from huggingface_hub import hf_hub_download, model_info

        commit, files = revision, (read_object(self._listing(revision)) or {}).get("files")
        if files is None:
            found = model_info(self._name, revision=revision, timeout=30)
            commit, files = str(found.sha), [file.rfilename for file in found.siblings or ()]
            remember(self._listing(commit), json.dumps({"version": 1, "files": files}))

        def get(name: str) -> str:
            return hf_hub_download(self._name, name, revision=commit, cache_dir=_cache())

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(get, self._wanted(files)))
        if commit != revision:
            remember(self._folder / "refs" / revision, commit)
        return self._folder / "snapshots" / commit

    def _listing(self, commit: str) -> Path:
        return self._folder / ".nemo_kd" / f"{commit}.json"

    def _wanted(self, files: Sequence[str]) -> list[str]:
        return [name for name in files if any(fnmatchcase(name, pattern) for pattern in self._patterns)]


def with_retries(request: Callable[[], T]) -> T:
    """While the Hub answers that it is busy or at fault. Any failure to reach it is an `OSError`."""
    for pause in _PAUSES:
        try:
            return _ask(request)
        except OSError as error:
            if (status := _status(error)) != _TOO_MANY_REQUESTS and status < 500:
                raise
            told = _response(error).headers.get("Retry-After", "")
            pause = min(int(told), _LONGEST_PAUSE) if told.isdecimal() else pause
            log.info("Hugging Face answered with status %d. Trying again in %d s.", status, pause)
            time.sleep(pause)
    return _ask(request)


def _ask(request: Callable[[], T]) -> T:
    import httpx

    try:
        return request()
    except (httpx.RequestError, httpx.InvalidURL) as error:  # which huggingface_hub 1 lets through
        raise ConnectionError(str(error) or type(error).__name__) from error


def _response(error: BaseException | None) -> Any:
    while error and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _status(error: BaseException) -> int:
    return getattr(_response(error), "status_code", 0)


def downloaded(name: str) -> Path | None:
    """The folder that `download` gave for this model, if it did. Asks the Hub nothing."""
    if not (named := hub_id(name)):
        return None
    folder = _Repository(named.repository, ()).snapshot(named.revision or "main")
    return folder if folder.is_dir() else None


def source_of(folder: Path) -> tuple[str, str] | None:
    """The repository and the commit, if the folder is a snapshot in the Hub's cache."""
    match = re.search(r"models--([^/]+)/snapshots/([^/]+)$", folder.as_posix())
    return (match[1].replace("--", "/"), match[2]) if match else None


def _cache() -> Path:
    from huggingface_hub import constants

    # The library reads the variable only once, and `launch` sets it later.
    return Path(os.environ.get("HF_HUB_CACHE") or constants.HF_HUB_CACHE).expanduser().absolute()


def at_revision_of(name: str, folder: Path) -> str:
    """The id with the commit that `download` gave as `folder`. A branch may move on between two downloads."""
    return f"{name.partition('@')[0]}@{folder.name}"


def with_dataset_commit(name: str) -> str:
    """The dataset's id, with the commit that it stands for now."""
    from huggingface_hub import dataset_info

    named = hub_id(name)
    assert named
    if COMMIT.fullmatch(named.dataset_revision or ""):
        return name
    found = with_retries(lambda: dataset_info(named.repository, revision=named.dataset_revision, timeout=30))
    return f"{name.partition('#')[0]}#{found.sha}"
