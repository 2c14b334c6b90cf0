"""Imported by the server that forks the simulated ranks, so that they share one import of NeMo and the engine."""

import contextlib
import importlib
import sys
from unittest import mock

import torch

from nemo_kd.portable import startup
from nemo_kd.processes.children import wake_without_preempting
from tests.simulation import ENGINE, engine, nccl, runtime
from tests.simulation.tensors import cuda_rules

startup.hide_gpus()  # with any kernels that this machine has for a real one
del sys.modules["transformer_engine"]
torch.compile = runtime.compile_as_fused
engine.install()
with mock.patch.object(startup, "hide_gpus"):
    importlib.import_module("nemo_kd.jobs.preload")


@contextlib.contextmanager
def switch_on():
    """On a rank, which has been given its parent's `sys.path`."""
    sys.path.append(str(ENGINE))
    wake_without_preempting()
    runtime.install()
    nccl.install()
    with cuda_rules():
        yield
