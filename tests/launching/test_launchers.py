"""The same run, started by Slurm, by torchrun and by nemo-run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nemo_kd.runs.folder import RunFolder
from tests.training_runs import arguments, assert_same_run, free_port, rows, run_train, succeed, wait_for

pytestmark = pytest.mark.stack
LAUNCH = [sys.executable, "-m", "nemo_kd.launch"]


@pytest.mark.slurm
@pytest.mark.exhaustive
def test_a_slurm_job_that_is_signalled_and_submitted_again_equals_the_local_run(job, slurm, tmp_path):
    keys = job | {"trainer.accelerator": "cpu", "parallel.pp": 2, "trainer.max_steps": 80}
    run = tmp_path / """it's a "run" $(touch hacked)"""
    executor = {"executor": "slurm", "executor.partition": "cpu", "executor.env.HF_TOKEN": "hf_very_secret"}
    executor |= {"executor.prepare.enabled": False}
    executor |= {"executor.env.NEMO_KD_TEST": "a b,'c'", "executor.job_dir": tmp_path / "jobs", "out_dir": run}

    def submit(more):
        printed = succeed([*LAUNCH, *arguments(keys, executor, more)], env=slurm, cwd=tmp_path)
        return re.findall(r"Submitted job (\d+)\. Its log is (.*)", printed)

    def queue():
        return succeed(["squeue", "--noheader"], env=slurm)

    ((number, log),) = submit({})
    wait_for(lambda: rows(run) or not queue())
    task = next(
        pid for pid in re.findall(r"^(\d+)", succeed(["scontrol", "listpids", number], env=slurm), re.M) if _trains(pid)
    )
    variables = Path(f"/proc/{task}/environ").read_bytes().split(b"\0")
    succeed(["scancel", number], env=slurm)
    wait_for(lambda: not queue())
    assert {b"HF_TOKEN=hf_very_secret", b"NEMO_KD_TEST=a b,'c'"} <= set(variables)
    assert "Saved step" in Path(log).read_text()
    assert RunFolder(run).steps() == [len(rows(run))] and len(rows(run)) < 80

    (_, log), (_, unneeded) = submit({"executor.jobs": 2})
    wait_for(lambda: not queue())
    assert "The chain ends here, as the run is finished" in Path(log).read_text() and not Path(unneeded).exists()
    assert_same_run(run, run_train(tmp_path / "local", keys))
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hf_very_secret" in file.read_bytes()]
    assert not list(tmp_path.rglob("hacked"))


def _trains(pid):
    command = Path(f"/proc/{pid}/cmdline")
    return command.exists() and b"nemo_kd.train" in command.read_bytes()


def test_two_torchrun_agents_as_two_nodes(job, finished, tmp_path):
    meet = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    keys = {"out_dir": tmp_path / "run", "trainer.num_nodes": 2, "trainer.accelerator": "cpu"}
    train = ["-m", "nemo_kd.train", *arguments(job, keys)]
    agents = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *meet, f"--node-rank={node}", *train],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in range(2)
    ]
    try:
        assert [agent.wait() for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert_same_run(tmp_path / "run", finished, tolerance=1e-4)


@pytest.mark.exhaustive
def test_the_local_executor(job, finished, tmp_path):
    home = {"NEMORUN_HOME": str(tmp_path / "home")}
    printed = succeed([*LAUNCH, *arguments(job, {"out_dir": "run"})], env=os.environ | home, cwd=tmp_path)
    assert "student after" in printed
    assert_same_run(tmp_path / "run", finished)
