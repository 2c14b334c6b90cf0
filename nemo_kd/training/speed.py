"""How fast this device multiplies matrices, and how much time and memory a process has needed."""

import resource
import sys
import time
import timeit

import torch

_LONG_ENOUGH, _LARGEST = 0.002, 8192  # seconds, and rows. A product of either reaches the device's full rate.


def matmul_rate(dtype: torch.dtype = torch.float32, repeats: int = 3) -> float:
    """FLOPs a second of a large product, at best. A CPU is measured in fp32: many take minutes in bf16."""
    device, dtype = ("cuda", dtype) if torch.cuda.is_available() else ("cpu", torch.float32)
    size = 1024 if torch.get_num_threads() > 1 else 512
    while (seconds := _best_time(size, device, dtype, repeats)) < _LONG_ENOUGH and size < _LARGEST:
        size *= 2
    return 2 * size**3 / seconds


def _best_time(size: int, device: str, dtype: torch.dtype, repeats: int) -> float:
    # Random factors, as a GPU draws less power on constant ones, and so runs faster than it will in training.
    left, right = torch.randn(2, size, size, generator=torch.Generator(device), device=device, dtype=dtype)
    return min(timeit.repeat(lambda: torch.mm(left, right)[0, 0].item(), number=1, repeat=repeats))


def clock_without_compiling() -> float:
    """Seconds. It stands still while torch compiles."""
    return time.perf_counter() - torch._dynamo.utils.calculate_time_spent()["total_wall_time"]


def peak_memory() -> int:
    """Bytes: of tensors on a GPU, else of the whole process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
