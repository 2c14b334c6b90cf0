"""The command line that `train`, `prepare`, `record` and `launch` share."""

import argparse
import contextlib
import functools
import itertools
import json
import logging
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import yaml

from nemo_kd.config.compose import Composer, group_options
from nemo_kd.config.keys import Section, keys_of, validate, values_of
from nemo_kd.config.overrides import as_override, as_printed, parse_override
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.sweep import numbered
from nemo_kd.errors import Problem, UserError, collecting, did_you_mean, refuse
from nemo_kd.files.paths import user_path

log = logging.getLogger(__name__)

_INFO = ("plugins", "searchpath", "defaults-tree", "defaults")
Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class Invocation(Generic[Config]):
    """One job, as a command line asks for it."""

    config: Config
    mistakes: list[Problem]  # to be reported together with those that only the files show
    typed: Collection[str] = ()  # the keys and groups that the command line itself gives
    swept: str | None = None  # in a sweep, the overrides that set it apart


def read_command_line(argv: list[str], name: str, purpose: str, schema: type[Config]) -> list[Invocation[Config]]:
    """One job, or those of a `--multirun`. None after `--help`, `--cfg` or `--info`, which only print."""
    parser = _parser(name, purpose)
    options = parser.parse_intermixed_args(argv)
    if options.info not in (None, "all", "config", *_INFO):  # `--info KEY=VALUE`
        options.overrides, options.info = [options.info, *options.overrides], "all"
    config_dir = options.config_dir and user_path(options.config_dir).absolute()
    if config_dir and not config_dir.is_dir():
        raise UserError(f"--config-dir {options.config_dir} is not a folder. Check the path.")
    if options.help:
        print(parser.format_help(), *_help(schema, config_dir), sep="\n")
        return []

    overrides, known = [], keys_of(schema)
    problems: list[Problem] = []
    for argument in options.overrides:
        with collecting(problems):
            overrides.append(parse_override(argument, known, sweeps=options.multirun))
    settings = {override.key: override.choices for override in overrides if not override.deletes}
    config_file = _config_file(config_dir, options.config_name) if options.config_name else None
    composer = Composer(schema, config_dir, config_file, [override for override in overrides if override.deletes])

    requests = []
    for index, choices in enumerate(itertools.product(*settings.values())):
        chosen = dict(zip(settings, choices, strict=True))
        named = ",".join(as_override(key, chosen[key]) for key in sorted(chosen) if "${" not in str(chosen[key]))
        config, mistakes = _job_config(schema, composer, chosen, num=index, override_dirname=named)
        swept = " ".join(as_override(key, as_printed(key, chosen[key])) for key in chosen if settings[key][1:])
        requests.append(Invocation(config, problems + mistakes, list(chosen), swept if options.multirun else None))
        if (config.loss.target or config.score.users_function) and config_dir and str(config_dir) not in sys.path:
            sys.path.append(str(config_dir))  # the user's code may lie beside its YAML
    if options.multirun:
        folders = numbered([request.config for request in requests])
        requests = [
            replace(request, config=request.config.model_copy(update={"out_dir": folder}))
            for request, folder in zip(requests, folders, strict=True)
        ]
    if not (options.cfg or options.info or options.package):
        return requests

    refuse(problem for request in requests for problem in request.mistakes if problem.kind != "missing")
    for info in (info for info in _INFO if options.info in (info, "all")):
        composer.show(info, {key: choices[0] for key, choices in settings.items()})
    if options.info not in _INFO:
        print(*(to_yaml(request.config, options.package) for request in requests), sep="---\n", end="")
    return []


