"""A real one-node Slurm on loopback, in a scratch folder."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.training_runs import free_port, wait_for


@contextlib.contextmanager
def running_slurm():
    """The environment in which Slurm's commands reach it."""
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if missing := [name for name in programs if not shutil.which(name, path=environment["PATH"])]:
        pytest.skip(f"needs Slurm, and {', '.join(missing)} are not installed")
    if os.geteuid():
        pytest.skip("needs root, to start slurmd")

    scratch = Path(tempfile.mkdtemp(prefix="slurm"))  # short, for the socket's sake
    scratch.chmod(0o755)
    (scratch / "key").write_bytes(os.urandom(128))
    (scratch / "key").chmod(0o600)
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": getpass.getuser(),
        "AuthInfo": f"socket={scratch}/munge,cred_expire=5",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        **{f"{daemon}Port": free_port() for daemon in ("Slurmctld", "Slurmd")},
        **{key: scratch / key for key in ("StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile")},
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "GresTypes": "gpu",
    }
    # The second node never starts. It is there to be asked about.
    nodes = f"""
        NodeName={host} NodeAddr=127.0.0.1 CPUs=2
        NodeName=big NodeAddr=127.0.0.1 Port={free_port()} CPUs=48 RealMemory=400000 Gres=gpu:h100:8 State=DOWN
        PartitionName=cpu Nodes={host} Default=YES
        PartitionName=gpu Nodes=big
        PartitionName=batch Nodes=big
    """
    (scratch / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()) + nodes)
    for key in ("StateSaveLocation", "SlurmdSpoolDir"):
        settings[key].mkdir()
    environment["SLURM_CONF"] = str(scratch / "slurm.conf")
    files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{flag}={scratch / name}" for flag, name in files.items())]

    daemons = []
    try:
        with (scratch / "log").open("w") as log:
            for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
                daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
                wait_for((scratch / "munge").exists, 30)
        wait_for(lambda: b"idle" in subprocess.run(["sinfo"], env=environment, capture_output=True).stdout, 60)
        yield environment
    finally:
        subprocess.run(["scancel", "--signal=KILL", "--full", "--partition=cpu"], env=environment, timeout=60)
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(scratch, ignore_errors=True)
