"""Run `train` through nemo-run, here or on Slurm. Takes its keys, and `executor.*`."""

import shlex
from pathlib import Path

from nemo_kd.commands.shell import command
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.executor import LaunchConfig
from nemo_kd.jobs.sweep import announce, begin, conclude
from nemo_kd.launching.checks import checked


@command
def main(argv: list[str]) -> None:
    requests = read_command_line(argv, "launch", __doc__, LaunchConfig)
    launches = [checked(each.config, each.mistakes) for each in requests]
    begin(requests)
    for number, launch in enumerate(launches, 1):
        from nemo_kd.jobs.train.memory import memory_report
        from nemo_kd.launching.submit import submit

        announce(requests, number)
        if launch.config.dry_run and launch.spec:
            print(memory_report(launch.spec, launch.placement.world_size), end="\n\n")
        submit(launch)

    queued = [each.config for each in requests if each.swept and each.config.executor.name == "slurm"]
    if not queued:
        conclude(requests)
    elif not queued[0].dry_run:
        folder = Path(queued[0].executor.on_host(queued[0].out_dir or "")).parent
        print(f"\nThe runs are queued side by side. To see how they stand: nemo-kd compare {shlex.quote(str(folder))}")
