"""What `evaluate` and `generate` share: they name a model and data by arguments, and take some of `train`'s keys."""

import argparse
import itertools
import re
from collections.abc import Iterable
from typing import Any

from nemo_kd.config.compose import Composer
from nemo_kd.config.keys import keys_of, validate
from nemo_kd.config.overrides import parse_override
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import is_url
from nemo_kd.errors import Problem

_KEY = re.compile(r"(?:(?:data|parallel|trainer|teachers?|student|on_policy|score)\.[\w.-]+|cache_dir|seed)=")


def model_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"nemo-kd {name}", description=description)
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face id, a checkpoint, or a run's out_dir" + ", or an API's URL" * (name == "generate"),
    )
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="`train`'s keys for the data and the layout")
    return parser


def parse_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """`--data` takes every word that follows it, so the keys among those are given back."""
    options = parser.parse_intermixed_args(argv)
    if paths := options.data:
        options.keys += filter(_KEY.match, paths[1:])
        options.data = [paths[0], *itertools.filterfalse(_KEY.match, paths[1:])]
    return options


def read_keys(arguments: Iterable[str]) -> dict[str, Any]:
    given = (parse_override(argument, keys_of(RunConfig), sweeps=False) for argument in arguments)
    return {override.key: None if override.deletes else override.choices[0] for override in given}


def config_for(
    model: str | None, teacher: str | None, data: dict[str, Any], keys: dict[str, Any]
) -> tuple[RunConfig, list[Problem]]:
    """`data` goes under `data.` as it is."""
    values, problems = Composer(RunConfig).compose({"recipe": None} | keys)
    values["student"]["path"] = model
    values["teacher"] |= {"url" if is_url(teacher) else "path": teacher}
    values["data"] |= data
    config, invalid = validate(RunConfig, values)
    return config, [each for each in problems + invalid if (each.key, each.kind) != ("teacher.path", "missing")]
