"""Run `train` through nemo-run, here or on Slurm. Takes its keys, and `executor.*`."""

import sys

from nemo_kd.cli import command
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.executor import LaunchConfig
from nemo_kd.runs.placement import Placement


@command
def main(argv: list[str]) -> None:
    ready = []
    for job in read_command_line(argv, "launch", __doc__, LaunchConfig):
        from nemo_kd.launching.checks import checked

        trainer = job.config.trainer
        placement = Placement.planned(trainer.devices, trainer.num_nodes, job.config.parallel.fewest_ranks)
        ready.append((job.config.executor, placement, *checked(job, placement)))

    for executor, placement, config, plan in ready:
        from nemo_kd.launching.submit import submit
        from nemo_kd.runs.memory import memory_report

        if config.dry_run and plan:
            print(memory_report(plan, placement.world_size), end="\n\n")
        submit(config, executor, placement)


if __name__ == "__main__":
    sys.exit(main())
