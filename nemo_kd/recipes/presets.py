"""The presets of `conf/recipe`, as recipes that run `train`."""

import tempfile
from pathlib import Path
from typing import Any

import nemo_run as run

from nemo_kd.commands import from_python, train
from nemo_kd.config.command_line import read_command_line, to_yaml
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.section import Section
from nemo_kd.errors import refuse


def preset(name: str, *overrides: str) -> run.Partial:
    """The run of `train recipe=NAME OVERRIDES...`. Its keys stay open: `recipe.config.parallel.tp = 2`."""
    (request,) = read_command_line([f"recipe={name}", *overrides], "train", "", RunConfig)
    refuse(problem for problem in request.mistakes if problem.kind != "missing")
    return run.Partial(run_training, config=_editable(request.config))


def _editable(section: Section) -> run.Config:
    values: dict[str, Any] = section.model_dump(by_alias=True, exclude_defaults=True)
    values |= {name: _editable(value) for name, value in section if isinstance(value, Section)}
    return run.Config(type(section), **values)


def run_training(config: RunConfig) -> from_python.Result | None:
    """A dry run has no result."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "config.yaml")
        file.write_text(to_yaml(config), encoding="utf-8")
        arguments = ["--config-name", str(file)]
        if not config.dry_run:
            return from_python.run(*arguments)
        if status := train.main(arguments):
            raise SystemExit(status)
        return None
