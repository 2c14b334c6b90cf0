"""NeMo 1: a `.nemo` archive or the folder that it unpacks to, and the `model_config.yaml` in it."""

import itertools
import re
import shutil
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_kd.architecture.dialects import nemo1
from nemo_kd.architecture.settings import DEFAULTS, Settings
from nemo_kd.checkpoints.assemble import Found
from nemo_kd.checkpoints.distributed import FILES as DISTRIBUTED_FILES
from nemo_kd.checkpoints.distributed import read_distributed
from nemo_kd.checkpoints.model import Layout
from nemo_kd.checkpoints.per_rank import Coordinates, join_ranks, model_chunks
from nemo_kd.checkpoints.quantizers import INPUT_FACTORS
from nemo_kd.checkpoints.storage.stored import CheckpointFiles, Span, damaged
from nemo_kd.checkpoints.storage.torch_file import read_torch_file
from nemo_kd.errors import UserError, first_line
from nemo_kd.files.cache import HASHES, cached_folder
from nemo_kd.files.hashing import file_hashes
from nemo_kd.files.text import read_yaml

FILES = (
    *("model_config.yaml", "model_weights.ckpt", "[mt]p_rank_*/model_weights.ckpt"),
    *(f"model_weights/{name}" for name in DISTRIBUTED_FILES),
)
LOOKS_LIKE = "a .nemo archive or model_weights"
_RANK_FILE = re.compile(r"(?:(?:mp|tp)_rank_(\d+)(?:_pp_rank_(\d+))?/)?model_weights\.ckpt")

_CONFIG = "model_config.yaml"
_DEEPEST = 32  # OmegaConf takes a dozen frames of the stack for each level
_TOKENIZER_KEYS = ("model", "tokenizer_model", "vocab_file")
_TOKENIZER_PATHS = [(*block, "tokenizer", key) for block in ((), ("model",)) for key in _TOKENIZER_KEYS]

# NeMo built the model of a file that it saved itself with these at their defaults, and with GELU.
_NEMO_DEFAULTS = (
    *("rotary_base", "rotary_percent", "rotary_interleaved", "seq_len_interpolation_factor", "rope_scaling"),
    *("sliding_window", "layernorm_zero_centered_gamma", "moe_router_pre_softmax", "moe_router_topk"),
    "layernorm_epsilon",
)


def locate(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix == ".nemo" or path.name.endswith((".tar", ".tar.gz", ".tgz")) else None
    patterns = ("model_weights", "model_weights.ckpt", "[mt]p_rank_*/model_weights.ckpt")
    return path if any(any(path.glob(pattern)) for pattern in patterns) else None


def read(path: Path, cache_dir: Path) -> Found:
    files, folder = _open_archive(path, cache_dir) if path.is_file() else (CheckpointFiles.of(path), path)
    found = Found(format="nemo1", path=path, files=[*files.values()])
    if distributed := files.under("model_weights"):
        found.tensors, found.skipped = read_distributed(distributed)
        if read_distributed(distributed, lambda key: key.endswith(INPUT_FACTORS))[0]:
            raise UserError(f"{path} was smoothed by ModelOpt, which isn't read from NeMo 1's files. Use its source.")
    else:
        _read_ranks(files, found)
    apply_model_config(found, folder)
    return found


def _read_ranks(files: CheckpointFiles, found: Found) -> None:
    matches = filter(None, map(_RANK_FILE.fullmatch, files))
    names = {Coordinates(int(match[1] or 0), int(match[2] or 0), 0): match[0] for match in matches}
    if not names:
        raise UserError(f"{files.where} holds no model_weights. Is it a NeMo language model?")
    tp, pp, _ = (1 + max(axis) for axis in zip(*names, strict=True))
    ranks = {}
    for rank in itertools.starmap(Coordinates, itertools.product(range(tp), range(pp), [0])):
        expected = f"tp_rank_{rank.tp:02}_pp_rank_{rank.pp:03}" if pp > 1 else f"mp_rank_{rank.tp:02}"
        span = files[names.get(rank, f"{expected}/model_weights.ckpt")]
        if not isinstance(content := read_torch_file(span), dict):
            raise damaged(span, "it holds no state dict")
        if content.get("optimizer_states"):
            found.skipped = ("optimizer state",)
        ranks[rank] = model_chunks(content) or [content.get("state_dict", content)]
    found.tensors, naming = join_ranks(ranks, files.where)
    found.layout = Layout(tp=tp, pp=pp, vpp=len(ranks[Coordinates(0, 0, 0)]), names=naming)


def _open_archive(path: Path, cache_dir: Path) -> tuple[CheckpointFiles, Path]:
    """The archive's files, and a folder that holds the small ones. Weights are read in place, unless compressed."""
    whole = Span.of(path)
    compressed = whole.part(0, min(2, whole.size)).read() == b"\x1f\x8b"

    def unpack(folder: Path) -> None:
        with tarfile.open(path) as archive:
            for name, member in _members(archive, path).items():
                if (compressed or "model_weights" not in name) and (source := archive.extractfile(member)):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / name).open("wb") as target:
                        shutil.copyfileobj(source, target)

    (key,) = file_hashes([path], cache_dir / HASHES)
    try:
        folder = cached_folder(cache_dir / "archives" / key, unpack)
        if compressed:
            return CheckpointFiles(path, CheckpointFiles.of(folder)), folder
        with tarfile.open(path, "r:") as archive:
            members = _members(archive, path).items()
    except (tarfile.TarError, EOFError) as error:
        raise damaged(path, str(error).splitlines()[0]) from error
    spans = {name: Span(path, member.offset_data, member.size, f"{path}/{name}") for name, member in members}
    return CheckpointFiles(path, spans), folder


