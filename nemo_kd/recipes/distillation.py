"""NeMo's distillation recipe, running `nemo_kd.distill`."""

import math

import fiddle
import nemo_run as run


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
