"""Measure a model's loss and perplexity on some data, and its distance from a teacher."""

import argparse
import functools
import json
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from nemo_kd.cli import command
from nemo_kd.config.compose import compose
from nemo_kd.config.overrides import parse_override
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.validation import keys_of, validate
from nemo_kd.errors import Problem, refuse, unused
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_yaml
from nemo_kd.planning.checks import check_here
from nemo_kd.processes.team import Team, lead_or_follow

_SECTIONS = ("data.", "parallel.", "trainer.", "cache_dir", "teacher.tokenizer", "student.tokenizer")
_FOR_TRAINING = (
    *("data.path", "data.val_path", "data.val_fraction", "data.global_batch_size", "trainer.max_steps"),
    *("trainer.val_check_interval", "trainer.device_memory_gb", "parallel.recompute", "parallel.overlap_"),
    "parallel.bucket_size",
)
_FOR_SAMPLING = ("seed", *(f"on_policy.{name}" for name in ("max_new_tokens", "temperature", "top_p", "batch_size")))
_FROM_A_RUN = ("seq_length", "pack", "val_max_tokens")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemo-kd evaluate", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id, a checkpoint, or a run's out_dir")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="`train`'s keys for the data and the layout")
    parser.add_argument("--data", required=True, nargs="+", metavar="PATH", help="in any form that training takes")
    parser.add_argument("--teacher", metavar="MODEL", help="also measure the KL from this model, and top-1 agreement")
    parser.add_argument(
        "--on-policy", action="store_true", help="also measure KL(model ‖ teacher) on the model's own answers"
    )
    parser.add_argument("--seq-length", type=int, metavar="N", help="default: a run's own, else at most 2048")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


@command
def main(argv: list[str]) -> int:
    return lead_or_follow(functools.partial(_evaluate, _parser().parse_intermixed_args(argv)), starts_ranks=True)


def _evaluate(options: argparse.Namespace, team: Team | None) -> None:
    given = [parse_override(argument, keys_of(RunConfig), sweeps=False) for argument in options.keys]
    refuse(_misplaced([override.key for override in given], options))
    keys = _keys_of_its_run(options.model) | {override.key: override.choices[0] for override in given}
    keys |= {"on_policy.fraction": 1} if options.on_policy else {}
    keys |= {"data.seq_length": options.seq_length} if options.seq_length is not None else {}
    values, problems = compose(RunConfig, {"recipe": None} | keys)
    values.pop("recipe", None)
    values["student"]["path"], values["teacher"]["path"] = options.model, options.teacher
    values["data"] |= {"path": options.data, "val_path": options.data}
    if "data.seq_length" not in keys:
        values["data"]["seq_length"] = _longest(filter(None, (options.model, options.teacher)), values["cache_dir"])
    config, invalid = validate(RunConfig, values)
    mistakes = [each for each in problems + invalid if (each.key, each.kind) != ("teacher.path", "missing")]
    spec, placement = check_here("evaluate", config, mistakes)

    from nemo_kd.jobs.starting import ranks_for, run_job

    result = run_job(ranks_for(spec, placement, team), spec)
    if "loss" in result:  # prompts alone have none
        perplexity = math.exp(min(result["loss"], 700))
        result = {"tokens": result["tokens"], "loss": result["loss"], "perplexity": perplexity} | result
    lines = (f"{name:16}{value:,.{0 if name == 'tokens' else 4}f}" for name, value in result.items())
    print(json.dumps({"version": 1} | result) if options.json else "\n".join(lines))


def _misplaced(keys: list[str], options: argparse.Namespace) -> Iterator[Problem | str]:
    if options.on_policy and not options.teacher:
        yield "--on-policy needs a teacher to judge the model's answers. Name one with --teacher."
    for key in keys:
        if key in _FOR_SAMPLING:
            yield from () if options.on_policy else [unused(key, "without --on-policy. Add that, or remove the key.")]
        elif not key.startswith(_SECTIONS) or key.startswith(_FOR_TRAINING):
            yield unused(key, "on `evaluate`. Remove it.")


def _keys_of_its_run(model: str) -> dict[str, Any]:
    """A run's student is measured as that run cut its data."""
    path = user_path(model).absolute()
    for folder in (path, *list(path.parents)[:2]) if path.exists() else ():
        if (folder / "run.json").is_file() and (folder / "config.yaml").is_file():
            data = read_yaml(folder / "config.yaml").get("data") or {}
            return {f"data.{key}": data[key] for key in _FROM_A_RUN if key in data}
    return {}


def _longest(models: Iterable[str], cache_dir: object) -> int:
    from nemo_kd.checkpoints import open_model

    config = RunConfig(cache_dir=str(cache_dir) if cache_dir else None)
    opened = (open_model(name, cache_dir=config.cache) for name in models)
    return min(config.data.seq_length, *(model.architecture.max_positions for model in opened))


if __name__ == "__main__":
    sys.exit(main())
