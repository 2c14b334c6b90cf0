"""Chains of jobs, and what they ask for, on a real Slurm."""

import io
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from nemo_kd import launch
from tests.launching.loopback_hub import NAME, TOKEN
from tests.tiny import tiny_hf
from tests.training_runs import arguments, assert_same_run, run_train, succeed, wait_for

pytestmark = [pytest.mark.stack, pytest.mark.slurm]


def submit(environment, tmp_path, *keys):
    """Each job's number and log."""
    slurm = {"executor": "slurm", "executor.job_dir": tmp_path / "jobs", "trainer.accelerator": "cpu"}
    printed = succeed([sys.executable, "-m", "nemo_kd.launch", *arguments(slurm, *keys)], env=environment, cwd=tmp_path)
    return [(number, Path(log)) for number, log in re.findall(r"Submitted .*job (\d+)\. Its log is (.*)", printed)]


def states(slurm, jobs):
    wait_for(lambda: not succeed(["squeue", "--noheader"], env=slurm), seconds=360)
    return [re.search(r"JobState=(\w+)", succeed(["scontrol", "show", "job", job], env=slurm))[1] for job, _ in jobs]


@pytest.mark.exhaustive
def test_jobs_with_no_home_and_a_new_copy_of_the_teacher_give_the_unbroken_run(job, slurm, hub, tmp_path):
    teacher, login_home = shutil.copytree(job["teacher.path"], tmp_path / "teacher"), tmp_path / "login"
    commit = hub.push(job["student.path"])
    (login_home / ".cache/huggingface").mkdir(parents=True)
    (login_home / ".cache/huggingface/token").write_text(TOKEN)
    python = tmp_path / "python"
    python.write_text(
        f"""#!/bin/bash
        export HOME=$(mktemp -d -p {tmp_path})
        [ "$HF_TOKEN" = "$(cat {tmp_path}/unmounted/.cache/huggingface/token)" ] || exit 9
        [ "$SLURM_JOB_END_TIME" -gt "$SLURM_JOB_START_TIME" ] || exit 8  # a container couldn't ask squeue
        rm -r {teacher} && cp -r {job["teacher.path"]} {teacher}
        mkdir {tmp_path}/out_of_time 2>/dev/null && kill -USR1 $$  # what Slurm sends shortly before the limit
        exec {shlex.quote(sys.executable)} "$@"
        """
    )
    python.chmod(0o755)
    run, steps = tmp_path / "nemo_runs" / "100% it's", {"trainer.max_steps": 3}
    keys = {"teacher.path": teacher, "student.path": NAME, "out_dir": run, "cache_dir": tmp_path / "cache"}
    keys |= {"executor.jobs": 3, "executor.python": python, "checkpoint.margin_seconds": 10**6}  # one step in each job
    environment = {name: value for name, value in slurm.items() if not name.startswith(("HF_", "NEMO_KD", "XDG_"))}

    succeed(["scontrol", "update", "partition=cpu", "state=down"], env=slurm)
    try:
        jobs = submit(environment | hub.variables | {"HOME": str(login_home)}, tmp_path, job, steps, keys)
        login_home.rename(tmp_path / "unmounted")
        hub.push(tiny_hf(tmp_path / "newer", seed=9, num_hidden_layers=2))
    finally:
        succeed(["scontrol", "update", "partition=cpu", "state=up"], env=slurm)

    assert states(slurm, jobs) == ["COMPLETED"] * 4
    logs = [log.read_text() for _, log in jobs]
    assert {log.parent for _, log in jobs} == {run / "logs"}
    assert "Restarts=1" in succeed(["scontrol", "show", "job", jobs[0][0]], env=slurm)
    assert "Ready to train" in logs[0] and "Saved step 1" in logs[1] and "Resuming from step 2" in logs[3]
    assert_same_run(run, run_train(tmp_path / "unbroken", job, steps, {"trainer.accelerator": "cpu"}))
    assert f"{NAME}@{commit}" in (run / "config.yaml").read_text()
    assert hub.downloads.count("model.safetensors") == 2  # on the login node, and for the whole chain
    assert len(list(tmp_path.glob("cache/weights/*/weights"))) == 2
    assert [file.name for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()] == [
        "token"
    ]


