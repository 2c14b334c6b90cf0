"""How fast this device multiplies matrices, and how much memory a process has needed."""

import resource
import sys
import time

import torch


def matmul_rate(dtype: torch.dtype = torch.float32, repeats: int = 3) -> float:
    """FLOPs a second of a large product, at best. A CPU is measured in fp32: many take minutes in bf16."""
    on_gpu = torch.cuda.is_available()
    size = 8192 if on_gpu else 1024 if torch.get_num_threads() > 1 else 512  # enough to reach the full rate
    # Random factors, as a GPU draws less power on constant ones, and so runs faster than it will in training.
    generator = torch.Generator("cuda" if on_gpu else "cpu")
    left, right = torch.randn(
        2, size, size, generator=generator, device=generator.device, dtype=dtype if on_gpu else None
    )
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
