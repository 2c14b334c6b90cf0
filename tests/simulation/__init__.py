"""A simulated GPU, on which NeMo, Megatron-Core, ModelOpt and Transformer Engine take their CUDA and NCCL paths.

It stands in for the hardware and for compiled kernels, and replaces no Python of those packages. Tensors hold real
values in the host's memory. docs/clusters.md says what this can and can't show.
"""

import contextlib
import functools
import multiprocessing.context
import multiprocessing.forkserver
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from nemo_kd.planning.devices import PRELOAD
from nemo_kd.processes import children, ranks
from nemo_kd.processes.signals import deaf_children
from tests.simulation import card, nccl, runtime, tensors

ENGINE = Path(__file__).parents[2] / ".venv-engine"
_server = multiprocessing.forkserver.ForkServer()  # the usual one has imported Megatron without the engine
_server.set_forkserver_preload(["tests.simulation.preload"])


class _Rank(multiprocessing.context.ForkServerProcess):
    def __init__(self, on_start, has_engine, **options):
        super().__init__(**options)
        self._on_start, self._has_engine = on_start, has_engine

    def start(self):
        server = _server if self._has_engine else multiprocessing.forkserver
        with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", server.connect_to_new_process):
            super().start()

    def run(self):
        sys.path += [str(ENGINE)] * self._has_engine  # it has just been given its parent's
        children.wake_without_preempting()
        runtime.install()
        nccl.install()
        with tensors.cuda_rules():
            for function in self._on_start:
                function()
            super().run()


@contextlib.contextmanager
def simulated_gpus(*on_start, has_engine=True):
    """Within this, the machine seems to have GPUs. Each rank that is started on one first calls these functions."""
    if not (ENGINE / "installed").exists():
        pytest.skip("needs Transformer Engine's Python: run `make .venv-engine/installed`")
    usual = children.warm_up

    def warm_up(on_gpu, preload):
        if not on_gpu:
            return usual(on_gpu, preload)
        context = usual(has_engine, PRELOAD)
        if has_engine:
            # From another folder, its `tests` would be the package of that name that a dependency installs.
            with deaf_children(), pytest.MonkeyPatch.context() as patch:
                patch.chdir(ENGINE.parent)
                _server.ensure_running()
        return SimpleNamespace(Pipe=context.Pipe, Process=functools.partial(_Rank, on_start, has_engine))

    with (
        mock.patch.object(children, "warm_up", warm_up),
        mock.patch.object(ranks, "warm_up", warm_up),
        mock.patch.multiple(torch.cuda, **card.DESCRIPTION),
        # transformers 5 would load weights in other threads, where the simulation doesn't hold.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield
