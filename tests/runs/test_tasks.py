"""A job that a launcher starts as several tasks."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nemo_kd import checkpoints, record
from nemo_kd.errors import UserError
from nemo_kd.jobs import starting
from nemo_kd.processes import team
from nemo_kd.processes.placement import find_placement
from nemo_kd.runs.folder import RunFolder
from tests.training_runs import arguments, assert_same_run, free_port, rows, run_train, start_train, wait_for

ON_CPU = {"trainer.accelerator": "cpu"}


def under_pyxis(index, count, nodes, port=1):
    """Slurm's variables, and those that Enroot's hook for PyTorch adds."""
    slurm = {"PROCID": index, "STEP_NUM_TASKS": count, "STEP_NUM_NODES": nodes}
    added = {"RANK": index, "WORLD_SIZE": count, "LOCAL_RANK": index % (count // nodes)}
    added |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    return {name: str(value) for name, value in (added | {f"SLURM_{k}": v for k, v in slurm.items()}).items()}


@pytest.mark.parametrize(
    ("task", "keys", "expected"),
    [
        ((1, 2, 2), (8, None), (2, range(8, 16))),
        ((9, 16, 2), (8, 2), (2, range(9, 10))),
        ((9, 16, 2), (None, None), (2, range(9, 10))),
        ((0, 1, 1), (8, None), (1, range(8))),
    ],
)
def test_pyxis_is_not_taken_for_torchrun(monkeypatch, task, keys, expected):
    for name, value in under_pyxis(*task).items():
        monkeypatch.setenv(name, value)
    placement = find_placement(*keys, 1)
    assert (placement.devices, placement.num_nodes, placement.ranks) == (8, *expected)
    if task[1] > 1:
        with pytest.raises(UserError, match=r"srun started \d+ task\(s\) on 2 node\(s\)"):
            find_placement(8, 3, 1)


def start_tasks(run, *keys, nodes=1):
    """`keys` has one dict for each task."""
    port = free_port()
    return [
        start_train(run, each, ON_CPU, environment=under_pyxis(index, len(keys), nodes, port), log=f"{run}_{index}.log")
        for index, each in enumerate(keys)
    ]


def statuses(tasks):
    for task in tasks:
        task.join()
    return [task.exitcode for task in tasks]


@pytest.mark.stack
def test_only_the_first_task_looks_at_the_inputs(job, finished, tmp_path):
    keys = job | {"parallel.pp": 2, "trainer.devices": 2}
    nowhere = dict.fromkeys(("data.path", "teacher.path", "student.path", "cache_dir"), "/no/such")
    assert statuses(start_tasks(tmp_path / "run", keys, keys | nowhere, nodes=2)) == [0, 0]
    assert_same_run(tmp_path / "run", finished, tolerance=1e-4)
    assert (tmp_path / "run_1.log").read_text() == ""


def _fit_with_no_second_look(rank, *job):
    checkpoints.check_pickles = None
    return starting._on_a_rank(rank, *job)


@pytest.mark.stack
def test_no_rank_checks_the_pickles_again(job, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(starting, "_on_a_rank", _fit_with_no_second_look)
    assert_same_run(run_train(tmp_path / "run", job), finished)


@pytest.mark.stack
def test_the_first_task_reports_a_mistake_and_all_end(job, tmp_path):
    keys = job | {"data.path": "/no/such.txt"}
    first, second = statuses(start_tasks(tmp_path / "run", keys, keys))
    assert first == 2 and second != 0
    assert "/no/such.txt" in (tmp_path / "run_0.log").read_text()


@pytest.mark.stack
@pytest.mark.parametrize(("task", "number"), [(1, signal.SIGUSR1), (0, signal.SIGKILL)], ids=["signalled", "killed"])
def test_what_happens_to_one_task_ends_the_other(job, tmp_path, task, number):
    keys, run = job | {"trainer.max_steps": 10**6}, tmp_path / "run"
    tasks = start_tasks(run, keys, keys)
    wait_for(lambda: rows(run))
    os.kill(tasks[task].pid, number)
    if number == signal.SIGKILL:
        assert statuses(tasks) == [-number, 1]
        assert "no contact with the first task" in (tmp_path / "run_1.log").read_text()
    else:
        assert statuses(tasks) == [0, 0]
        assert RunFolder(run).steps() == [len(rows(run))]


@pytest.mark.stack
@pytest.mark.exhaustive
def test_a_node_with_a_cache_of_its_own_prepares_for_itself(job, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    (cache := tmp_path / "cache").mkdir()
    keys = job | ON_CPU | {"pairs": None, "cache_dir": cache, "record.shard_size": 8}
    command = [sys.executable, "-m", "nemo_kd.record", *arguments(keys, {"teacher.logits": tmp_path / "two"})]
    elsewhere = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', cache]
    port = free_port()
    tasks = [
        subprocess.Popen([*before, *command], env=os.environ | under_pyxis(index, 2, 2, port), stderr=subprocess.PIPE)
        for index, before in enumerate(([], elsewhere))
    ]
    said = [task.communicate()[1] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0], said
    assert b"prepares its own inputs" in said[1]
    assert record.main(arguments(keys, {"teacher.logits": tmp_path / "one"})) == 0
    one, two = ({file.name: file.read_bytes() for file in Path(tmp_path, n).glob("shard_*")} for n in ("one", "two"))
    assert one == two and len(one) == 5


@pytest.mark.stack
@pytest.mark.exhaustive
def test_a_task_that_dies_ends_the_job(job, tmp_path, monkeypatch, capsys):
    keys, port = job | ON_CPU | {"trainer.max_steps": 10**6}, free_port()
    second = start_train(tmp_path / "run", keys, environment=under_pyxis(1, 2, 1, port))
    monkeypatch.setattr(team, "SILENT_SECONDS", 5)
    monkeypatch.setattr("nemo_kd.runs.console.Console.__call__", lambda *_: os.kill(second.pid, signal.SIGSTOP))
    for name, value in under_pyxis(0, 2, 1, port).items():
        monkeypatch.setenv(name, value)
    try:
        run_train(tmp_path / "run", keys, status=1)
    finally:
        second.kill()
    assert "Task 1 has stopped answering" in capsys.readouterr().err
