"""`torch.cuda`, and the parts of torch that a build without CUDA does otherwise."""

import contextlib
import functools

import torch
from torch.nn.attention.bias import CausalBias
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulation import card
from tests.simulation.card import gpu
from tests.simulation.graphs import Graph
from tests.simulation.tensors import generator


def _nothing(*args, **kwargs):
    return None


def _anywhere(*args, **kwargs):
    return contextlib.nullcontext()


class _Stream:
    """Also an event. All work is done as it is asked for, so no stream ever runs ahead of another."""

    __init__ = record = wait = wait_event = wait_stream = _nothing

    def record_event(self, event=None):
        return event or self

    def query(self):
        return True

    def synchronize(self):
        gpu.wait("synchronize")


def _set_device(device):
    gpu.index = device if isinstance(device, int) else torch.device(device).index


def _reset_peak(*_):
    gpu.peak = gpu.allocated


def _empty_cache():
    gpu.reserved = gpu.allocated


def compile_as_fused(function=None, **options):
    """In the place of `torch.compile`. The function runs as it is written, and its temporaries take no memory."""
    return compile_as_fused if function is None else functools.wraps(function)(gpu.fused()(function))


def install():
    torch.compile = compile_as_fused
    torch.compiler.set_stance("force_eager")  # for what was compiled before that
    total = card.PROPERTIES.total_memory
    random_state = {
        "manual_seed": generator.manual_seed,
        "manual_seed_all": lambda seed: generator.manual_seed(seed),
        "get_rng_state": lambda *_, **__: gpu.check_no_capture("Reading the random state") or generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state_all": lambda states: generator.set_state(states[0]),
    }
    vars(torch.cuda.random).update(random_state)
    vars(torch.cuda).update(
        card.DESCRIPTION | random_state,
        default_generators=(generator,) * card.COUNT,
        _initialized=True,
        is_initialized=lambda: True,
        current_device=lambda: gpu.index,
        set_device=_set_device,
        device=_anywhere,
        stream=_anywhere,
        Stream=_Stream,
        Event=_Stream,
        current_stream=_Stream,
        default_stream=_Stream,
        synchronize=lambda *_: gpu.wait("synchronize"),
        memory_allocated=lambda *_: gpu.allocated,
        max_memory_allocated=lambda *_: gpu.peak,
        reset_peak_memory_stats=_reset_peak,
        # torch's allocator keeps what it has once taken, until it is told to give that back.
        memory_reserved=lambda *_: gpu.reserved,
        mem_get_info=lambda *_: (total - gpu.reserved, total),
        empty_cache=_empty_cache,
        CUDAGraph=Graph,
        get_sync_debug_mode=lambda: gpu.sync_debug_mode,
        set_sync_debug_mode=lambda mode: setattr(gpu, "sync_debug_mode", mode),
    )
    vars(torch.cuda.nvtx).update(range_push=lambda _: 0, range_pop=_nothing)
    torch.Tensor.record_stream = lambda *_: None
    # It compares devices, once within the modes and once outside them.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: {"shape": x.shape, "dtype": x.dtype}
    # A file names the device of each storage.
    torch.serialization.register_package(0, _location, _restored)
    CausalBias.__new__ = _marker


def _location(storage):
    return f"cuda:{gpu.index}" if hasattr(storage, "gpu_bytes") else None


def _restored(storage, location):
    if location.startswith("cuda"):
        with _disable_current_modes():
            gpu.hold(torch.empty(0, dtype=torch.uint8).set_(storage))
        return storage


def _marker(cls, *_):
    with _disable_current_modes():  # torch's old constructor can't make a subclass within a mode
        return torch.Tensor._make_subclass(cls, torch.empty(0))
