"""Reading Megatron-LM's checkpoints: per-rank files of legacy and Megatron-Core models, and distributed ones."""

import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from nemo_kd.architecture.dialects.megatron import read_args
from nemo_kd.architecture.settings import DEFAULTS, Settings
from nemo_kd.checkpoints.assemble import Found
from nemo_kd.checkpoints.distributed import FILES as DISTRIBUTED_FILES
from nemo_kd.checkpoints.distributed import read_distributed
from nemo_kd.checkpoints.formats.nemo1 import apply_model_config
from nemo_kd.checkpoints.model import Layout
from nemo_kd.checkpoints.per_rank import Coordinates, join_ranks, model_chunks
from nemo_kd.checkpoints.storage.stored import Files, Span, damaged
from nemo_kd.checkpoints.storage.torch_file import Placeholder, read_torch_file
from nemo_kd.checkpoints.writing import read_notes
from nemo_kd.data.tokenizer import FILES as TOKENIZER_FILES
from nemo_kd.data.tokenizer import has_tokenizer
from nemo_kd.errors import UserError
from nemo_kd.files.text import read_text

TRACKER, RANK_FILE, TOKENIZER = "latest_checkpointed_iteration.txt", "model_optim_rng.pt", "tokenizer"
FILES = (
    *(TRACKER, f"mp_rank_*/{RANK_FILE}", "mp_rank_*/distrib_optim.pt", "model_config.yaml", "nemo_kd.json"),
    *DISTRIBUTED_FILES,
    *(f"{TOKENIZER}/{name}" for name in TOKENIZER_FILES),
)
LOOKS_LIKE = TRACKER


def iteration_folder(iteration: int | Literal["release"]) -> str:
    return "release" if iteration == "release" else f"iter_{iteration:07}"


def rank_folder(rank: Coordinates, layout: Layout) -> str:
    stage, experts = f"_{rank.pp:03}" if layout.pp > 1 else "", f"_{rank.ep:03}" if layout.ep > 1 else ""
    return f"mp_rank_{rank.tp:02}{stage}{experts}"


def locate(path: Path) -> Path | None:
    """The folder of one iteration."""
    if (path / TRACKER).is_file():
        text = read_text(path / TRACKER).strip()
        if text != "release" and not text.isdigit():
            raise UserError(f"{path / TRACKER} holds {text!r:.40}. It must hold an iteration's number, or `release`.")
        folder = path / iteration_folder("release" if text == "release" else int(text))
        if not folder.is_dir():
            raise UserError(f"{path / TRACKER} points to {folder}, which is missing. Name an iteration's folder.")
        return folder
    if path.name in ("weights", "model_weights"):  # these belong to NeMo's formats
        return None
    has_ranks = any(path.glob(f"mp_rank_*/{RANK_FILE}"))
    return path if has_ranks or (path / ".metadata").is_file() or (path / "common.pt").is_file() else None


def read(folder: Path, cache_dir: Path) -> Found:
    files = Files.of(folder)
    found = Found(format="megatron", path=folder, files=[*files.values()])
    rank_files = [name for name in files if re.fullmatch(rf"mp_rank_[\d_]+/{RANK_FILE}", name)]
    first = files[rank_files[0] if rank_files else "common.pt"]
    content = _read_dict(first)
    args = Settings(_plain_args(content.get("args")), f"{first} (args)")
    layout = Layout(
        tp=args.integer("tensor_model_parallel_size", args.integer("model_parallel_size", 1)),
        pp=args.integer("pipeline_model_parallel_size", 1),
        vpp=args.integer("virtual_pipeline_model_parallel_size", 1),
        ep=args.integer("expert_model_parallel_size", 1),
        names="local" if args.get("transformer_impl") == "local" else "transformer_engine",
        iteration=int(match[1]) if (match := re.fullmatch(r"iter_(\d+)", folder.name)) else "release",
    )
    if rank_files:
        _check_version(content, first)
        if layout.ep > 1 or args.get("num_experts"):
            args.allow_only({"expert_tensor_parallel_size": layout.tp})
        layout = _read_ranks(files, _with_ranks_seen(layout, rank_files), found)
    else:
        found.tensors, found.skipped = read_distributed(files)
    found.layout, found.megatron_args = layout, dict(args.values)
    if args.values:
        found.settings = DEFAULTS | read_args(args, legacy=layout.names == "legacy")
    root = folder.parent if re.fullmatch(r"iter_\d+|release", folder.name) else folder
    if has_tokenizer(root / TOKENIZER):
        found.tokenizer = root / TOKENIZER
    apply_model_config(found, folder, root)
    read_notes(found, folder)
    return found


def _read_dict(span: Span) -> dict[str, Any]:
    if not isinstance(content := read_torch_file(span), dict):
        raise damaged(span, "it holds no checkpoint")
    return content


def _check_version(content: dict[str, Any], file: Span) -> None:
    version = content.get("checkpoint_version", 0)
    if not isinstance(version, int | float) or version < 2:
        raise UserError(
            f"{file} has checkpoint_version={version}, which orders attention heads in an older way. "
            "Load and save it once with Megatron-LM."
        )


def _with_ranks_seen(layout: Layout, rank_files: list[str]) -> Layout:
    """Folder names fill in for args that are missing. Only args can tell expert ranks from stages."""
    numbers = [[int(number) for number in re.findall(r"\d+", name)] for name in rank_files]
    counts = [1 + max(axis) for axis in itertools.zip_longest(*numbers, fillvalue=0)]
    stages = counts[1] if len(counts) == 3 or (len(counts) == 2 and layout.ep == 1) else 1
    experts = counts[2] if len(counts) == 3 else 1
    return replace(layout, tp=max(layout.tp, counts[0]), pp=max(layout.pp, stages), ep=max(layout.ep, experts))


def _read_ranks(files: Files, layout: Layout, found: Found) -> Layout:
    ranks = {}
    for rank in itertools.starmap(Coordinates, itertools.product(range(layout.tp), range(layout.pp), range(layout.ep))):
        span = files[f"{rank_folder(rank, layout)}/{RANK_FILE}"]
        content = _read_dict(span)
        ranks[rank] = model_chunks(content) or [content.get("model")]  # type: ignore[list-item]
        if not all(isinstance(chunk, dict) for chunk in ranks[rank]):
            raise damaged(span, "it holds no model")
        if content.get("optimizer") is not None or any(name.endswith("distrib_optim.pt") for name in files):
            found.skipped = ("optimizer state",)
    found.tensors, names = join_ranks(ranks, files.where)
    return replace(layout, vpp=len(ranks[Coordinates(0, 0, 0)]), names=names)


def _plain_args(args: object) -> dict[str, Any]:
    """Leaves out enums and other objects. Megatron-LM sets those itself at start-up."""

    def is_plain(value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return value is None or isinstance(value, str | int | float | torch.dtype)

    values = args.state if isinstance(args, Placeholder) else args
    return {key: value for key, value in values.items() if is_plain(value)} if isinstance(values, dict) else {}
