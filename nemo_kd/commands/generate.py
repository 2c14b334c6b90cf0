"""Have a model or a chat API answer a file of prompts, which gives training data, or print its answer to one prompt."""

import argparse
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nemo_kd.commands.model_arguments import config_for, model_parser, parse_arguments, read_keys
from nemo_kd.commands.shell import command
from nemo_kd.config.keys import Trait, has_effect, has_trait
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import is_url
from nemo_kd.config.training import OnPolicyConfig
from nemo_kd.errors import Problem, UserError, refuse, unused
from nemo_kd.files.paths import user_path
from nemo_kd.planning.checks import check_here, refuse_mistakes
from nemo_kd.processes.team import Team, lead_or_follow

if TYPE_CHECKING:
    from nemo_kd.jobs.generate.answerer import Answerer

_FLAGS = {
    "max_new_tokens": (int, "N", "the longest answer"),
    "temperature": (float, "T", "0 takes the likeliest token"),
    "top_p": (float, "P", "sample only from the likeliest tokens that together have this probability"),
    "batch_size": (int, "N", "the most answers that a replica writes, or an API is asked for, at once"),
}
_FLAG_OF = {f"on_policy.{name}": f"--{name.replace('_', '-')}" for name in _FLAGS}
_OF_A_LOCAL_MODEL = (
    *("parallel.", "trainer.", "student.", "teacher.backend", "teacher.shards", "teacher.real_quant_cfg"),
    *("data.tokenizer", "data.seq_length", "data.reasoning"),
)


def _parser() -> argparse.ArgumentParser:
    parser = model_parser("generate", __doc__)
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--data", nargs="+", metavar="PATH", help="rows of prompts, in any form that training takes")
    asked.add_argument("--prompt", metavar="TEXT", help="print one answer, through the chat template if there is one")
    parser.add_argument("--out", metavar="FILE.jsonl", help="for the answered rows; the same command resumes it")
    for flag, (name, (kind, metavar, meaning)) in zip(_FLAG_OF.values(), _FLAGS.items(), strict=True):
        default = OnPolicyConfig.model_fields[name].default
        parser.add_argument(flag, type=kind, metavar=metavar, help=f"{meaning} (default: {default:g})")
    return parser


@command
def main(argv: list[str]) -> int:
    return lead_or_follow(functools.partial(_generate, parse_arguments(_parser(), argv)), starts_ranks=True)


def _generate(options: argparse.Namespace, team: Team | None) -> None:
    keys = read_keys(options.keys)
    flags = {f"on_policy.{name}": value for name in _FLAGS if (value := getattr(options, name)) is not None}
    refuse(f"{_FLAG_OF[key]} and {key} are the same setting. Remove one." for key in flags if key in keys)
    try:
        refuse(_misplaced(keys | flags, options))
        config, mistakes = _config(keys | flags, options)
        answerer = (_through_api if is_url(options.model) else _on_ranks)(config, mistakes, team)
        from nemo_kd.jobs.generate import answer_prompt, answer_rows

        if options.data:
            answer_rows(answerer, user_path(options.out).resolve())
        else:
            answer_prompt(answerer, options.prompt)
    except UserError as error:
        names = {"data.path": "--data", "student.path": "MODEL", "teacher.url": "MODEL"}
        names |= {k: v for k, v in _FLAG_OF.items() if k not in keys}
        raise type(error)(*(each._replace(text=_as_typed(each.text, names)) for each in error.problems)) from error


def _on_ranks(config: RunConfig, mistakes: list[Problem], team: Team | None) -> "Answerer":
    ranks, problems = check_here(config, mistakes, team)
    from nemo_kd.jobs.generate.on_ranks import OnRanks, plan_generating

    return OnRanks(plan_generating(config, problems), ranks)


def _through_api(config: RunConfig, mistakes: list[Problem], team: Team | None) -> "Answerer":
    refuse_mistakes(config, mistakes)
    from nemo_kd.jobs.generate.through_api import ThroughApi

    return ThroughApi(config)


def _misplaced(keys: dict[str, Any], options: argparse.Namespace) -> Iterator[Problem | str]:
    if not options.data:
        yield from () if options.out is None else [unused("--out", "with --prompt, which prints. Remove it.")]
    elif not options.out:
        yield "--data needs --out. Name a .jsonl file for the answered rows."
    elif not options.out.lower().endswith(".jsonl"):
        yield f"--out {options.out} must end in .jsonl, as the rows are JSON lines. Change its name."
    for key in keys:
        if not has_effect(RunConfig, key, "generate") or key.startswith("teachers"):
            yield unused(key, "on `generate`. Remove it.")
        elif is_url(options.model) and (key.startswith(_OF_A_LOCAL_MODEL) or key == "data.chat_template"):
            yield unused(key, "on a model behind an API. Remove it.")
        elif not options.data and has_trait(RunConfig, key, Trait.FOR_ROWS):
            yield unused(key, "with --prompt. Remove it.")
        elif key == "seed" and keys.get("on_policy.temperature") == 0:
            yield unused(key, "at temperature 0, which takes the likeliest token. Remove it.")


def _config(keys: dict[str, Any], options: argparse.Namespace) -> tuple[RunConfig, list[Problem]]:
    student, teacher = (None, options.model) if is_url(options.model) else (options.model, None)
    config, mistakes = config_for(student, teacher, {"path": options.data}, keys | {"on_policy.fraction": 1})
    # A length that is valid in itself is only a limit here, so the layout need not divide it.
    is_a_length = config.data.length == keys.get("data.seq_length")
    waived = [
        ("data.path", "missing"),
        ("student.path", "missing"),
        *((f"teacher.{name}", "unused") for name in ("backend", "shards", "real_quant_cfg", "system_prompt")),
        *[("data.seq_length", "invalid")] * is_a_length,
    ]
    return config, [each for each in mistakes if (each.key, each.kind) not in waived]


def _as_typed(text: str, names: dict[str, str]) -> str:
    """The checks speak of `train`'s keys, for which this command has arguments."""
    for key, name in names.items():
        text = text.replace(f"{key}=", f"{name} ").replace(key, name)
    return text.replace("the student's", "the model's")
