"""NeMo 1: a `.nemo` archive, or the folder that it unpacks to."""

import itertools
import re
import shutil
import tarfile
from pathlib import Path, PurePosixPath

from nemo_kd.checkpoints.assemble import Found
from nemo_kd.checkpoints.distributed import FILES as DISTRIBUTED_FILES
from nemo_kd.checkpoints.distributed import read_distributed
from nemo_kd.checkpoints.formats.model_config import apply_model_config
from nemo_kd.checkpoints.model import Layout
from nemo_kd.checkpoints.per_rank import Coordinates, join_ranks, model_chunks
from nemo_kd.checkpoints.quantizers import INPUT_FACTORS
from nemo_kd.checkpoints.storage.stored import Files, Span, damaged
from nemo_kd.checkpoints.storage.torch_file import read_torch_file
from nemo_kd.errors import UserError
from nemo_kd.files.cache import HASHES, cached_folder
from nemo_kd.files.hashing import file_hashes

FILES = (
    *("model_config.yaml", "model_weights.ckpt", "[mt]p_rank_*/model_weights.ckpt"),
    *(f"model_weights/{name}" for name in DISTRIBUTED_FILES),
)
LOOKS_LIKE = "a .nemo archive or model_weights"
_RANK_FILE = re.compile(r"(?:(?:mp|tp)_rank_(\d+)(?:_pp_rank_(\d+))?/)?model_weights\.ckpt")


def locate(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix == ".nemo" or path.name.endswith((".tar", ".tar.gz", ".tgz")) else None
    patterns = ("model_weights", "model_weights.ckpt", "[mt]p_rank_*/model_weights.ckpt")
    return path if any(any(path.glob(pattern)) for pattern in patterns) else None


def read(path: Path, cache_dir: Path) -> Found:
    files, folder = _open_archive(path, cache_dir) if path.is_file() else (Files.of(path), path)
    found = Found(format="nemo1", path=path, files=[*files.values()])
    if distributed := files.under("model_weights"):
        found.tensors, found.skipped = read_distributed(distributed)
        if read_distributed(distributed, lambda key: key.endswith(INPUT_FACTORS))[0]:
            raise UserError(f"{path} was smoothed by ModelOpt, which isn't read from NeMo 1's files. Use its source.")
    else:
        _read_ranks(files, found)
    apply_model_config(found, folder)
    return found


def _read_ranks(files: Files, found: Found) -> None:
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


def _open_archive(path: Path, cache_dir: Path) -> tuple[Files, Path]:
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
            return Files(path, Files.of(folder)), folder
        with tarfile.open(path, "r:") as archive:
            members = _members(archive, path).items()
    except (tarfile.TarError, EOFError) as error:
        raise damaged(path, str(error).splitlines()[0]) from error
    spans = {name: Span(path, member.offset_data, member.size, f"{path}/{name}") for name, member in members}
    return Files(path, spans), folder


def _members(archive: tarfile.TarFile, path: Path) -> dict[str, tarfile.TarInfo]:
    members = {}
    for member in archive:
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts or not (member.isdir() or member.isfile()):
            raise UserError(f"{path} holds {member.name!r}, a link or a path outside the archive. It won't be opened.")
        if member.isfile():
            members[name] = member
    # Packing a folder by its name puts everything one level down.
    root = min((name.parent for name in members if name.name == "model_config.yaml"), default=PurePosixPath())
    return {str(name.relative_to(root)): member for name, member in members.items() if name.is_relative_to(root)}
