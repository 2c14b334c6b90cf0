"""Do a run's downloading, tokenizing, pruning and converting ahead of time. Takes the same keys as `train`."""

import os
from typing import Any

from nemo_kd.commands.shell import command
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.files.paths import user_path
from nemo_kd.planning.checks import refuse_mistakes
from nemo_kd.portable.startup import hide_gpus


@command
def main(argv: list[str]) -> None:
    requests = read_command_line(argv, "prepare", __doc__, RunConfig)
    if os.environ.get("NVIDIA_VISIBLE_DEVICES") == "void":  # as `launch` starts a job that has asked for no GPU
        hide_gpus()
    configs = [_before_recording(each.config) for each in requests]
    for config, request in zip(configs, requests, strict=True):
        refuse_mistakes(config, request.mistakes)
    from nemo_kd.jobs.train.ahead import prepare_ahead
    from nemo_kd.jobs.train.plan import plan_training

    for plan in list(map(plan_training, configs)):  # all are checked before any is prepared
        prepare_ahead(plan)


def _before_recording(config: RunConfig) -> RunConfig:
    """If the recording is still to be made, prepare the teacher for that."""

    def as_now(keys: Any) -> Any:
        is_to_come = keys.logits and (keys.path or keys.url) and not any(user_path(keys.logits).glob("shard_*"))
        return keys.model_copy(update={"logits": None}) if is_to_come else keys

    several = {name: as_now(keys) for name, keys in config.teachers.items()}
    return config.model_copy(update={"teacher": as_now(config.teacher), "teachers": several})
