"""Measure a model's loss and perplexity on some data, its distance from a teacher, and its answers' score."""

import argparse
import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from nemo_kd.commands.model_arguments import config_for, model_parser, parse_arguments, read_keys
from nemo_kd.commands.shell import command
from nemo_kd.config.keys import Trait, flattened, has_effect, has_trait
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.score import BUILT_IN
from nemo_kd.config.teachers import as_only_teacher
from nemo_kd.errors import Problem, UserError, refuse, unused
from nemo_kd.files.owned import is_run
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_yaml
from nemo_kd.planning.checks import check_here
from nemo_kd.processes.team import Team, lead_or_follow

_FLAGS = {"data.seq_length": "seq_length", "score.function": "score", "score.max_new_tokens": "max_new_tokens"}


def _parser() -> argparse.ArgumentParser:
    parser = model_parser("evaluate", __doc__)
    parser.add_argument("--data", required=True, nargs="+", metavar="PATH", help="in any form that training takes")
    parser.add_argument(
        "--teacher", metavar="MODEL", help="also measure the KL from this model or URL, and top-1 agreement"
    )
    parser.add_argument(
        "--on-policy", action="store_true", help="also measure KL(model ‖ teacher) on the model's own answers"
    )
    parser.add_argument("--score", metavar="NAME", help=f"also score greedy answers: {', '.join(BUILT_IN)} or MODULE:F")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the longest scored answer (default: 256)")
    parser.add_argument("--answers", type=user_path, metavar="FILE.jsonl", help="write each scored answer there")
    parser.add_argument("--speed", action="store_true", help="also measure the tokens a second, reading and generating")
    parser.add_argument("--seq-length", type=int, metavar="N", help="default: a run's own, else at most 2048")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


@command
def main(argv: list[str]) -> int:
    return lead_or_follow(functools.partial(_evaluate, parse_arguments(_parser(), argv)), starts_ranks=True)


def _evaluate(options: argparse.Namespace, team: Team | None) -> None:
    given = read_keys(options.keys)
    flags = {key: value for key, name in _FLAGS.items() if (value := getattr(options, name)) is not None}
    refuse(
        f"--{_FLAGS[key].replace('_', '-')} and {key} are the same setting. Remove one."
        for key in flags
        if key in given
    )
    given |= flags
    refuse(_misplaced(list(given), options))
    teachers = _teachers(given, options)
    of_its_run = _keys_of_its_run(options.model, teachers)
    keys = of_its_run | given
    keys |= {"on_policy.fraction": 1} if options.on_policy else {}
    data = {"path": options.data, "val_path": options.data}
    config, mistakes = config_for(options.model, options.teacher, data, keys)
    may_differ = of_its_run and teachers and "data.tokenizer" not in given
    if may_differ and not mistakes and _has_chat_template(options.model):
        config = config.with_data(tokenizer="student")  # which has the template that it was trained in
    ranks, problems = check_here(config, mistakes, team)
    from nemo_kd.jobs.evaluate import answers_problems, evaluate, plan_evaluation

    problems += UserError(*answers_problems(options.answers)).problems if options.answers else []
    inherited = tuple(of_its_run.keys() - given.keys())
    result = evaluate(plan_evaluation(config, problems), ranks, inherited, options.speed, options.answers)
    width = max(16, *(len(name) + 1 for name in result))
    lines = (
        f"{name:{width}}{value:,.{0 if 'tokens' in name or 'examples' in name else 4}f}"
        for name, value in result.items()
    )
    print(json.dumps({"version": 1} | result) if options.json else "\n".join(lines))


def _misplaced(keys: list[str], options: argparse.Namespace) -> Iterator[Problem | str]:
    if options.on_policy and not _teachers(keys, options):
        yield "--on-policy needs a teacher to judge the model's answers. Name one with --teacher."
    if "score.function" not in keys:
        flags = {"--max-new-tokens": options.max_new_tokens, "--answers": options.answers}
        yield from (unused(flag, "without --score. Add that.") for flag, value in flags.items() if value is not None)
    elif not options.on_policy:
        used = ["on_policy.batch_size", *["on_policy.max_new_tokens"] * ("score.max_new_tokens" not in keys)]
        keys = [key for key in keys if key not in used]
    for key in keys:
        if has_trait(RunConfig, key, Trait.SAMPLING):
            yield from () if options.on_policy else [unused(key, "without --on-policy. Add that, or remove the key.")]
        elif not has_effect(RunConfig, key, "evaluate") and not (key != as_only_teacher(key) == "teacher.path"):
            yield unused(key, "on `evaluate`. Remove it.")


def _teachers(keys: Iterable[str], options: argparse.Namespace) -> tuple[str, ...]:
    """What the keys of each teacher begin with."""
    named = (key.rpartition(".")[0] + "." for key in keys if as_only_teacher(key) in ("teacher.path", "teacher.url"))
    return (*named, *["teacher."] * bool(options.teacher))


def _keys_of_its_run(model: str, teachers: tuple[str, ...]) -> dict[str, Any]:
    """A run's student is measured as that run read its data."""
    path = user_path(model).absolute()
    for folder in (path, *list(path.parents)[:2]) if path.exists() else ():
        if is_run(folder) and (folder / "config.yaml").is_file():
            settings = flattened(read_yaml(folder / "config.yaml"))
            names = (key for key in settings if has_trait(RunConfig, key, Trait.INHERITED) and settings[key] != {})
            keys = {key: settings[key] for key in names if key.startswith(teachers) or not key.startswith("teacher")}
            return keys | ({"data.chat_template": "none"} if settings.get("data.chat_template") == "none" else {})
    return {}


def _has_chat_template(model: str) -> bool:
    from nemo_kd.backends import open_any
    from nemo_kd.data.tokenizer import load_tokenizer

    folder = open_any(model).tokenizer_dir
    return bool(folder and load_tokenizer(folder, for_encoding=False).chat_template)
