"""Imported by the server that forks the simulated ranks, so that they share one import of NeMo and the engine."""

import importlib
import sys
from unittest import mock

import torch

from nemo_kd.portable import startup
from tests.simulation import engine, runtime

startup.hide_gpus()  # with any kernels that this machine has for a real one
del sys.modules["transformer_engine"]
torch.compile = runtime.compile_as_fused
engine.install()
with mock.patch.object(startup, "hide_gpus"):
    importlib.import_module("nemo_kd.jobs.preload")
