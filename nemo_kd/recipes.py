"""nemo-run recipes: NeMo's `distillation_recipe`, and a function for each preset that `recipe=NAME` offers."""

import functools
import math
import tempfile
from pathlib import Path
from typing import Any

import fiddle
import nemo_run as run

from nemo_kd.commands import from_python, train
from nemo_kd.config.command_line import read_command_line, to_yaml
from nemo_kd.config.compose import group_options
from nemo_kd.config.keys import Section
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import refuse

_PRESETS = group_options(None)["recipe"]

__all__ = ["distillation_recipe"]
__all__ += _PRESETS


def __getattr__(name: str) -> Any:
    if name not in _PRESETS:
        raise AttributeError(f"nemo_kd.recipes has no {name!r}. It has {', '.join(__all__)}.")
    return functools.partial(preset, name)


def __dir__() -> list[str]:
    return __all__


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


def distillation_recipe(
    student_model_path: str,
    teacher_model_path: str,
    distillation_config_path: str | None = None,
    dir: str | None = None,
    name: str = "default",
    num_nodes: int = 1,
    num_gpus_per_node: int = 8,
) -> run.Partial:
    """NeMo's trainer, optimizer, logger and batch sizes, to edit as usual.

    In place of NeMo's mock data stands a `PreTrainingDataModule` with no paths: set `recipe.data.paths`, or replace
    `recipe.data`. It has the models' own tokenizer.
    """
    from nemo_kd.distillation.api import distill, own_tokenizer  # before NeMo: it prepares Megatron's import

    # isort: split
    from nemo.collections import llm
    from nemo.collections.llm.modelopt.recipes.distillation_recipe import distillation_recipe as stock_recipe

    paths = (student_model_path, teacher_model_path, distillation_config_path)
    recipe = stock_recipe(*paths, dir=dir, name=name, num_nodes=num_nodes, num_gpus_per_node=num_gpus_per_node)
    fiddle.update_callable(recipe, distill)
    fiddle.update_callable(recipe.data, llm.PreTrainingDataModule)
    recipe.data.tokenizer = run.Config(own_tokenizer, student_model_path, teacher_model_path)
    recipe.trainer.accelerator = "auto"
    strategy = recipe.trainer.strategy  # NeMo's splits each layer eight ways, however few the devices
    strategy.tensor_model_parallel_size = math.gcd(strategy.tensor_model_parallel_size, num_nodes * num_gpus_per_node)
    return recipe
