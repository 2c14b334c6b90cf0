"""Change a checkpoint's format or parallel layout, in one process and without a GPU."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_kd.architecture.families import export_warning
from nemo_kd.commands.shell import command, positive
from nemo_kd.config.formats import WRITABLE
from nemo_kd.errors import UserError, refuse
from nemo_kd.files.owned import incoming, is_empty, lies_in
from nemo_kd.files.paths import user_path

if TYPE_CHECKING:
    from nemo_kd.checkpoints import Layout, Model

logger = logging.getLogger("nemo_kd.convert")

_SAVER_IS_LEGACY = {"megatron": True, "legacy": True, "mcore": False, "core": False}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# Flags of Megatron-LM's converter and its loaders. The checkpoint itself says what these would.
_WITHOUT_EFFECT = (
    *("--loader", "--loader-transformer-impl", "--megatron-path", "--max-queue-size", "--model-size"),
    *("--checkpoint-type", "--position-embedding-type"),
)


def _iteration(text: str) -> int | str:
    return text if text == "release" else positive(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemo-kd convert", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("source", nargs="?", metavar="SRC", help="a Hugging Face id, a checkpoint of any format, or a run's out_dir")
    add("destination", nargs="?", metavar="DST", help="the folder to create")
    add("--to", choices=WRITABLE, help="default: the source's format")
    add("--dtype", choices=_DTYPES, help="default: the source's")
    add("--tokenizer", "--tokenizer-model", "--vocab-file", metavar="NAME", help="a folder, file or Hugging Face id")
    add("--true-vocab-size", type=positive, metavar="N", help="the embedding's rows without the padding")
    add("--drop-head", action="store_true", help="keep only the language model of a reward model")
    add("--new-head", type=positive, nargs="?", const=1, metavar="SCORES", help="add an untrained reward head")
    add("--overwrite", action="store_true", help="replace the checkpoint at DST, and keep any other files there")

    add = parser.add_argument_group("with --to megatron (each defaults to the source's)").add_argument
    add("--tp", "--target-tensor-parallel-size", type=positive, metavar="N")
    add("--pp", "--target-pipeline-parallel-size", type=positive, metavar="N")
    add("--ep", "--target-expert-parallel-size", type=positive, metavar="N")
    add("--vpp", type=positive, metavar="N", help="chunks on each stage, for interleaving (default: 1)")
    add("--saver", choices=_SAVER_IS_LEGACY, help="legacy (megatron) or Megatron-Core (mcore) key names")
    add("--saver-transformer-impl", choices=("local", "transformer_engine"), help="whose names the norms have")
    add("--iteration", type=_iteration, metavar="N|release")

    add = parser.add_argument_group("as in Megatron-LM's converter").add_argument
    add("--load-dir", metavar="SRC")
    add("--save-dir", metavar="DST")
    add("--model-type", type=str.upper, choices=("GPT", "BERT", "REWARD"), help="refuse a source of another type")
    for name in ("bf16", "fp16"):
        add(f"--{name}", dest="dtype", action="store_const", const=name, help=f"--dtype {name}")
    for flag in _WITHOUT_EFFECT:
        add(flag, metavar="VALUE", help="accepted, and not needed")
    add("--no-checking", action="store_true", help="accepted; the checks still run")
    return parser


@command
def main(argv: list[str]) -> None:
    options = _parser().parse_intermixed_args(argv)
    source, destination = _paths(options)
    for flag in (*_WITHOUT_EFFECT, "--no-checking"):
        if getattr(options, flag[2:].replace("-", "_")):
            logger.info(f"{flag} has no effect here: the format is detected, and no Megatron-LM checkout is used.")

    with incoming(destination) as new:
        new.replaces = _to_replace(destination, options.overwrite)
        written = _convert(source, destination, new.folder, options)
    print(f"Wrote {destination} ({written}).")


def _convert(source: str, destination: Path, staged: Path, options: argparse.Namespace) -> str:
    """Returns the format and the layout, in words."""
    import torch  # only now, so that --help and a wrong flag answer at once

    from nemo_kd import checkpoints
    from nemo_kd.backends import open_any, write_any

    # Only `hf` holds a model of another family, such as an earlier checkpoint of a student that transformers ran.
    is_any = options.to == "hf" and not (options.new_head or options.true_vocab_size)
    opened = open_any if is_any else checkpoints.open_model
    model = opened(source, tokenizer=options.tokenizer, vocab_size=options.true_vocab_size)
    folders = [path for path in (model.path, model.tokenizer_dir) if path]
    files = {stretch.path for stretch in model.identity.weights}.union(*(each.glob("*") for each in folders))
    if any(lies_in(path, destination) for path in (*folders, *filter(Path.is_file, files))):  # a file may be a link
        raise UserError(f"{destination} holds the source or its tokenizer. Choose another destination.")
    model = _with_chosen_head(model, options)
    if options.dtype:
        model = replace(model, dtype=getattr(torch, _DTYPES[options.dtype]))
    target = _target(model, options)
    details = ""
    if target == "megatron":
        model = replace(model, layout=(layout := _layout(model, options)))
        details = f", TP {layout.tp}, PP {layout.pp}, {layout.names} names"
    write_any(model, staged, target)
    if target == "hf" and (warning := export_warning(model.architecture, str, model.architecture)):
        logger.warning(warning)
    for part in model.skipped:
        logger.warning(f"The source's {part} is not converted.")
    if target != "megatron" and not model.tokenizer_dir:
        logger.warning("The source has no tokenizer, so none was written. --tokenizer adds one.")
    return target + details


def _paths(options: argparse.Namespace) -> tuple[str, Path]:
    named = [options.load_dir, options.source, options.destination, options.save_dir]
    paths = [path for path in named if path]
    if len(paths) != 2:
        raise UserError(f"convert needs SRC and DST (or --load-dir and --save-dir), and was given {len(paths)} paths.")
    return paths[0], user_path(paths[1]).absolute()


def _to_replace(destination: Path, overwrite: bool) -> list[str]:
    from nemo_kd.checkpoints.opening import checkpoint_files

    if is_empty(destination):
        return []
    if not (files := checkpoint_files(destination)):
        raise UserError(f"{destination} holds files and is no checkpoint, so --overwrite won't replace it either.")
    if not overwrite:
        raise UserError(f"{destination} exists. Choose another folder, or give --overwrite to replace it.")
    return files


def _with_chosen_head(model: "Model", options: argparse.Namespace) -> "Model":
    from nemo_kd.checkpoints.heads import with_new_head, without_head

    expected = {"GPT": "lm", "BERT": "bert", "REWARD": "reward", None: model.kind}[options.model_type]
    if options.new_head:
        if options.drop_head or model.kind != "lm" or expected == "bert":
            raise UserError("--new-head needs a language model that has no head, and doesn't go with --drop-head.")
        logger.warning("The new reward head is random. Train it before using its scores.")
        return with_new_head(model, options.new_head)
    if expected == "reward" and model.kind == "lm":
        raise UserError(f"{model.path} has no reward head (pooler_head or rm_head). --new-head adds an untrained one.")
    if options.drop_head and expected != "bert":
        return without_head(model)
    if expected != model.kind:
        way_out = {"lm": "GPT", "bert": "BERT", "reward": "REWARD, or --drop-head"}[model.kind]
        raise UserError(f"{model.path} is not a {options.model_type} model. Give --model-type {way_out}.")
    return model


def _target(model: "Model", options: argparse.Namespace) -> str:
    flags = ("tp", "pp", "ep", "vpp", "saver", "saver_transformer_impl", "iteration")
    given = {f"--{flag.replace('_', '-')}": getattr(options, flag) for flag in flags if getattr(options, flag)}
    if options.to is None:
        return "megatron" if given or options.load_dir else model.format if model.format in WRITABLE else "nemo"
    refuse(
        f"{flag} {value} applies to --to megatron only: a checkpoint in the {options.to} format loads in any layout."
        for flag, value in given.items()
        if options.to != "megatron" and (value != 1 or flag == "--iteration")
    )
    return options.to


def _layout(model: "Model", options: argparse.Namespace) -> "Layout":
    from nemo_kd.checkpoints import Layout

    source = model.layout or Layout()
    implementation = options.saver_transformer_impl
    legacy = _SAVER_IS_LEGACY[options.saver] if options.saver else source.names == "legacy" and not implementation
    if legacy and implementation == "transformer_engine":
        raise UserError("--saver-transformer-impl transformer_engine needs Megatron-Core's names. Use --saver mcore.")
    core_names = implementation or ("transformer_engine" if source.names == "legacy" else source.names)
    return Layout(
        tp=options.tp or source.tp,
        pp=options.pp or source.pp,
        vpp=options.vpp or 1,
        ep=options.ep or source.ep,
        names="legacy" if legacy else core_names,
        iteration=options.iteration or source.iteration,
    )
