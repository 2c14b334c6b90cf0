"""The simulated GPU's own rules, each against what torch documents for CUDA."""

import io
import os

import pytest
import torch

from tests.ranks import run_ranks
from tests.simulation.card import DeviceFault, gpu

pytestmark = [pytest.mark.stack, pytest.mark.simulated_gpu]
# With x on the GPU and h on the host: how often the host waits, or `None` for a fault.
RULES = {
    "x + h": None,
    "x + h[0]": 0,
    "h[0].add_(x[0])": None,
    "torch.cat([x, h])": None,
    "h[x.long()]": None,
    "x.numpy()": None,
    "x.pin_memory()": None,
    "torch.rand(1, device='cuda', generator=torch.Generator())": None,
    "torch.ones(1, device='cuda:1')": None,
    "x[None].bfloat16() @ x[:, None]": None,
    "torch.distributed.all_reduce(h)": None,
    "torch.distributed.all_reduce(x[::2])": None,
    "torch.distributed.all_reduce(x)": 0,
    "x.sum().item()": 1,
    "bool(x[0] > 0)": 1,
    "x.tolist()": 1,
    "x.cpu()": 1,
    "h.copy_(x)": 1,
    "x[x > 0]": 1,
    "x.__setitem__(x > 0, 0)": 0,
    "x.__setitem__(x > 0, x[0] + 1)": 1,
    "x[[0, 2]]": 1,
    "x.nonzero()": 1,
    "x.new_tensor([1])": 1,
    "torch.tensor([1], device='cuda')": 1,
    "torch.zeros_like(h, device='cuda') + torch.arange(4, device=0)": 0,
    "torch.zeros_like(x, device='cpu') + h": 0,
    "h.cuda(non_blocking=True)": 1,
    "h.pin_memory().cuda(non_blocking=True) + x": 0,
    "(h.requires_grad_().cuda() * x).sum().backward() or h.grad + h": 2,
}


def _waits_of(code):
    names = {"torch": torch, "x": torch.ones(4, device="cuda"), "h": torch.ones(4)}
    gpu.ledger.clear()
    try:
        eval(code, names)
    except DeviceFault:
        return None
    return sum(count for (kind, *_), count in gpu.ledger.items() if kind == "wait")


def _apply_the_rules():
    return {code: _waits_of(code) for code in RULES}


def test_what_is_refused_and_what_waits():
    assert run_ranks(_apply_the_rules, 1)[0] == RULES


def _check_copies_memory_and_files():
    ones = torch.ones(1000, device="cuda")
    early = ones.to("cpu", non_blocking=True)
    assert early.isnan().all()
    torch.cuda.synchronize()
    assert early.equal(torch.ones(1000))

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    view = (ones + 1 + 1)[:1]
    assert (torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before) == (4096, 8192)
    del view
    assert torch.cuda.memory_allocated() == before

    torch.save(ones, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).is_cuda
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu").is_cpu

    state = torch.get_rng_state()
    assert not torch.rand(9, device="cuda").equal(torch.rand(9, device="cuda")) and torch.get_rng_state().equal(state)

    if not (child := os.fork()):
        try:
            ones + 1
        except DeviceFault:
            os._exit(7)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_copies_memory_files_random_numbers_and_forks():
    assert run_ranks(_check_copies_memory_and_files, 1) == [7]
