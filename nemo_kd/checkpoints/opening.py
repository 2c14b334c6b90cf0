"""From any name of a model to a Model."""

import importlib
import logging
import os
import pkgutil
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

from nemo_kd.architecture.settings import Settings, resolve
from nemo_kd.architecture.tensors import EMBEDDING
from nemo_kd.checkpoints.assemble import Found, assemble
from nemo_kd.checkpoints.formats import hf, megatron
from nemo_kd.checkpoints.formats.hf_weights import weights_file
from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.quantizers import as_quantized
from nemo_kd.config.formats import FORMATS
from nemo_kd.data.tokenizer import count_tokens, has_tokenizer, tokenizer_folder
from nemo_kd.errors import UserError
from nemo_kd.files.cache import default_cache_dir
from nemo_kd.files.owned import files_in
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_object

logger = logging.getLogger(__name__)

_PACKAGE = "nemo_kd.checkpoints.formats"
_READERS = {name: importlib.import_module(f"{_PACKAGE}.{entry.reader}") for name, entry in FORMATS.items()}
_INNER_FOLDERS = ("weights", "context", "nemo_tokenizer", "artifacts", "model_weights", "mp_rank_*", "tp_rank_*")


def open_model(
    name: str | Path,
    *,
    tokenizer: str | Path | None = None,
    vocab_size: int | None = None,
    cache_dir: Path | None = None,
) -> Model:
    """Open a model from its headers, and refuse it if a tensor is missing, extra, cut off or of the wrong shape.

    `tokenizer` replaces the model's own. `vocab_size` tells the real rows from padding, where neither the checkpoint
    nor a tokenizer does. `cache_dir` receives what has to be unpacked or rewritten.
    """
    cache_dir = cache_dir or default_cache_dir()
    try:
        reader, location = _locate(_as_path(str(name)))
        found: Found = reader.read(location, cache_dir)
    except OSError as error:
        raise UserError(f"Can't read {error.filename or name}: {error.strerror or error}.") from error
    tokenizer_dir = (
        tokenizer_folder(tokenizer, cache_dir) if tokenizer else _own_tokenizer(found.tokenizer, found.path, cache_dir)
    )
    shapes = found.shapes()
    rows = next(iter(shapes.get(EMBEDDING, ())), 0)
    tokens = None
    if tokenizer_dir and (tokenizer or "vocab_size" not in found.settings):
        tokens = count_tokens(tokenizer_dir)
    for count, source in ((tokens, f"The tokenizer {tokenizer or tokenizer_dir}"), (vocab_size, "--true-vocab-size")):
        if count and count > rows > 0:
            raise UserError(f"{source} has {count:,} tokens, and the embedding of {name} only {rows:,} rows.")
    if size := vocab_size or max(found.settings.get("vocab_size", 0), tokens or 0):
        found.settings["vocab_size"] = size
    return as_quantized(assemble(found, resolve(found.settings, shapes, found.path), tokenizer_dir, cache_dir))


def find_hf_folder(
    name: str, tokenizer: str | None, cache_dir: Path, check: Callable[[Settings], object]
) -> tuple[Path, Path | None]:
    """A model that has a `config.json`, and its tokenizer. `check` sees that config before weights are downloaded."""
    reader, folder = _locate(_as_path(name, check))
    if not (context := folder if reader is hf else folder / "context").joinpath("config.json").is_file():
        raise UserError(f"{folder} is no Hugging Face model, which transformers needs. Leave its backend at auto.")
    own = context if has_tokenizer(context) else None
    return folder, tokenizer_folder(tokenizer, cache_dir) if tokenizer else _own_tokenizer(own, folder, cache_dir)


def write_model(model: Model, folder: Path, format_name: str) -> None:
    """Into a folder that is new or empty."""
    pkgutil.resolve_name(f"{_PACKAGE}.{FORMATS[format_name].writer}")(model, folder)


def checkpoint_files(folder: Path) -> list[str]:
    """Those of the folder's files that make up the checkpoint in it. Empty if it is none."""
    for reader in _READERS.values():
        if located := reader.locate(folder):
            inner = located.relative_to(folder)  # Megatron-LM's current iteration
            patterns = [(parent / pattern).as_posix() for parent in (Path(), inner) for pattern in reader.FILES]
            is_model = reader is not hf or weights_file(folder)  # any program may have a config.json
            names = files_in(folder) if is_model else []
            return [name for name in names if any(_matches(name, pattern) for pattern in patterns)]
    return []


def _matches(name: str, pattern: str) -> bool:
    """A `*` stands for a part of one name."""
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _own_tokenizer(named: Path | str | None, model: Path, cache_dir: Path) -> Path | None:
    try:
        return tokenizer_folder(named, cache_dir) if named else None
    except UserError as error:  # the weights are of use without it
        logger.warning(f"{model} is opened without the tokenizer that it names. {error}")
        return None


def _as_path(name: str, check: Callable[[Settings], object] | None = None) -> Path:
    scheme, _, rest = name.partition("://") if name.startswith(("hf://", "nemo://")) else ("", "", name)
    if not rest.strip():
        raise UserError("The model's name is empty. Give a path or a Hugging Face id.")
    if (path := user_path(rest)).exists():
        return Path(os.path.abspath(path))  # noqa: PTH100  resolving would follow a hub snapshot's links to its blobs
    if scheme != "nemo":
        return hf.download(rest, check)
    home = user_path(os.environ.get("NEMO_HOME", "~/.cache/nemo"))
    path = Path(os.environ.get("NEMO_MODELS_CACHE", home / "models")) / rest
    if not path.exists():
        raise UserError(f"{name} means {path}, which doesn't exist. Set NEMO_MODELS_CACHE, or use hf://{rest}.")
    return path


def _locate(path: Path) -> tuple[ModuleType, Path]:
    """Look at the path, then at the checkpoint that it is a part of, then at those that it holds."""
    candidates = [path]
    while candidates[-1].is_file() or any(candidates[-1].match(pattern) for pattern in _INNER_FOLDERS):
        candidates.append(candidates[-1].parent)
    if path.is_dir():
        if isinstance(best := (read_object(path / "run.json") or {}).get("best_step"), int):
            candidates += path.glob(f"checkpoints/step_{best:08d}")
        for pattern in ("checkpoints/step_*", "step_*", "iter_*", "release", "hf"):
            candidates += sorted((inner for inner in path.glob(pattern) if inner.is_dir()), reverse=True)[:1]
        if len(archives := list(path.glob("*.nemo"))) == 1:
            candidates += archives
    for candidate in candidates:
        hf.refuse_adapter(candidate)
        for reader in _READERS.values():
            if location := reader.locate(candidate):
                return reader, location
    if (path / ".metadata").is_file():  # NeMo's weights without the rest
        return megatron, path
    if (path / "config.yaml").is_file():
        raise UserError(f"The run in {path} has saved no checkpoint yet.")
    expected = ", ".join(f"{reader.LOOKS_LIKE} ({FORMATS[name].title})" for name, reader in _READERS.items())
    raise UserError(f"{path} is not a checkpoint. Expected {expected}, or the out_dir of a run.")
