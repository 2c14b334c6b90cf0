"""Giving a job to its ranks."""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from nemo_kd import portable
from nemo_kd.errors import SlowPathWarning
from nemo_kd.portable.speed import faster_kernels
from nemo_kd.portable.startup import import_megatron
from nemo_kd.processes.children import Rank
from nemo_kd.processes.ranks import Ranks

log = logging.getLogger(__name__)

T = TypeVar("T")


def run_job(
    ranks: Ranks, work: str, inputs: T, *more: Any, anew: Callable[[], T], on_message: Callable[[Any], object] = print
) -> Any:
    """Rank 0's result of `work(rank, inputs, *more)`, which is named as `module:function` since it imports NeMo.

    A node with a cache of its own makes the inputs `anew`.
    """
    warn_once = functools.cache(log.warning)  # for all the ranks

    def hear(message: Any) -> object:
        return warn_once(f"Warning: {message}") if isinstance(message, Warning) else on_message(message)

    remake = functools.partial(_arguments, work, anew, *more)
    return ranks.run(_on_a_rank, work, inputs, *more, on_message=hear, remake=remake)[0]


def _arguments(work: str, anew: Callable[[], Any], *more: Any) -> tuple[Any, ...]:
    return work, anew(), *more


def _on_a_rank(rank: Rank, work: str, *arguments: Any) -> Any:
    module, _, name = work.partition(":")
    function = getattr(import_megatron(module), name)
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
