"""Signals, crashes and full disks."""

import functools
import os
import random
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_kd import train
from nemo_kd.errors import RunError
from nemo_kd.jobs import starting
from nemo_kd.processes import watchdog
from nemo_kd.processes.placement import END_CHAIN
from nemo_kd.runs.folder import RunFolder
from tests.ranks import run_ranks
from tests.runs.harm import processes_of, send
from tests.training_runs import (
    GPUS,
    OUT_OF_TIME,
    assert_same_run,
    on_this_machine,
    rows,
    run_train,
    saved_state,
    start_train,
    wait_for,
)

pytestmark = [pytest.mark.stack, pytest.mark.gpu]
STOPPING = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
LONG = {"trainer.max_steps": 40, "trainer.val_check_interval": 5}


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return run_train(tmp_path_factory.mktemp("unbroken") / "run", job, LONG)


def test_kill_9_at_any_moment(job, unbroken, tmp_path):
    run, moments, during_saves = tmp_path / "run", random.Random(0), 0
    folder = RunFolder(run)

    def saving():
        return any(run.glob("checkpoints/.step_*_partial"))

    for attempt in range(10):
        saved = folder.progress().step
        process = start_train(run, job, LONG, {"checkpoint.every_n_steps": 1, "checkpoint.async_save": attempt > 6})
        if attempt % 3 == 0:
            wait_for(lambda saved=saved: folder.steps()[-1:] > [saved] and saving())
        else:
            if attempt != 4:  # that one is still starting
                wait_for(lambda saved=saved: folder.steps()[-1:] > [saved])
            time.sleep(moments.uniform(0, 0.3))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_saves += saving()

    assert during_saves
    assert_same_run(run_train(run, job, LONG), unbroken)
    assert not saving()


@pytest.mark.parametrize("number", STOPPING, ids=lambda number: number.name)
def test_a_signal_to_every_process_saves_and_stops(job, unbroken, tmp_path, number):
    run = tmp_path / "run"
    process = start_train(run, job, LONG)
    wait_for(lambda: rows(run))
    send(processes_of(process), number)
    process.join()
    assert process.exitcode == 128 + number
    assert RunFolder(run).steps() == [len(rows(run))] and len(rows(run)) < 40
    assert_same_run(run_train(run, job, LONG), unbroken)


def test_the_time_limit_counts_from_the_start_of_the_job(job, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_START_TIME", str(int(time.time()) - 3400))
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 200))
    run = run_train(tmp_path / "run", job)
    assert RunFolder(run).steps() == [1]
    assert not (run / "hf").exists()


def test_a_sweep_stops_at_the_time_limit(job, tmp_path, monkeypatch):
    for name, value in OUT_OF_TIME.items():
        monkeypatch.setenv(name, value)
    assert train.main(["--multirun", *on_this_machine(job, {"seed": "1,2", "out_dir": tmp_path})]) == 0
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["0"]


def test_a_run_outlives_the_reader_of_its_messages(job, unbroken, tmp_path):
    os.mkfifo(tmp_path / "run.log")
    process = start_train(tmp_path / "run", job, LONG)
    with (tmp_path / "run.log").open() as messages:
        assert any("Starting" in line for line in messages)
    process.join()
    assert process.exitcode == 0
    assert_same_run(tmp_path / "run", unbroken)


def _fit_until_rank_1_hangs(how, rank, *job):
    from nemo_kd.jobs.train.loop import Loop

    start = Loop.on_train_batch_start

    def stuck_here(loop, *arguments):
        if rank.index == 1 and loop.progress.step == 2:
            if how == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            if how == "signalled":
                os.kill(int(os.environ["SUPERVISOR"]), signal.SIGTERM)
            time.sleep(1000)
        start(loop, *arguments)

    Loop.on_train_batch_start = stuck_here
    return starting._on_a_rank(rank, *job)


