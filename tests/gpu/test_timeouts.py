"""NCCL connects a group at its first use, when its ranks meet in the store. One of them may come very late."""

import functools
from datetime import timedelta

import pytest
import torch

from nemo_kd.jobs import starting
from nemo_kd.processes import ranks, team
from nemo_kd.processes.placement import LOOPBACK, Task
from tests.training_runs import free_port, run_train

pytestmark = [pytest.mark.stack, pytest.mark.simulated_gpu(2)]


def _fit_and_read_the_stores(rank, *job):
    result = starting._on_a_rank(rank, *job)
    groups = torch.distributed.distributed_c10d._world.pg_map
    limits = [group.get_group_store().timeout for group, (backend, _) in groups.items() if backend == "nccl"]
    assert len(limits) > 5 and min(limits) >= timedelta(days=7), limits
    return result


def _as_under_a_launcher(task, file):
    return team._connect(task, "ranks")


@pytest.mark.parametrize("has_a_launcher", [False, True])
def test_no_group_gives_up_before_the_supervisor_does(job, tmp_path, monkeypatch, has_a_launcher):
    task = Task(launcher="srun", index=0, count=1, nodes=1, host=LOOPBACK, port=free_port())
    if has_a_launcher:
        monkeypatch.setattr(team, "server", team._serve(task), raising=False)  # which lives as long as the test
        monkeypatch.setattr(ranks, "_file_store", functools.partial(_as_under_a_launcher, task))
    monkeypatch.setattr(starting, "_on_a_rank", _fit_and_read_the_stores)
    run_train(tmp_path / "run", job, {"parallel.pp": 2, "trainer.max_steps": 1})
