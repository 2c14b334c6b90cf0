"""Tiny runs of the real `train` command."""

import json
import math
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from nemo_kd import train
from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import CheckpointFiles
from nemo_kd.planning.devices import PRELOAD
from nemo_kd.processes.children import warm_up
from nemo_kd.runs.folder import RunFolder
from nemo_kd.verification.inputs import write_rows
from tests.tiny import tiny_hf

GPUS, _AXES = torch.cuda.device_count(), ("tp", "pp", "cp", "ep")
TIMES = ("step_seconds", "tokens_per_second", "share_of_limit", "peak_memory_gb", "teacher_wait_seconds")
OUT_OF_TIME = {"SLURM_JOB_START_TIME": "0", "SLURM_JOB_END_TIME": "1"}  # a run saves and stops after its next step


def also_on_gpus(count=1, *marks):
    """Runs a test a second time, under the marker `simulated_gpu`."""
    on_gpus = pytest.param("gpu", marks=[pytest.mark.simulated_gpu(count), *marks])
    return pytest.mark.parametrize("device", ["as it is", on_gpus], indirect=True)


def tiny_job(folder):
    """The keys of a run whose every step sees other rows, and which has projections and a balancer to remember."""
    write_rows(folder / "rows.jsonl", [16, 3, 9, 14, 5, 12, 2, 7] * 5, seed=1)
    return {
        "teacher.path": tiny_hf(folder / "teacher", seed=1, hidden_size=40, num_hidden_layers=3),
        "student.path": tiny_hf(folder / "student", seed=2, num_hidden_layers=2),
        "data.path": folder / "rows.jsonl",
        "data.val_fraction": 0.1,
        "data.seq_length": 16,
        "data.global_batch_size": 4,
        "data.micro_batch_size": 2,
        "pairs": "minitron",
        "optim.lr": 0.01,
        "optim.eps": 1e-3,  # else rounding errors in tiny gradients become whole steps
        "trainer.max_steps": 6,
        "trainer.precision": "fp32",
        "log.tensorboard": False,
    }


def arguments(*keys):
    merged = {key: value for more in keys for key, value in more.items()}
    return [f"{key}={value}" for key, value in merged.items() if value is not None]


def on_this_machine(*keys):
    """`arguments`, for GPUs if there are enough of them."""
    merged = {key: value for more in keys for key, value in more.items()}
    ranks = merged.get("trainer.devices") or math.prod(merged.get(f"parallel.{axis}", 1) for axis in _AXES)
    return arguments({"trainer.accelerator": "gpu" if ranks <= torch.cuda.device_count() else "cpu"}, merged)


def run_train(out_dir, *keys, status=0):
    assert train.main(on_this_machine(*keys, {"out_dir": out_dir})) == status
    return Path(out_dir)


def start_train(out_dir, *keys, environment=None, log=None):
    """`train` in a process of its own, to send signals to. On a CPU it borrows our fork server, for speed."""
    warm_up(False, PRELOAD)
    address = multiprocessing.forkserver._forkserver._forkserver_address
    environment = dict(os.environ) | (environment or {})
    args = (address, on_this_machine(*keys, {"out_dir": out_dir}), log or f"{out_dir}.log", environment)
    process = multiprocessing.get_context("spawn" if GPUS else "forkserver").Process(target=_train, args=args)
    process.start()
    return process


def _train(address, argv, log, environment):
    server = multiprocessing.forkserver._forkserver
    server._forkserver_address, server.ensure_running = address, lambda: None
    multiprocessing.forkserver.ensure_running = lambda: None
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.environ.update(environment)
    with Path(log).open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # the old one takes its file for one that it can seek in
    sys.exit(train.main(argv))


def succeed(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def rows(out_dir, split="train"):
    """The rows of `metrics.jsonl`, without what the clock decides."""
    file = Path(out_dir) / "metrics.jsonl"
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    parsed = [json.loads(line) for line in lines if line.endswith("\n")]
    return [{key: row[key] for key in row if key not in TIMES} for row in parsed if row["split"] == split]


def saved_state(out_dir):
    """Every tensor of the newest checkpoint: weights, projections and the optimizer's state."""
    folder = RunFolder(out_dir)
    tensors, _ = read_chunked(CheckpointFiles.of(folder.checkpoint(folder.steps()[-1]) / "weights"))
    return {key: tensor.unstack(0)[()].load() for key, tensor in tensors.items()}


def assert_same_run(actual, expected, tolerance=0.0, without=()):
    ours, theirs = saved_state(actual), saved_state(expected)
    tolerance = tolerance or (1e-4 if GPUS else 0.0)  # some of a GPU's kernels add in no fixed order
    if tolerance:  # the optimizer's tensors are cut as the layout is
        ours, theirs = ({k: v for k, v in state.items() if not k.startswith("optimizer.")} for state in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    for split in ("train", "val"):
        ignored = dict.fromkeys(["split", *without], 0)
        ours, theirs = ([row | ignored for row in rows(run, split)] for run in (actual, expected))
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