def _members(archive: tarfile.TarFile, path: Path) -> dict[str, tarfile.TarInfo]:
    members = {}
    for member in archive:
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts or not (member.isdir() or member.isfile()):
            raise UserError(f"{path} holds {member.name!r}, a link or a path outside the archive. It won't be opened.")
        if member.isfile():
            members[name] = member
    # Packing a folder by its name puts everything one level down.
    root = min((name.parent for name in members if name.name == _CONFIG), default=PurePosixPath())
    return {str(name.relative_to(root)): member for name, member in members.items() if name.is_relative_to(root)}


@contextmanager
def open_model_config(file: Path) -> Iterator[Settings]:
    """The settings of a saved config, or of a training config's `model:` block.

    A value is resolved when it is asked for, since most are of no concern here and some can't be resolved.
    """
    document = read_yaml(file, of_a_model=True)
    nested = document.get("num_layers") is None and isinstance(document.get("model"), dict)
    try:
        root = OmegaConf.create(_without_resolvers(document))
        yield Settings(root["model"] if nested else root, file)
    except OmegaConfBaseException as error:
        raise UserError(f"{file}: {error.full_key} can't be resolved: {first_line(error)} Write its value.") from error


def apply_model_config(found: Found, *folders: Path) -> None:
    """Any format may have this file in one of its folders, and its word on the architecture is final."""
    file = next((folder / _CONFIG for folder in folders if (folder / _CONFIG).is_file()), None)
    if file is None:
        if not found.settings:
            raise UserError(
                f"{found.path} doesn't describe its architecture. Put a {_CONFIG} beside the weights, "
                f"with at least {', '.join(nemo1.REQUIRED)}."
            )
        return
    with open_model_config(file) as config:
        if "nemo_version" in config:
            found.settings = {name: DEFAULTS[name] for name in _NEMO_DEFAULTS} | {"activation": "gelu"} | found.settings
        found.settings |= nemo1.read_config(config)
        found.tokenizer = found.tokenizer or _tokenizer(config.section("tokenizer"), file.parent)


def _tokenizer(block: Settings, folder: Path) -> Path | str | None:
    """A `.nemo` holds the files as `nemo:<hash>_tokenizer.model`; a training config has paths, or nothing."""
    for key in _TOKENIZER_KEYS:
        named = Path(str(block.get(key, "")).removeprefix("nemo:"))
        if file := next((file for file in (folder / named.name, named) if file.is_file()), None):
            return file
    return str(block.get("type")) if block.get("library") == "huggingface" and "type" in block else None


def _without_resolvers(value: Any, path: tuple[str, ...] = ()) -> Any:
    """`${.other_key}` stays. `${oc.env:_CONFIG}` and its like would call functions, and become plain text.

    So does a value with several references, as a chain of those grows exponentially. A tokenizer's path may have a few.
    """
    if len(path) > _DEEPEST:
        raise UserError(f"{_CONFIG} is nested too deeply at {path[0]}, over the limit of {_DEEPEST} levels. Check it.")
    if isinstance(value, Mapping):
        return {str(key): _without_resolvers(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_resolvers(item, (*path, "")) for item in value]
    most = 3 if path in _TOKENIZER_PATHS else 1
    if isinstance(value, str) and (value.count("${") > most or ":" in value.partition("${")[2]):
        return value.replace("${", "$ {")
    return value if value is None or isinstance(value, str | int | float) else str(value)
