"""Megatron-LM's checkpoints. Per-rank files are read and written in any layout, and distributed ones are read."""

import itertools
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.description import ATTENTION, MAMBA, MLP
from nemo_kd.architecture.dialects.megatron import ignored_settings, read_args, write_args
from nemo_kd.architecture.settings import DEFAULTS, Settings
from nemo_kd.architecture.tensors import EMBEDDING, OUTPUT, VOCABULARY_TENSORS, sections
from nemo_kd.checkpoints.assemble import Found, rank_views
from nemo_kd.checkpoints.distributed import FILES as DISTRIBUTED_FILES
from nemo_kd.checkpoints.distributed import read_distributed
from nemo_kd.checkpoints.formats.nemo1 import apply_model_config
from nemo_kd.checkpoints.model import Layout, Model
from nemo_kd.checkpoints.names import legacy_path, to_transformer_engine
from nemo_kd.checkpoints.per_rank import Coordinates, join_ranks, model_chunks
from nemo_kd.checkpoints.storage.stored import CheckpointFiles, Span, damaged
from nemo_kd.checkpoints.storage.torch_file import Placeholder, TorchFileWriter, WrittenTensor, read_torch_file
from nemo_kd.checkpoints.writing import read_notes, stream, write_notes
from nemo_kd.data.tokenizer import FILES as TOKENIZER_FILES
from nemo_kd.data.tokenizer import copy_tokenizer, has_tokenizer
from nemo_kd.errors import UserError, refuse
from nemo_kd.files.owned import final_place
from nemo_kd.files.text import read_text

