"""Calling a function on a rank, with the generator that `generate` would use there."""

from collections.abc import Callable
from typing import Any

from nemo_kd.backends import ModelFiles, frozen_model
from nemo_kd.commands.model_arguments import config_for
from nemo_kd.config.schema import RunConfig
from nemo_kd.jobs.generate.on_ranks import plan_generating
from nemo_kd.planning.checks import check_here
from nemo_kd.planning.inputs import teacher_files
from nemo_kd.processes.children import Rank

BATCH = 64


def with_generator(model: object, keys: dict[str, Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """The function gets a generator that never stops an answer early, the model's files, and the `arguments`."""
    config, _ = config_for(str(model), None, {}, keys)  # its complaints are about training
    ranks, problems = check_here(config, [], None)
    files = teacher_files(plan_generating(config, problems).student, config)
    return ranks.run(_on_a_rank, files, config, function, arguments)[0]


def _on_a_rank(rank: Rank, files: ModelFiles, config: RunConfig, function: Callable[..., Any], arguments: Any) -> Any:
    from nemo_kd import portable

    portable.install()
    from nemo_kd.modeling.payload import STUDENT
    from nemo_kd.training.trainer import load_frozen

    load_frozen(rank, config, files, model := frozen_model(files, config, STUDENT))
    return function(model.generator(files.architecture.vocab_size, (), BATCH), files, *arguments)
