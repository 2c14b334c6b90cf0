"""Giving a job to its ranks."""

import functools
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nemo_kd import portable
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import SlowPathWarning
from nemo_kd.planning.devices import uses_gpu
from nemo_kd.planning.planner import make_spec
from nemo_kd.planning.spec import Job, RunSpec
from nemo_kd.portable.speed import faster_kernels
from nemo_kd.processes.children import Rank, warm_up
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.ranks import Ranks
from nemo_kd.processes.team import Team

log = logging.getLogger(__name__)

PRELOAD = "nemo_kd.jobs.preload"
# Transformer Engine, cuDNN, Triton and NVIDIA's build of torch would each round fp32 factors to TF32's 10 bits.
_NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}


def ranks_for(spec: RunSpec, placement: Placement, team: Team | None) -> Ranks:
    """Also makes the inputs that they read. Only `train` has a folder for their logs."""
    config, on_gpu = spec.config, uses_gpu(spec.config)
    warm_up(on_gpu, PRELOAD)
    spec.prepare()
    logs = spec.folder.path / "logs" if spec.job == "train" else Path(tempfile.mkdtemp(prefix=f"nemo_kd_{spec.job}_"))
    variables = _NO_TF32 if spec.dtype == torch.float32 else {}
    return Ranks(placement, logs, on_gpu, team, 60 * config.trainer.timeout_minutes, variables, config.cache, PRELOAD)


def run_job(ranks: Ranks, spec: RunSpec, *more: Any, on_message: Callable[[Any], object] = print) -> Any:
    """Rank 0's result. A node with a cache of its own makes the spec anew."""
    remake = functools.partial(_arguments, spec.job, spec.config, spec.inherited, *more)
    warn_once = functools.cache(log.warning)  # for all the ranks

    def hear(message: Any) -> object:
        return warn_once(f"Warning: {message}") if isinstance(message, SlowPathWarning) else on_message(message)

    result = ranks.run(_on_a_rank, spec, *more, on_message=hear, remake=remake)[0]
    if spec.job != "train":  # after a failure, the message points to the logs
        shutil.rmtree(ranks.log_dir)
    return result


def _on_a_rank(rank: Rank, spec: RunSpec, *more: Any) -> Any:
    from nemo_kd.training import answering, forward_only, loop  # only here, as they import NeMo

    function: Any = {
        "train": loop.fit,
        "evaluate": forward_only.evaluate,
        "record": forward_only.record,
        "generate": answering.answer,
    }[spec.job]
    portable.install()
    _relay_slow_paths(rank)
    with faster_kernels():
        return function(rank, spec, *more)


def _relay_slow_paths(rank: Rank) -> None:
    """A rank's other warnings stay in its log."""
    show = warnings.showwarning

    def relay(message: Warning | str, *where: Any, **more: Any) -> None:
        show(message, *where, **more)
        if isinstance(message, SlowPathWarning):
            rank.report(message)

    warnings.showwarning = relay
    warnings.simplefilter("default", SlowPathWarning)


def _arguments(job: Job, config: RunConfig, inherited: tuple[str, ...], *more: Any) -> tuple[Any, ...]:
    return replace(make_spec(job, config), inherited=inherited), *more
