"""Run `train` through nemo-run, here or on Slurm. Takes its keys, and `executor.*`."""

import sys

from nemo_kd.cli import command
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.executor import LaunchConfig
from nemo_kd.launching.checks import checked


@command
def main(argv: list[str]) -> None:
    for launch in [checked(*job) for job in read_command_line(argv, "launch", __doc__, LaunchConfig)]:
        from nemo_kd.launching.submit import submit
        from nemo_kd.planning.memory import memory_report

        if launch.config.dry_run and launch.spec:
            print(memory_report(launch.spec, launch.placement.world_size), end="\n\n")
        submit(launch)


if __name__ == "__main__":
    sys.exit(main())