TRACKER, RANK_FILE, TOKENIZER = "latest_checkpointed_iteration.txt", "model_optim_rng.pt", "tokenizer"
FILES = (
    *(TRACKER, f"mp_rank_*/{RANK_FILE}", "mp_rank_*/distrib_optim.pt", "model_config.yaml", "nemo_kd.json"),
    *DISTRIBUTED_FILES,
    *(f"{TOKENIZER}/{name}" for name in TOKENIZER_FILES),
)
LOOKS_LIKE = TRACKER
_HAS_EXTRA_STATE = re.compile(r"(.*\b(linear_(qkv|proj|fc1|fc2)|in_proj|out_proj|output_layer))\.weight$")
_OF_THE_OLD_LAYOUT = (
    *("rank", "local_rank", "data_parallel_size"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "pipeline_model_parallel_layout"),
    *("num_virtual_stages_per_pipeline_rank", "pipeline_model_parallel_split_rank", "standalone_embedding_stage"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    *("no_rope_freq", "window_attn_skip_freq"),  # which are written anew, if the model still has such layers
)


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
    files = CheckpointFiles.of(folder)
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


def _read_ranks(files: CheckpointFiles, layout: Layout, found: Found) -> Layout:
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


def write_megatron(model: Model, folder: Path, layout: Layout | None = None) -> None:
    """Write a checkpoint for Megatron-LM's `--load`. Each tensor is read once."""
    layout = layout or model.layout or Layout()
    refuse(_problems(model, layout))
    args = _args(model, layout, final_place(folder))
    homes: dict[int, list[str]] = {stage: [] for stage in range(layout.pp)}
    for name in model.shapes:
        homes[_home(model.architecture, layout, name)[0]].append(name)
    if model.architecture.share_embeddings_and_output_weights and layout.pp > 1:
        homes[layout.pp - 1].append(EMBEDDING)  # the last stage keeps a copy, as its output layer

    iteration = folder / iteration_folder(layout.iteration)
    tensors = stream(model, [name for names in homes.values() for name in names])
    for stage, names in homes.items():
        _write_stage(model, layout, stage, itertools.islice(tensors, len(names)), args, iteration)
    next(tensors, None)  # completes the progress bar
    write_notes(model, iteration)
    if model.tokenizer_dir:
        copy_tokenizer(model.tokenizer_dir, folder / TOKENIZER)
    (folder / TRACKER).write_text(str(layout.iteration))


def _problems(model: Model, layout: Layout) -> Iterator[str]:
    arch, legacy = model.architecture, layout.names == "legacy"
    ignored = ignored_settings(arch, legacy=legacy)
    works_in_core = legacy and not ignored_settings(arch, legacy=False)
    for name in ignored:
        target = "Megatron-LM's legacy model" if legacy else "Megatron-LM"
        way_out = "Use --saver mcore." if works_in_core else "Convert it to nemo instead."
        yield f"{target} would ignore {name}={getattr(arch, name)}, and compute something else. {way_out}"
    split = {
        "num_query_groups": arch.has(ATTENTION),
        "ffn_hidden_size": arch.has(MLP),
        "mamba_num_groups": arch.has(MAMBA),
        "hidden_size": "rm_head.weight" in model.head,
    }
    for name in (name for name, applies in split.items() if applies and getattr(arch, name) % layout.tp):
        yield f"--tp {layout.tp} doesn't divide {name} ({getattr(arch, name)}). Choose a size that does."
    if arch.num_layers % (layout.pp * layout.vpp):
        sizes = f"--pp {layout.pp}" + (f" times --vpp {layout.vpp}" if layout.vpp > 1 else "")
        yield f"{sizes} doesn't divide the {arch.num_layers} layers. Choose a size that does."
    if layout.vpp > 1 and (layout.pp == 1 or arch.hybrid_override_pattern):
        yield f"--vpp {layout.vpp} needs --pp 2 or more, and a model without Mamba layers."
    if (arch.num_moe_experts or 1) % layout.ep:
        yield f"--ep {layout.ep} doesn't divide the number of experts ({arch.num_moe_experts or 'the model has none'})."


def _home(arch: Architecture, layout: Layout, name: str) -> tuple[int, int, str]:
    """The stage and the chunk that hold a tensor, and its name there. Layer indices restart in each chunk."""
    if match := re.match(r"decoder\.layers\.(\d+)(.*)", name):
        block, layer = divmod(int(match[1]), arch.num_layers // (layout.pp * layout.vpp))
        return block % layout.pp, block // layout.pp, f"decoder.layers.{layer}{match[2]}"
    return (0, 0, name) if name.startswith("embedding.") else (layout.pp - 1, layout.vpp - 1, name)


def _write_stage(
    model: Model, layout: Layout, stage: int, tensors: Iterator[tuple[str, torch.Tensor]], args: Namespace, folder: Path
) -> None:
    arch = model.architecture
    ranks = [Coordinates(tp, stage, ep) for tp in range(layout.tp) for ep in range(layout.ep)]
    states: dict[Coordinates, list[dict[str, Any]]] = {rank: [{} for _ in range(layout.vpp)] for rank in ranks}
    with ExitStack() as stack:
        files = {
            rank: stack.enter_context(TorchFileWriter(folder / rank_folder(rank, layout) / RANK_FILE)) for rank in ranks
        }
        for name, tensor in tensors:
            _, chunk, local = _home(arch, layout, OUTPUT if name == EMBEDDING and stage > 0 else name)
            owner = None
            if match := re.search(r"local_experts\.(\d+)", local):
                owner, expert = divmod(int(match[1]), (arch.num_moe_experts or 1) // layout.ep)
                local = local.replace(match[0], f"local_experts.{expert}")
            for rank in (rank for rank in ranks if owner in (None, rank.ep)):
                written = files[rank].add(_shard(arch, name, tensor, rank.tp, layout.tp, args.padded_vocab_size))
                _store(states[rank][chunk], local, written, model, layout)
            del tensor  # before the next is read
        for rank, chunks in states.items():
            models = {f"model{n}": chunk for n, chunk in enumerate(chunks)} if chunks[1:] else {"model": chunks[0]}
            iteration = 0 if layout.iteration == "release" else layout.iteration
            files[rank].finish({"args": args, "checkpoint_version": 3.0, "iteration": iteration, **models})


def _shard(
    arch: Architecture, name: str, tensor: torch.Tensor, rank: int, ranks: int, padded: int
) -> list[torch.Tensor]:
    """The views that, one under the other, make the rank's shard."""
    if name in VOCABULARY_TENSORS:
        rows = padded // ranks
        real = tensor[rank * rows : (rank + 1) * rows]
        # Megatron-LM's softmax includes the padding, so it repeats the last row: zeros could outweigh every token.
        return [real] if len(real) == rows else [real, tensor[-1:].expand(rows - len(real), *real.shape[1:])]
    return rank_views(tensor, name, list(sections(arch, name).values()), rank, ranks)


def _store(state: dict[str, Any], name: str, tensor: WrittenTensor, model: Model, layout: Layout) -> None:
    arch = model.architecture
    tied = arch.share_embeddings_and_output_weights
    entries: dict[str, WrittenTensor | None] = {name: tensor}
    if (owner := _HAS_EXTRA_STATE.match(name)) and not (name == OUTPUT and tied and layout.names == "legacy"):
        entries[f"{owner[1]}._extra_state"] = None
    if name.startswith("decoder.final") and name.endswith("weight") and tied and layout.names != "legacy":
        entries["output_layer._extra_state"] = None
    for key, value in entries.items():
        if layout.names == "legacy":
            *parents, key = legacy_path(key, tied=tied)
            _child(state, parents)[key] = value
            continue
        if layout.names == "transformer_engine":
            key = to_transformer_engine(key, has_experts=arch.num_moe_experts is not None)
        state[key.replace("decoder.", "encoder.") if model.kind == "bert" else key] = value
        if key.startswith("pooler_head."):  # ChatLearn saves its head both ways, and loads the nested one
            _child(state, ["pooler_head"])[key.removeprefix("pooler_head.")] = value


def _child(state: dict[str, Any], path: list[str]) -> dict[str, Any]:
    for key in path:
        state = state.setdefault(key, {})
    return state


def _args(model: Model, layout: Layout, folder: Path) -> Namespace:
    """The source's args, if it had any, under those that describe the model and its new layout."""
    arch, legacy = model.architecture, layout.names == "legacy"
    source = {key: value for key, value in model.megatron_args.items() if key not in _OF_THE_OLD_LAYOUT}
    divisor = source.get("make_vocab_size_divisible_by") or 128
    tokenizer: dict[str, Any] = {"tokenizer_type": "NullTokenizer", "tokenizer_model": None}
    if model.tokenizer_dir:
        tokenizer = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(folder.resolve() / TOKENIZER)}
    if not model.tokenizer_dir and "tokenizer_type" in source:
        tokenizer = {key: source.get(key) for key in tokenizer}
    interleaved = layout.vpp > 1
    own = {
        "vocab_size": arch.vocab_size - (tokenizer["tokenizer_type"] == "NullTokenizer"),
        "make_vocab_size_divisible_by": divisor,
        "padded_vocab_size": arch.vocab_size + -arch.vocab_size % (divisor * layout.tp),
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "transformer_pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if interleaved else None,
        "num_layers_per_virtual_pipeline_stage": arch.num_layers // (layout.pp * layout.vpp) if interleaved else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.tp,
        "world_size": layout.tp * layout.pp * layout.ep,
        "sequence_parallel": bool(source.get("sequence_parallel")) and layout.tp > 1,
        "use_legacy_models": legacy,
        "use_mcore_models": not legacy,
        "transformer_impl": "local" if legacy else layout.names,
        "moe_grouped_gemm": False,
        "ckpt_format": "torch",
        "use_dist_ckpt": False,
        "no_save_optim": True,
        "no_save_rng": True,
        "params_dtype": model.dtype,
        "bf16": model.dtype == torch.bfloat16,
        "fp16": model.dtype == torch.float16,
    }
    if source.get("position_embedding_type") == arch.position_embedding_type == "rope":
        # Beside RoPE it has no effect, but Megatron-LM checks it against the user's flags.
        own["add_position_embedding"] = source.get("add_position_embedding", True)
    if model.kind == "bert":
        own["bert_binary_head"] = "binary_head.weight" in model.head
    usual = {"consumed_train_samples": 0, "consumed_valid_samples": 0, "data_parallel_random_init": False}
    return Namespace(**(usual | source | write_args(arch, legacy=legacy) | tokenizer | own))
