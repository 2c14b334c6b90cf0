"""The state of this process's GPU: which tensors lie on it, its memory, and a ledger of its dealings with the host."""

import collections
import contextlib
import os
import sys
import weakref
from types import SimpleNamespace

import torch

COUNT = 8
PROPERTIES = SimpleNamespace(name="Simulated GPU", major=9, minor=0, multi_processor_count=132, total_memory=4 * 2**30)
# All that a process learns of the GPUs without using one.
DESCRIPTION = {
    "is_available": lambda: True,
    "device_count": lambda: COUNT,
    "is_bf16_supported": lambda *_, **__: True,
    "is_current_stream_capturing": lambda: bool(gpu.capture),
    "get_device_name": lambda *_: PROPERTIES.name,
    "get_device_properties": lambda *_: PROPERTIES,
    "get_device_capability": lambda *_: (PROPERTIES.major, PROPERTIES.minor),
    "nccl": SimpleNamespace(version=lambda: (0, 0, 0)),
}
_PLUMBING = ("torch.", "contextlib", "tests.simulation", "nemo_kd.portable.transfers")
_BLOCK = 512  # torch's allocator rounds each size up to this


class DeviceFault(BaseException):
    """What a real GPU would refuse. It is no `Exception`, which a fast path that gives way would swallow."""


class _Card:
    def __init__(self):
        self.index, self.process = 0, None  # the current device, and the process that has begun to use it
        self.allocated = self.peak = self.reserved = 0
        self.ledger = (
            collections.Counter()
        )  # by ("wait", "copy", "kernel" or "graph", what it was, where it was called)
        self.capture, self.sync_debug_mode = None, 0  # the graph that is being captured
        self._unfinished, self._fused = [], 0

    def hold(self, tensor):
        """From now on, the tensor's storage lies on the GPU."""
        storage = storage_of(tensor)
        if not hasattr(storage, "gpu_bytes"):
            self.check_use()
            storage.gpu_bytes = [0]
            weakref.finalize(storage, self._resize, storage.gpu_bytes, 0).atexit = False
        self._resize(storage.gpu_bytes, -(-storage.nbytes() // _BLOCK) * _BLOCK)
        return tensor

    def check_use(self, index=None):
        self.process = self.process or os.getpid()
        if self.process != os.getpid():
            raise DeviceFault("A forked process can't use CUDA once its parent has.")
        if (index := self.index if index is None else index) != (own := int(os.environ.get("LOCAL_RANK", 0))):
            raise DeviceFault(f"The rank that has GPU {own} uses GPU {index}.")

    def check_no_capture(self, what):
        if self.capture:
            raise DeviceFault(f"{what} can't be a part of a CUDA graph.")

    def _resize(self, held, size):
        self.allocated, held[0] = self.allocated + size - held[0], size
        if not self._fused:
            self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.allocated)

    @contextlib.contextmanager
    def fused(self):
        """What is made and dropped within this takes no memory, as within a compiled kernel."""
        self._fused += 1
        try:
            yield
        finally:
            self._fused -= 1
            self._resize([0], 0)

    def note(self, kind, what):
        self.ledger[kind, what, _caller()] += 1

    def wait(self, what):
        """The host waits until the GPU has done all its work."""
        self.check_no_capture(f"A wait for {what}")
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.note("wait", what)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            while self._unfinished:
                target, values = self._unfinished.pop()
                target.copy_(values)

    def copied(self, host_tensor, *, to_gpu, non_blocking):
        """CUDA may make the host wait for any copy whose memory on the host is not pinned."""
        what = "to the GPU" if to_gpu else "to the host"
        self.check_no_capture(f"A copy {what}")
        self.note("copy", what)
        if not (non_blocking and is_pinned(host_tensor)):
            self.wait(f"a copy {what}" + ", unpinned" * bool(non_blocking))
        elif not to_gpu:  # until the host next waits, it would read other bytes
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                target = host_tensor.data
                self._unfinished.append((target, target.clone()))
                target.fill_(torch.nan if target.is_floating_point() else 111)


gpu = _Card()


def storage_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # transformers makes its masks under vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def on_gpu(tensor):
    return hasattr(storage_of(tensor), "gpu_bytes")


def is_pinned(tensor):
    return hasattr(storage_of(tensor), "pinned")


def pin(tensor):
    storage_of(tensor).pinned = True
    return tensor


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _caller():
    """The innermost function that is no plumbing."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
