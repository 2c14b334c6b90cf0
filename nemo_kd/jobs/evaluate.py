"""Measuring a model on some data."""

from typing import Any

from nemo_kd.jobs.starting import ranks_for, run_job
from nemo_kd.planning.devices import uses_gpu
from nemo_kd.planning.spec import RunSpec
from nemo_kd.processes.children import warm_up
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.team import Team


def evaluate(spec: RunSpec, placement: Placement, team: Team | None) -> dict[str, float]:
    warm_up(uses_gpu(spec.config))
    spec.prepare()
    return run_job(ranks_for(spec, placement, team), _on_a_rank, spec)


def _on_a_rank(*arguments: Any) -> dict[str, float]:
    from nemo_kd.training import forward_only

    return forward_only.evaluate(*arguments)
