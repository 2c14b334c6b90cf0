"""Giving a job to its ranks."""

import contextlib
import functools
import logging
import pkgutil
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from nemo_kd import portable
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import SlowPathWarning
from nemo_kd.planning.devices import run_dtype, uses_gpu
from nemo_kd.portable.importing import import_megatron
from nemo_kd.portable.speed import faster_kernels
from nemo_kd.processes.children import Rank, warm_up
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.ranks import Ranks
from nemo_kd.processes.team import Team

log = logging.getLogger(__name__)

T = TypeVar("T")
PRELOAD = "nemo_kd.jobs.preload"
# Transformer Engine, cuDNN, Triton and NVIDIA's build of torch would each round fp32 factors to TF32's 10 bits.
_NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}


def warm_up_for(config: RunConfig) -> None:
    """Have NeMo imported for the ranks, while this process prepares their inputs."""
    warm_up(uses_gpu(config), PRELOAD)


@contextlib.contextmanager
def temporary_logs(job: str) -> Iterator[Path]:
    """Only `train` has a folder for its ranks' logs. This one stays after a failure, whose message points to it."""
    yield (folder := Path(tempfile.mkdtemp(prefix=f"nemo_kd_{job}_")))
    shutil.rmtree(folder)


def ranks_for(config: RunConfig, placement: Placement, team: Team | None, logs: Path) -> Ranks:
    variables, timeout = _NO_TF32 if run_dtype(config) == torch.float32 else {}, 60 * config.trainer.timeout_minutes
    return Ranks(placement, logs, uses_gpu(config), team, timeout, variables, config.cache, PRELOAD)


def run_job(
    ranks: Ranks, work: str, inputs: T, *more: Any, anew: Callable[[], T], on_message: Callable[[Any], object] = print
) -> Any:
    """Rank 0's result of `work(rank, inputs, *more)`, which is named as `module:function` since it imports NeMo.

    A node with a cache of its own makes the inputs `anew`.
    """
    warn_once = functools.cache(log.warning)  # for all the ranks

    def hear(message: Any) -> object:
        return warn_once(f"Warning: {message}") if isinstance(message, SlowPathWarning) else on_message(message)

    remake = functools.partial(_arguments, work, anew, *more)
    return ranks.run(_on_a_rank, work, inputs, *more, on_message=hear, remake=remake)[0]


def _arguments(work: str, anew: Callable[[], Any], *more: Any) -> tuple[Any, ...]:
    return work, anew(), *more


def _on_a_rank(rank: Rank, work: str, *arguments: Any) -> Any:
    import_megatron()
    function = pkgutil.resolve_name(work)
    portable.install()
    _relay_slow_paths(rank)
    with faster_kernels():
        return function(rank, *arguments)


def _relay_slow_paths(rank: Rank) -> None:
    """A rank's other warnings stay in its log."""
    show = warnings.showwarning

    def relay(message: Warning | str, *where: Any, **more: Any) -> None:
        show(message, *where, **more)
        if isinstance(message, SlowPathWarning):
            rank.report(message)

    warnings.showwarning = relay
    warnings.simplefilter("default", SlowPathWarning)
