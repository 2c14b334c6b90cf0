"""Cut a student from a larger model, by importance measured on calibration data."""

import argparse
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import ValidationError

from nemo_kd.architecture.families import export_warning
from nemo_kd.commands.shell import command, positive
from nemo_kd.config.data import USUAL_LENGTH, DataConfig, weighted_paths
from nemo_kd.config.formats import WRITABLE
from nemo_kd.config.keys import LARGEST_SIZE
from nemo_kd.config.prune import AXES, PruneConfig, candidate_cuts
from nemo_kd.data.sources import demo_text
from nemo_kd.errors import Problem, UserError, refuse
from nemo_kd.files.atomic import write_text
from nemo_kd.files.cache import default_cache_dir
from nemo_kd.files.owned import incoming, is_empty
from nemo_kd.files.paths import user_path

logger = logging.getLogger("nemo_kd.prune")
_DATA_FLAGS = {"data.tokenizer": "--tokenizer", "data.seq_length": "--seq-length"}


class _Flags(PruneConfig):
    @staticmethod
    def key(name: str) -> str:
        return f"--{name.replace('_', '-')}"


@command
def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    args.destination = user_path(args.destination).resolve()
    config = _Flags(**{key: getattr(args, key) for key in PruneConfig.model_fields})
    refuse(_problems(args, config))
    with incoming(args.destination) as new:
        if not is_empty(args.destination):
            raise UserError(f"{args.destination} already exists. Name a new or empty folder.")
        output_format = _prune(args, config, new.folder)
    print(f"Wrote {args.destination} ({output_format}). Distil it before use, as student.path.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemo-kd prune", description=__doc__)
    add = parser.add_argument
    add("source", metavar="SRC", help="A Hugging Face id, or a checkpoint in any format.")
    add("destination", metavar="DST", help="A new folder.")
    for key, field in PruneConfig.model_fields.items():
        text = f"{field.description} Default: {field.default}." if field.default else field.description
        if key == "refit":
            add("--refit", nargs="?", type=_typed(key), const=True, default=True, metavar="BOOL", help=text)
            add("--no-refit", dest=key, action="store_false", help="Only copy the kept weights.")
        else:
            kind = _typed(key) if key in ("parameters", "refit_tokens") else positive
            add(_Flags.key(key), type=kind, default=field.default, metavar="N", help=(text or "").replace("%", "%%"))
    add("--data", nargs="+", metavar="PATH", help="Calibration data, as for training. Default: Python's own help.")
    length = USUAL_LENGTH
    add("--seq-length", type=positive, default=length, metavar="N", help=f"Of that data. Default: {length}.")
    add("--tokenizer", metavar="PATH", help="For a checkpoint that has none.")
    add("--to", choices=WRITABLE, help="Default: hf, or nemo if no Hugging Face class holds the result.")
    return parser


def _typed(key: str) -> Callable[[str], object]:
    """Reads a flag's value as its key's is read."""

    def read(text: str) -> object:
        try:
            return getattr(PruneConfig.model_validate({key: text}), key)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid: {error.errors()[0]['msg'].lower()}") from error

    return read


def _problems(args: argparse.Namespace, config: PruneConfig) -> Iterator[Problem | str]:
    if not config.requested:
        yield f"No size is given. Set any of {', '.join(map(config.key, [*AXES, 'parameters']))}."
    yield from config.problems()
    if args.seq_length > LARGEST_SIZE:
        yield f"--seq-length {args.seq_length} is over the limit of {LARGEST_SIZE:,}."


def _prune(args: argparse.Namespace, config: PruneConfig, folder: Path) -> str:
    """Returns the format that it has written."""
    # Imported here, so that --help and a mistyped flag don't wait for torch.
    import torch

    from nemo_kd import checkpoints
    from nemo_kd.backends import open_any, write_any
    from nemo_kd.data import prepare_data
    from nemo_kd.data.sources.finding import find_sources
    from nemo_kd.pruning import pruned_student

    model = open_any(args.source, args.tokenizer)
    if args.to not in (None, "hf") and not model.architecture.is_native:
        raise UserError(
            f"--to {args.to} holds only the native families, and transformers runs this model. Use --to hf."
        )
    cuts = candidate_cuts(config, model.architecture)
    target = cuts[0].pruned_architecture(model.architecture)
    fits_hf, warning = checkpoints.has_hf_class(target), export_warning(target, config.key, model.architecture)
    if args.to == "hf" and not fits_hf:
        raise UserError(
            f"{warning} Use --to nemo or, for a family that ties the width to the heads (GPT-2), make --hidden-size "
            f"{model.architecture.kv_channels} times --num-attention-heads."
        )
    if warning and args.to in (None, "hf"):
        logger.warning(warning)

    cache_dir = default_cache_dir()
    if not args.data:
        logger.warning("No --data: calibrating on the prose of Python's help. Text from your domain chooses better.")
    source = DataConfig(path=args.data or demo_text.NAME, seq_length=args.seq_length, val_fraction=0)
    for _, name in weighted_paths("--data", args.data) if args.data else ():
        find_sources("--data", name)
    try:
        data = prepare_data(
            demo_text.with_demo_text(source.accepting_all_losses(), cache_dir),  # for calibrating, a warning is enough
            teacher_tokenizer=model.tokenizer_dir,
            student_tokenizer=model.tokenizer_dir,
            vocab_size=model.architecture.vocab_size,
            cache_dir=cache_dir,
            seed=0,
            answer_room=1,  # which keeps prompts alone, for the source to answer
        )
    except UserError as error:
        if flag := _DATA_FLAGS.get(key := error.problems[0].key):
            raise UserError(f"{error} For `prune`, {key} is {flag}.") from error
        raise
    pruned = pruned_student(model, cuts, data, cache_dir, torch.cuda.is_available())

    output_format = args.to or ("hf" if fits_hf else "nemo")
    write_any(pruned.model, folder, output_format)
    write_text(folder / "pruning.json", json.dumps(pruned.kept))

    for name, before in pruned.kept["before"].items():
        if before != (after := pruned.kept["after"][name]):
            print(f"{name}: {before:,} -> {after:,}")
    return output_format
