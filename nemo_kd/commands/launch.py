"""Run `train` through nemo-run, here or on Slurm. Takes its keys, and `executor.*`."""

import shlex
from pathlib import Path

from nemo_kd.commands.shell import command
from nemo_kd.commands.train import announce_job, begin_sweep, conclude_sweep
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.executor import LaunchConfig
from nemo_kd.launching.checks import checked


@command
def main(argv: list[str]) -> None:
    requests = read_command_line(argv, "launch", __doc__, LaunchConfig)
    launches = [checked(each.config, each.mistakes) for each in requests]
    begin_sweep(requests)
    for number, launch in enumerate(launches, 1):
        from nemo_kd.jobs.train.memory import memory_report
        from nemo_kd.launching.submit import submit

        announce_job(requests, number)
        if launch.config.dry_run and launch.plan:
            print(memory_report(launch.plan, launch.placement.world_size), end="\n\n")
        submit(launch)

    queued = [each.config for each in requests if each.swept and each.config.executor.name == "slurm"]
    if not queued:
        conclude_sweep(requests)
    elif not queued[0].dry_run:
        folder = Path(queued[0].executor.on_host(queued[0].out_dir or "")).parent
        print(f"\nThe runs are queued side by side. To see how they stand: nemo-kd compare {shlex.quote(str(folder))}")
