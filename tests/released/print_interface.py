"""Prints, as JSON, what programs may rely on in whichever `nemo_kd` is on the path."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import re
from pathlib import Path

import nemo_kd
from nemo_kd.__main__ import COMMANDS


def printed(command, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        importlib.import_module(f"nemo_kd.{command}").main(list(arguments))
    return output.getvalue()


def describe_command(command):
    """Its flags with their choices, and its groups and keys with their defaults."""
    parsers, format_help = [], argparse.ArgumentParser.format_help
    argparse.ArgumentParser.format_help = lambda self: parsers.append(self) or format_help(self)
    text = printed(command, "--help")
    argparse.ArgumentParser.format_help = format_help
    yield command
    for action in parsers[0]._actions:
        for flag in action.option_strings or [action.metavar or action.dest]:
            yield f"{command} {flag}, nargs={action.nargs}"
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
    for key, values in re.findall(r"^  ([\w.]+)=(.*)", text, re.M):
        yield from (f"{command} {key}={value}" for value in values.split("|"))


def describe(name, value):
    """A parameter's line holds all that a caller depends on: its name, its position and its default."""
    yield name
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif callable(value):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            default = re.sub(r"0x\w+", "", repr(parameter.default))
            yield f"{name}({parameter.name}={default})"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name}({parameter.name} at {position})"
            if parameter.default is parameter.empty and "VAR_" not in parameter.kind.name:
                yield f"{name} requires {parameter.name}"
    if inspect.isclass(value):
        for member, attribute in vars(value).items():
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", attribute if inspect.isfunction(attribute) else None)


with contextlib.redirect_stdout(io.StringIO()):  # NeMo prints as it is imported
    lines = [*describe("nemo_kd", nemo_kd), *(line for command in COMMANDS for line in describe_command(command))]
print(json.dumps({"package": str(Path(nemo_kd.__file__).parents[1]), "interface": lines}))
