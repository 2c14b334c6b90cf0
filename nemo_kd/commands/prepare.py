"""Do a run's downloading, tokenizing, pruning and converting ahead of time. Takes the same keys as `train`."""

import os

from nemo_kd.commands.shell import command
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.prune import PruneConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.files.paths import user_path
from nemo_kd.planning.checks import check
from nemo_kd.portable.importing import hide_gpus
from nemo_kd.processes.placement import END_CHAIN


@command
def main(argv: list[str]) -> None:
    requests = read_command_line(argv, "prepare", __doc__, RunConfig)
    if os.environ.get("NVIDIA_VISIBLE_DEVICES") == "void":  # NVIDIA's container with no driver, as `launch` starts it
        hide_gpus()
    for spec in [check("train", _before_recording(each.config), each.mistakes) for each in requests]:
        print(spec.data.summary())
        if not spec.config.dry_run:
            if _is_better_pruned_on_a_gpu(spec.config):
                print("Pruning on so many tokens is left to the first job with a GPU.")
            elif not spec.saved.step:
                spec.prepare(["student_weights"])
            spec.prepare(["teacher_weights"])
            print(f"Ready to train, with cache_dir={spec.config.cache}")


def _is_better_pruned_on_a_gpu(config: RunConfig) -> bool:
    """A cut alone, at the default token counts, suits a CPU. With more, a chain's first job might never finish."""
    prune, usual = config.student.prune, PruneConfig()
    is_raised = prune.depth_tokens > usual.depth_tokens or prune.width_tokens > usual.width_tokens
    is_raised |= prune.requested and (prune.refit or bool(prune.parameters))
    return is_raised and config.trainer.accelerator == "gpu" and END_CHAIN in os.environ


def _before_recording(config: RunConfig) -> RunConfig:
    """If the recording is still to be made, prepare the teacher for that."""
    teacher = config.teacher
    if not (teacher.logits and teacher.path) or any(user_path(teacher.logits).glob("shard_*")):
        return config
    return config.model_copy(update={"teacher": teacher.model_copy(update={"logits": None})})
