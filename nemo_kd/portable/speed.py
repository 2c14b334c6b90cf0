"""How fast this device multiplies matrices, which no step can beat."""

import time

import torch


def matmul_rate(dtype: torch.dtype = torch.float32, repeats: int = 3) -> float:
    """FLOPs a second of a large product, at best. A CPU is measured in fp32: many take minutes in bf16."""
    on_gpu = torch.cuda.is_available()
    size = 8192 if on_gpu else 1024
    left, right, out = torch.ones(3, size, size, device="cuda" if on_gpu else "cpu", dtype=dtype if on_gpu else None)
    best = float("inf")
    for _ in range(repeats):
        started = time.perf_counter()
        torch.mm(left, right, out=out)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best
