"""How fast this device multiplies matrices, and how much memory a process has needed."""

import os
import resource
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor


def matmul_rate(dtype: torch.dtype = torch.float32, repeats: int = 3) -> float:
    """FLOPs a second of a large product, at best. A CPU is measured in fp32: many take minutes in bf16."""
    on_gpu = torch.cuda.is_available()
    size = 8192 if on_gpu else 1024
    left, right = torch.ones(2, size, size, device="cuda" if on_gpu else "cpu", dtype=dtype if on_gpu else None)
    best = float("inf")
    for _ in range(repeats):
        started = time.perf_counter()
        torch.mm(left, right)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def peak_memory() -> int:
    """Bytes: of tensors on a GPU, else of the whole process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def fastest_products() -> Iterator[None]:
    """On AMD's CPUs, give large fp32 products to oneDNN. torch's choice, MKL, runs there at half the speed or less.

    The vendor decides, and no timing, so that a resumed run rounds as it did before.
    """
    info = Path("/proc/cpuinfo")
    is_amd = info.exists() and "AuthenticAMD" in info.read_text()
    unwanted = torch.cuda.is_available() or os.environ.get("NEMO_KD_ONEDNN") == "0"
    if unwanted or not is_amd or not torch.backends.mkldnn.is_available():
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of replacing a kernel
            library.impl("mm", _product, "CPU")
        yield


def _product(left: Tensor, right: Tensor) -> Tensor:
    dense = right.is_contiguous() or right.T.is_contiguous()  # oneDNN crawls through anything else
    if left.dtype == right.dtype == torch.float32 and dense and left.numel() * right.size(1) >= 2**24:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    with torch.no_grad():
        return torch.mm(left, right, out=left.new_empty(0))