@pytest.mark.exhaustive
def test_a_loss_that_is_not_finite_ends_the_chain(job, slurm, tmp_path):
    keys = {"optim.lr": 1e30, "out_dir": tmp_path / "run", "executor.jobs": 3, "executor.prepare.enabled": False}
    jobs = submit(slurm, tmp_path, job, keys)
    first, *later = states(slurm, jobs)
    assert first == "FAILED" and set(later) <= {"CANCELLED", "FAILED"} and later[0] == "CANCELLED"
    assert re.search(r"(?s)is (nan|inf).*The chain ends here", jobs[0][1].read_text())
    assert [log for _, log in jobs[1:] if log.exists() and "Starting" in log.read_text()] == []


@pytest.fixture
def launch_here(job, slurm, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_CONF", slurm["SLURM_CONF"])
    monkeypatch.setattr("sys.stdin", io.StringIO())

    def run(keys, status=0):
        common = {"executor": "slurm", "executor.job_dir": tmp_path / "jobs", "out_dir": tmp_path / "run"}
        assert launch.main(arguments(job, common, keys)) == status
        return capsys.readouterr()

    return run


def requests(printed):
    scripts = printed.out.split("# The job ")[1:]
    return [dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", script, re.M)) for script in scripts]


def test_a_job_asks_for_its_share_of_the_partitions_nodes(launch_here):
    keys = {"dry_run": True, "executor.partition": "gpu", "trainer.devices": 2, "executor.prepare.partition": "cpu"}
    prepare, train = requests(launch_here(keys))
    assert (train["gpus-per-node"], train["cpus-per-task"], train["mem"]) == ("2", "6", "90000M")
    assert (prepare["partition"], prepare["cpus-per-task"], prepare["signal"]) == ("cpu", "2", "USR1@60")
    assert not {"gpus-per-node", "mem"} & set(prepare)  # that partition doesn't count memory

    _, train = requests(launch_here(keys | {"executor.cpus_per_task": 3, "executor.mem": "20G"}))
    assert (train["cpus-per-task"], train["mem"]) == ("3", "20G")
    prepare, train = requests(
        launch_here(keys | {"executor.sbatch.gres": "gpu:2", "executor.sbatch.mem-per-gpu": "9G"})
    )
    assert not {"gpus-per-node", "mem"} & set(train) and not {"gres", "mem-per-gpu"} & set(prepare)


def test_a_sweeps_runs_wait_for_none_of_the_others(job, slurm, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_CONF", slurm["SLURM_CONF"])
    monkeypatch.setattr("sys.stdin", io.StringIO())
    keys = {"executor": "slurm", "executor.job_dir": tmp_path / "jobs", "out_dir": tmp_path / "my sweep"}
    keys |= {"executor.partition": "gpu", "executor.prepare.enabled": False, "loss": "jsd,tvd"}
    try:
        assert launch.main(["-m", *arguments(job, keys)]) == 0
        queue = succeed(["squeue", "--noheader", "--sort=i", "--format=%j %E"], env=slurm)
    finally:
        succeed(["scancel", "--partition=gpu"], env=slurm)
    assert queue.splitlines() == ["my_sweep.0.train_1 (null)", "my_sweep.1.train_1 (null)"]
    printed = capsys.readouterr()
    assert f"nemo-kd compare '{tmp_path}/my sweep'" in printed.out and "/1: loss=tvd" in printed.err


def test_the_printed_command_stops_a_chain_whose_first_job_runs(launch_here, slurm, tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho >> {tmp_path}/started; exec sleep 300")
    python.chmod(0o755)
    keys = {"executor.jobs": 3, "executor.prepare.enabled": False, "executor.python": python}
    command = re.search(r"To stop the chain: (.*)", launch_here(keys | {"trainer.accelerator": "cpu"}).out)[1].split()
    wait_for((tmp_path / "started").exists)
    succeed(command, env=slurm)
    assert states(slurm, [(number, None) for number in command[1:]]) == ["CANCELLED"] * 3
    assert (tmp_path / "started").read_text() == "\n"


@pytest.fixture
def refuse_jobs(slurm, tmp_path, monkeypatch):
    """Those for whose script this shell command succeeds."""

    def refuse(command):
        sbatch = tmp_path / "bin/sbatch"
        sbatch.parent.mkdir()
        sbatch.write_text(
            f'#!/bin/bash\n{command} "${{@: -1}}" || exec {shutil.which("sbatch")} "$@"\n'
            "echo 'sbatch: error: QOSMinGRES' >&2; exit 1"
        )
        sbatch.chmod(0o755)
        monkeypatch.setenv("PATH", f"{sbatch.parent}:{slurm['PATH']}")

    return refuse


def test_a_site_that_refuses_the_preparing_job_still_gets_the_chain(launch_here, slurm, refuse_jobs):
    refuse_jobs("! grep -q gpus-per-node")
    try:
        printed = launch_here({"executor.partition": "gpu"})
        assert succeed(["squeue", "--noheader", "--format=%j %b"], env=slurm).split() == ["run.train_1", "gres:gpu:1"]
    finally:
        succeed(["scancel", "--partition=gpu"], env=slurm)
    assert "QOSMinGRES" in printed.err and "will prepare instead" in printed.err
    assert "QOSMinGRES" in launch_here({"executor.partition": "gpu", "executor.prepare.cpus": 4}, status=2).err


PRUNING = {"executor.partition": "gpu", "trainer.devices": 2, "student.prune.num_layers": 1, "pairs": None}


def test_pruning_gets_a_job_that_holds_one_gpu(launch_here):
    keys = PRUNING | {"dry_run": True}
    prepare, prune, train = requests(printed := launch_here(keys | {"executor.mem": "99G"}))
    assert [each.get("gpus-per-node") for each in (prepare, prune, train)] == [None, "1", "2"]
    assert (prune["ntasks-per-node"], prune["mem"], prune["dependency"]) == ("1", "45000M", "afterany:ID_OF_prepare")
    assert [script.count("NVIDIA_VISIBLE_DEVICES=void") for script in printed.out.split("# The job ")[1:]] == [1, 0, 0]

    by_kind = {
        "executor.sbatch.gres": "gpu:h100:2",
        "executor.prepare.mem": "200G",
        "executor.prepare.time": "09:00:00",
    }
    _, prune, train = requests(launch_here(keys | by_kind))
    assert (prune["mem"], prune["time"]) == ("200G", "09:00:00")
    assert (prune["gres"], train["gres"]) == ("gpu:h100:1", "gpu:h100:2") and "gpus-per-node" not in prune
    assert len(requests(launch_here(keys | {"trainer.devices": 1}))) == 2
    assert len(requests(launch_here(keys | {"executor.prepare.enabled": False}))) == 1


def test_a_site_that_refuses_one_gpu_still_gets_the_chain_once(launch_here, slurm, refuse_jobs):
    refuse_jobs("grep -q gpus-per-node=1")
    try:
        printed = launch_here(PRUNING)
        queue = succeed(["squeue", "--noheader", "--sort=i", "--format=%i %j"], env=slurm).split()
    finally:
        succeed(["scancel", "--partition=gpu"], env=slurm)
    assert queue[1::2] == ["run.prepare", "run.train_1"] and "QOSMinGRES" in printed.err
    assert re.findall(r"Submitted .*job (\d+)", printed.out) == queue[::2]
