"""Measure a model's loss and perplexity on some data, and its distance from a teacher."""

import argparse
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nemo_kd.commands.model_arguments import (
    FOR_SAMPLING,
    applies_without_training,
    config_for,
    model_parser,
    parse_arguments,
    read_keys,
)
from nemo_kd.commands.shell import command
from nemo_kd.config.validation import flattened
from nemo_kd.errors import Problem, refuse, unused
from nemo_kd.files.owned import is_run
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_yaml
from nemo_kd.planning.checks import check_here
from nemo_kd.processes.team import Team, lead_or_follow

_READ_THE_DATA = (
    *("data.seq_length", "data.pack", "data.val_max_tokens", "data.chat_template_kwargs.", "data.reasoning"),
    *("data.split_turns", "data.accept_lost", "data.rename."),
    *(f"data.{name}_column" for name in ("text", "messages", "prompt", "completion")),
)
_READ_BY_THE_TEACHER = ("teacher.system_prompt", "teacher.cross_tokenizer", "teacher.seq_length")


def _parser() -> argparse.ArgumentParser:
    parser = model_parser("evaluate", __doc__)
    parser.add_argument("--data", required=True, nargs="+", metavar="PATH", help="in any form that training takes")
    parser.add_argument("--teacher", metavar="MODEL", help="also measure the KL from this model, and top-1 agreement")
    parser.add_argument(
        "--on-policy", action="store_true", help="also measure KL(model ‖ teacher) on the model's own answers"
    )
    parser.add_argument("--speed", action="store_true", help="also measure the tokens a second of a forward pass")
    parser.add_argument("--seq-length", type=int, metavar="N", help="default: a run's own, else at most 2048")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


@command
def main(argv: list[str]) -> int:
    return lead_or_follow(functools.partial(_evaluate, parse_arguments(_parser(), argv)), starts_ranks=True)


def _evaluate(options: argparse.Namespace, team: Team | None) -> None:
    given = read_keys(options.keys)
    refuse(_misplaced(list(given), options))
    of_its_run = _keys_of_its_run(options.model, has_teacher=bool(options.teacher))
    keys = of_its_run | given
    keys |= {"on_policy.fraction": 1} if options.on_policy else {}
    keys |= {"data.seq_length": options.seq_length} if options.seq_length is not None else {}
    data = {"path": options.data, "val_path": options.data}
    config, mistakes = config_for(options.model, options.teacher, data, keys)
    may_differ = of_its_run and options.teacher and "data.tokenizer" not in given
    if may_differ and not mistakes and _has_chat_template(options.model):
        config = config.with_data(tokenizer="student")  # which has the template that it was trained in
    spec, placement = check_here("evaluate", config, mistakes)
    spec = replace(spec, inherited=tuple(of_its_run.keys() - given.keys()))

    from nemo_kd.jobs.starting import ranks_for, run_job

    if options.speed and not spec.data.has_answers:
        refuse(["--speed reads the data's text, and this data holds prompts alone. Give text or answers."])
    result = run_job(ranks_for(spec, placement, team), spec, options.speed)
    if "loss" in result:  # prompts alone have none
        perplexity = math.exp(min(result["loss"], 700))
        result = {"tokens": result["tokens"], "loss": result["loss"], "perplexity": perplexity} | result
    width = max(16, *(len(name) + 1 for name in result))
    lines = (f"{name:{width}}{value:,.{0 if 'tokens' in name else 4}f}" for name, value in result.items())
    print(json.dumps({"version": 1} | result) if options.json else "\n".join(lines))


def _misplaced(keys: list[str], options: argparse.Namespace) -> Iterator[Problem | str]:
    if options.on_policy and not options.teacher:
        yield "--on-policy needs a teacher to judge the model's answers. Name one with --teacher."
    for key in keys:
        if key in FOR_SAMPLING:
            yield from () if options.on_policy else [unused(key, "without --on-policy. Add that, or remove the key.")]
        elif not applies_without_training(key):
            yield unused(key, "on `evaluate`. Remove it.")


def _keys_of_its_run(model: str, *, has_teacher: bool) -> dict[str, Any]:
    """A run's student is measured as that run read its data."""
    path, wanted = user_path(model).absolute(), _READ_THE_DATA + _READ_BY_THE_TEACHER * has_teacher
    for folder in (path, *list(path.parents)[:2]) if path.exists() else ():
        if is_run(folder) and (folder / "config.yaml").is_file():
            settings = flattened(read_yaml(folder / "config.yaml"))
            keys = {key: value for key, value in settings.items() if key.startswith(wanted)}
            return keys | ({"data.chat_template": "none"} if settings.get("data.chat_template") == "none" else {})
    return {}


def _has_chat_template(model: str) -> bool:
    from nemo_kd.checkpoints import open_model
    from nemo_kd.data.tokenizer import load_tokenizer

    folder = open_model(model).tokenizer_dir
    return bool(folder and load_tokenizer(folder, for_encoding=False).chat_template)