@pytest.mark.parametrize(
    ("how", "layout"),
    [
        ("asleep", {"parallel.pp": 2}),
        pytest.param("stopped", {"trainer.devices": 2}, marks=pytest.mark.exhaustive),
        pytest.param("signalled", {"parallel.tp": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_that_hangs_is_named_and_the_job_ends(job, tmp_path, monkeypatch, capsys, how, layout):
    monkeypatch.setattr(starting, "_on_a_rank", functools.partial(_fit_until_rank_1_hangs, how))
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 5)
    monkeypatch.setenv("SUPERVISOR", str(os.getpid()))
    timeout = {"trainer.timeout_minutes": None if how == "signalled" else 2 if GPUS else 0.2}
    run_train(tmp_path / "run", job, layout, timeout, status=128 + signal.SIGTERM if how == "signalled" else 1)
    said = capsys.readouterr().err
    assert "Rank 1 made no progress" in said
    assert ("Rank 1 doesn't answer" if how == "stopped" else "in stuck_here") in said


def test_two_jobs_cannot_share_a_folder(job, tmp_path, capsys):
    endless = {"trainer.max_steps": 10**6}
    process = start_train(tmp_path / "run", job, endless)
    try:
        wait_for(lambda: rows(tmp_path / "run"))
        run_train(tmp_path / "run", job, endless, status=2)
    finally:
        process.kill()
    assert "Another job is running" in capsys.readouterr().err


def test_a_job_that_lost_its_lease_stops(job, tmp_path):
    process = start_train(tmp_path / "run", job, {"trainer.max_steps": 10**6})
    wait_for(lambda: rows(tmp_path / "run"))
    (tmp_path / "run/checkpoints/.step_00000009_partial").mkdir(parents=True)
    (tmp_path / "run/.lease").unlink()
    process.join()
    assert process.exitcode == 1 and "Another job took over" in (tmp_path / "run.log").read_text()
    assert (tmp_path / "run/checkpoints/.step_00000009_partial").exists()


def test_only_a_failure_that_would_cost_the_next_job_time_ends_a_chain(job, tmp_path, monkeypatch):
    monkeypatch.setenv(END_CHAIN, str(tmp_path / "end"))
    run_train(tmp_path / "run", job, {"trainer.accelerator": "gpu", "trainer.devices": 64}, status=2)
    assert not (tmp_path / "end").exists()
    run_train(tmp_path / "run", job, {"optim.lr": 1e30}, status=1)
    assert (tmp_path / "end").exists()


def test_a_loss_that_is_not_finite_spoils_no_checkpoint(job, finished, tmp_path, capsys):
    file = shutil.copytree(job["teacher.path"], tmp_path / "teacher") / "model.safetensors"
    weights = load_file(file)
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, file, {"format": "pt"})
    keys = {"teacher.path": file.parent, "resume.allow_changes": True, "checkpoint.every_n_steps": 1}
    run = run_train(shutil.copytree(finished, tmp_path / "run"), job, keys, {"trainer.max_steps": 9}, status=1)
    assert "At step 7, loss is nan" in capsys.readouterr().err
    assert_same_run(run, finished)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_full_disk_leaves_the_last_checkpoint_whole(job, finished, small_disk, capsys, in_background):
    run, more = shutil.copytree(finished, small_disk / "run"), {"trainer.max_steps": 7}
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 150_000))
    run_train(run, job, more, {"checkpoint.async_save": in_background}, status=1)
    assert "The checkpoint of step 6 is whole" in capsys.readouterr().err
    torch.testing.assert_close(saved_state(run), saved_state(finished), atol=0, rtol=0)
    (small_disk / "filler").unlink()
    assert [row["step"] for row in rows(run_train(run, job, more))] == list(range(1, 8))


def _second_rank_raises():
    if torch.distributed.get_rank() == 1:
        raise KeyError("the cause")
    torch.distributed.barrier()


def test_the_error_of_the_rank_that_raised_is_shown():
    with pytest.raises(RunError, match=r"(?s)Rank 1 failed.*the cause"):
        run_ranks(_second_rank_raises, 2)
