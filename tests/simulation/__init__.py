"""A simulated GPU, on which NeMo, Megatron-Core, ModelOpt and Transformer Engine take their CUDA and NCCL paths.

It stands in for the hardware and for compiled kernels, and replaces no Python of those packages. Tensors hold real
values in the host's memory. docs/testing.md says what this can and can't show.
"""

import contextlib
import multiprocessing.context
import multiprocessing.forkserver
from pathlib import Path
from unittest import mock

import pytest
import torch

from nemo_kd.processes import children, ranks
from nemo_kd.processes.signals import deaf_children
from tests.simulation import card

ENGINE = Path(__file__).parents[2] / ".venv-engine"
_server = multiprocessing.forkserver.ForkServer()  # the usual one has imported Megatron without the engine
_server.set_forkserver_preload(["tests.simulation.preload"])


class _Rank(multiprocessing.context.ForkServerProcess):
    def __init__(self, on_start, **options):
        super().__init__(**options)
        self._on_start = on_start

    def start(self):
        with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", _server.connect_to_new_process):
            super().start()

    def run(self):
        from tests.simulation.preload import switch_on

        with switch_on():
            for function in self._on_start:
                function()
            super().run()


@contextlib.contextmanager
def simulated_gpus(*on_start):
    """Within this, the machine seems to have GPUs. Each rank that is started on one first calls these functions."""
    if not (ENGINE / "installed").exists():
        pytest.skip("needs Transformer Engine's Python: run `make .venv-engine/installed`")
    usual = children.warm_up

    def warm_up(on_gpu, preload):
        context = usual(on_gpu, preload)
        if not on_gpu:
            return context
        with deaf_children():
            _server.ensure_running()
        return mock.Mock(Pipe=context.Pipe, Process=lambda **options: _Rank(on_start, **options))

    with (
        mock.patch.object(children, "warm_up", warm_up),
        mock.patch.object(ranks, "warm_up", warm_up),
        mock.patch.multiple(torch.cuda, **card.DESCRIPTION),
    ):
        yield


def gpus(count):
    """Real ones if the machine has so many."""
    return contextlib.nullcontext() if torch.cuda.device_count() >= count else simulated_gpus()
