"""The command line that `train`, `prepare`, `record` and `launch` share."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml

from nemo_kd.config.compose import compose, group_options
from nemo_kd.config.overrides import parse_override
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.section import Section
from nemo_kd.config.validation import keys_of, validate
from nemo_kd.errors import Problem, UserError, collecting, refuse
from nemo_kd.files.paths import user_path

Config = TypeVar("Config", bound=RunConfig)


def read_command_line(
    argv: list[str], name: str, purpose: str, schema: type[Config]
) -> list[tuple[Config, list[Problem]]]:
    """One config, or those of a `--multirun`. None after `--help` or `--cfg`, which only print.

    Each comes with its mistakes, to be reported together with those that only the files show.
    """
    parser = argparse.ArgumentParser(prog=f"nemo-kd {name}", description=purpose, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="a key or a group from the lists below")
    parser.add_argument("-h", "--help", action="store_true", help="show this")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config, and do nothing")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # it always is
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination of KEY=A,B in turn")
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", type=Path, help="a folder of your own groups")
    parser.add_argument("-cn", "--config-name", help="a YAML file of keys, such as a run's config.yaml")
    options = parser.parse_intermixed_args(argv)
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
    deleted = [override.key for override in overrides if override.deletes]
    config_file = _config_file(config_dir, options.config_name) if options.config_name else None

    jobs = []
    for index, choices in enumerate(itertools.product(*settings.values())):
        chosen = dict(zip(settings, choices, strict=True))
        values, found = compose(schema, chosen, deleted=deleted, config_dir=config_dir, config_file=config_file)
        if options.multirun and isinstance(values.get("out_dir"), str):
            values["out_dir"] = str(Path(values["out_dir"], str(index)))
        config, invalid = validate(schema, values)
        jobs.append((config, problems + found + invalid))
        if config.loss.target and config_dir and str(config_dir) not in sys.path:
            sys.path.append(str(config_dir))  # the user's divergence may lie beside its YAML
    if options.cfg:
        refuse(problem for _, found in jobs for problem in found if problem.kind != "missing")
        print(*(to_yaml(config) for config, _ in jobs), sep="---\n", end="")
        return []
    return jobs


def _config_file(config_dir: Path | None, name: str) -> Path:
    file = (config_dir or Path()) / user_path(name)
    return file if file.is_file() or file.suffix in (".yaml", ".yml") else file.with_name(f"{file.name}.yaml")


def to_yaml(config: Section) -> str:
    """What `--config-name` reads back as the same config."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(item) for key, item in value.items()}
        if isinstance(value, list):
            return [literal(item) for item in value]
        return value.replace("${", "\\${") if isinstance(value, str) else value

    return yaml.safe_dump(literal(config.model_dump(mode="json", by_alias=True)), sort_keys=False, allow_unicode=True)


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
