"""The output layers and the loss alone, forward and backward: ours, plain torch, and Liger's if it is installed."""

import argparse
import functools
import importlib.util
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from nemo_kd.losses import Head, fused_head

if torch.cuda.is_available():
    DEVICE, DTYPE, VOCABULARY, TOKENS, WIDTHS = "cuda", torch.bfloat16, 128256, 8192, (2048, 4096)
else:
    DEVICE, DTYPE, VOCABULARY, TOKENS, WIDTHS = "cpu", torch.float32, 49152, 2048, (576, 960)


def ours(student: Head, teacher: Head, counted: Tensor) -> Tensor:
    if len(counted) < len(student.hidden):
        student, teacher = (Head(head.hidden[counted], head.weight) for head in (student, teacher))
    return fused_head(student, teacher).loss / len(counted)


def plain(student: Head, teacher: Head, counted: Tensor) -> Tensor:
    log_s, log_t = ((head.hidden @ head.weight.T).float().log_softmax(-1) for head in (student, teacher))
    return (log_t.exp() * (log_t - log_s)).sum(-1)[counted].mean()


def liger(student: Head, teacher: Head, counted: Tensor) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    labels = torch.full((len(student.hidden),), -100, device=DEVICE).index_fill_(0, counted, 0)
    return LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1, beta=0)(*student, *teacher, labels)


def held(peak: bool) -> int:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:" if peak else "VmRSS:")[1].split()[0])


def measure(loss: Callable[..., Tensor], tokens: int, every: int) -> tuple[float, float, float]:
    """The best seconds, the MB beyond inputs and gradients, and the loss."""
    torch.manual_seed(0)
    noise = functools.partial(torch.randn, device=DEVICE, dtype=DTYPE)
    student, teacher = (Head(noise(tokens, width), noise(VOCABULARY, width).mul_(width**-0.5)) for width in WIDTHS)
    counted, times = torch.arange(0, tokens, every, device=DEVICE), []
    for _ in range(10 if DEVICE == "cuda" else 3 if tokens == TOKENS else 2):  # the first may compile
        for tensor in student:
            tensor.requires_grad_().grad = None
        torch.cuda.reset_peak_memory_stats() if DEVICE == "cuda" else Path("/proc/self/clear_refs").write_text("5")
        before, started = held(peak=False), time.perf_counter()
        value = loss(student, teacher, counted)
        value.backward()
        extra = held(peak=True) - before - sum(tensor.nbytes for tensor in student)
        times.append(time.perf_counter() - started)
    return min(times), extra / 1e6, value.item()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases = [(plain, TOKENS, 1), *[(liger, TOKENS, 1)] * bool(importlib.util.find_spec("liger_kernel"))]
    cases += [(ours, TOKENS, 1), (ours, TOKENS, 4), (ours, 10 * TOKENS, 1)]
    print("| Who | Tokens | Counted | Seconds | Extra MB | Loss |\n" + "|---" * 6 + "|")
    for loss, tokens, every in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, extra, value = pool.submit(measure, loss, tokens, every).result()
        print(
            f"| {loss.__name__} | {tokens:,} | {tokens // every:,} | {seconds:.3g} | {extra:,.0f} | {value:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
