"""The output layers and the loss alone, forward and backward: ours, plain torch, and Liger's if it is installed."""

import argparse
import functools
import importlib.util
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch
from machine import held, processor, reset_peak
from torch import Tensor

from nemo_kd.losses import JSD, ForwardKL, Head, LogitLoss, fused_head
from nemo_kd.losses.cross_tokenizer import CrossTokenizerTargets

if torch.cuda.is_available():
    DEVICE, DTYPE, VOCABULARY, TOKENS, WIDTHS = "cuda", torch.bfloat16, 128256, 8192, (2048, 4096)
else:
    DEVICE, DTYPE, VOCABULARY, TOKENS, WIDTHS = "cpu", torch.float32, 49152, 2048, (576, 960)
BETAS = {"forward_kl": 0, "jsd": 0.5}  # Liger's JSD at 0 is the forward KL


def ours(student: Head, teacher: Head, counted: Tensor, beta: float) -> Tensor:
    if len(counted) < len(student.hidden):
        student, teacher = (Head(head.hidden[counted], head.weight) for head in (student, teacher))
    return fused_head(student, teacher, loss=LogitLoss(JSD(beta) if beta else ForwardKL())).loss / len(counted)


def across(student: Head, teacher: Head, counted: Tensor, beta: float) -> Tensor:
    """Ours between two tokenizers, which have three quarters of their tokens in common."""
    count, everywhere = VOCABULARY * 3 // 4, torch.ones_like(counted, dtype=torch.bool)
    classes = {f"{role}_classes": torch.randperm(VOCABULARY, device=DEVICE) % count for role in ("student", "teacher")}
    rows = {"aligned": everywhere, "labels": counted, "labelled": everywhere}
    targets = CrossTokenizerTargets(head=teacher, class_count=count, **classes, **rows)
    return fused_head(student, targets, loss=LogitLoss(JSD(beta) if beta else ForwardKL())).loss / len(counted)


def plain(student: Head, teacher: Head, counted: Tensor, beta: float) -> Tensor:
    log_s, log_t = ((head.hidden @ head.weight.T).float().log_softmax(-1) for head in (student, teacher))
    return (JSD(beta) if beta else ForwardKL()).terms(log_t, log_s).sum(-1)[counted].mean()


def liger(student: Head, teacher: Head, counted: Tensor, beta: float) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    labels = torch.full((len(student.hidden),), -100, device=DEVICE).index_fill_(0, counted, 0)
    return LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1, beta=beta)(*student, *teacher, labels)


def measure(loss: Callable[..., Tensor], name: str, tokens: int, every: int) -> tuple[float, float, float]:
    """The best seconds, the MB beyond inputs and gradients, and the loss."""
    torch.manual_seed(0)
    noise = functools.partial(torch.randn, device=DEVICE, dtype=DTYPE)
    student, teacher = (Head(noise(tokens, width), noise(VOCABULARY, width).mul_(width**-0.5)) for width in WIDTHS)
    counted, times = torch.arange(0, tokens, every, device=DEVICE), []
    for _ in range(10 if DEVICE == "cuda" else 3 if tokens == TOKENS else 2):  # the first may compile
        for tensor in student:
            tensor.requires_grad_().grad = None
        reset_peak()
        before, started = held(peak=False), time.perf_counter()
        value = loss(student, teacher, counted, BETAS[name])
        value.backward()
        extra = held(peak=True) - before - sum(tensor.nbytes for tensor in student)
        times.append(time.perf_counter() - started)
    return min(times), extra / 1e6, value.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--more", action="store_true", help="add plain torch, a quarter counted, and more tokens")
    options = parser.parse_args()
    losses = [*[liger] * bool(importlib.util.find_spec("liger_kernel")), ours, *[plain] * options.more]
    cases = [(loss, name, TOKENS, 1) for name in BETAS for loss in losses]
    cases.append((across, "forward_kl", TOKENS, 1))
    cases += [(ours, "forward_kl", TOKENS, 4), (ours, "forward_kl", 10 * TOKENS, 1)] * options.more
    results: dict[tuple, list[tuple[float, float, float]]] = {case: [] for case in cases}
    for case in cases * options.rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[case].append(pool.submit(measure, *case).result())

    print(processor())
    print("| Divergence | Who | Tokens | Counted | Seconds | Extra MB | Loss |\n" + "|---" * 7 + "|")
    for (loss, name, tokens, every), rounds in results.items():
        seconds, extra, value = map(median, zip(*rounds, strict=True))
        counts = f"{tokens:,} | {tokens // every:,}"
        print(f"| `{name}` | {loss.__name__} | {counts} | {seconds:.3g} | {extra:,.0f} | {value:.4f} |")


if __name__ == "__main__":
    main()