def _job_config(
    schema: type[Config], composer: Composer, typed: dict[str, Any], **job: Any
) -> tuple[Config, list[Problem]]:
    """A key of a file or a preset gets its default again if it is the command line that leaves it no effect."""
    values, found = composer.compose(typed, **job)

    def idle_keys(config: RunConfig, problems: list[Problem]) -> set[str]:
        idle = (each.key for each in (*problems, *config.training_problems()) if each.kind == "unused")
        groups, usual = [re.sub(r"\.\*|=.*", "", key) for key in idle], values_of(schema())
        changed = (key for key, value in values_of(config).items() if value != usual.get(key, value))
        return {key for key in changed if _overlaps(key, groups) and not _overlaps(key, typed)}

    @functools.cache
    def idle_by_themselves() -> set[str]:
        files = {key: option for key, option in typed.items() if not _overlaps(key, schema.model_fields)}
        with contextlib.suppress(UserError):  # they may leave a value for the command line to give
            return idle_keys(*validate(schema, replace(composer, deletions=()).compose(files, **job)[0]))
        return set()

    while True:
        config, problems = validate(schema, values)
        idle = idle_keys(config, problems) if all(each.kind in ("unused", "missing") for each in problems) else set()
        if not (idle := idle and idle - idle_by_themselves()):
            return config, found + problems
        log.info("With these arguments, %s would have no effect, and is left out.", ", ".join(sorted(idle)))
        for *sections, name in (key.split(".") for key in idle):
            if functools.reduce(dict.__getitem__, sections, values).pop(name, None) is None:
                return config, found + problems  # it was given under another name


def _overlaps(key: str, others: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def _parser(name: str, purpose: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"nemo-kd {name}", description=purpose, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="a key or a group from the lists below")
    parser.add_argument("-h", "--help", action="store_true", help="show this")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config, and do nothing")
    parser.add_argument("-p", "--package", metavar="KEY", help="print only this part of the config")
    parser.add_argument(
        "-i", "--info", nargs="?", const="all", help=f"print how the config is composed: {', '.join(_INFO)} or config"
    )
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # it always is
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("-r", "--run", action="store_true", help=argparse.SUPPRESS)
    mode.add_argument("-m", "--multirun", action="store_true", help="run each combination of KEY=A,B")
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", type=Path, help="a folder of your own groups")
    parser.add_argument("-cn", "--config-name", help="a YAML file of keys, such as a run's config.yaml")
    return parser


def _config_file(config_dir: Path | None, name: str) -> Path:
    file = (config_dir or Path()) / user_path(name)
    return file if file.is_file() or file.suffix in (".yaml", ".yml") else file.with_name(f"{file.name}.yaml")


def to_yaml(config: Section, package: str | None = None) -> str:
    """What `--config-name` reads back as the same config, or as its part `package`."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(item) for key, item in value.items()}
        if isinstance(value, list):
            return [literal(item) for item in value]
        return value.replace("${", "\\${") if isinstance(value, str) else value

    values = literal(config.model_dump(mode="json", by_alias=True))
    for name in package.split(".") if package and package != "_global_" else ():
        if not isinstance(values, dict) or name not in values:
            near = did_you_mean(name, values if isinstance(values, dict) else ())
            raise UserError(f"--package {package} is not in the config.{near}")
        values = values[name]
    header = f"# @package {package}\n" if package and isinstance(values, dict) else ""
    return header + yaml.safe_dump(values, sort_keys=False, allow_unicode=True).removesuffix("...\n")


def described_keys(schema: type[Section]) -> Iterator[tuple[str, str, str]]:
    """Each key with its default and its meaning."""
    for key, field in keys_of(schema).items():
        default = field.get_default(call_default_factory=True)
        yield key, default if isinstance(default, str) else json.dumps(default), field.description or ""


def _help(schema: type[Section], config_dir: Path | None) -> Iterator[str]:
    yield "groups:"
    for group, options in sorted(group_options(config_dir).items()):
        if group == "recipe" or group in schema.model_fields or config_dir:
            yield f"  {group}={'|'.join(options)}"
    yield "\nkeys, with their defaults:"
    for key, default, meaning in described_keys(schema):
        yield f"  {key}={default}\n      {meaning}"
