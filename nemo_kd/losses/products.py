"""Matrix products with at least fp32 results: rounded to bf16, close logits would differ mostly by noise."""

import contextlib
import functools
import importlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.errors import SlowPathWarning
from nemo_kd.losses.vocabulary import ABSENT, Shard

_BLOCK_ROWS = {"cpu": 2048, "cuda": 32768}
_COLUMNS_PER_THREAD = 256
_THIN_ROWS, _LARGE_WEIGHT = 64, 2**17
ALIGNMENT = 64
_ROUNDS = ContextVar("rounds", default=False)


def wide_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right`, outside autograd."""
    dtype = wide_type(left) if out is None else out.dtype
    if left.is_cpu:
        return cpu_product(left.to(dtype), right.to(dtype), out)
    if left.dtype == dtype:
        return torch.mm(left, right, out=out)
    out = left.new_empty(len(left), right.size(1), dtype=dtype) if out is None else out
    return torch.mm(left, right, out_dtype=dtype, out=out)


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for factors with the same two leading dimensions."""
    dtype, factors = wide_type(left), (left.flatten(0, 1), right.flatten(0, 1))
    if left.is_cpu or left.dtype == dtype:
        return torch.bmm(*(each.to(dtype) for each in factors)).unflatten(0, left.shape[:2])
    return torch.bmm(*factors, out_dtype=dtype).unflatten(0, left.shape[:2])


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, within the product itself wherever a library can do that."""
    if left.is_cpu and not _goes_to_onednn(left, right):
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
    elif left.is_cpu:
        _add_in_blocks(total, left, right)
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        _mixed_adder(left.device, left.dtype)(total, left, right)


def _add_in_blocks(total: Tensor, left: Tensor, right: Tensor) -> None:
    """A block of rows at a time, so that no second tensor of the total's size exists."""
    rows = _BLOCK_ROWS["cpu" if total.is_cpu else "cuda"]
    for block, part in zip(total.split(rows), left.split(rows), strict=True):
        block += product(part, right)


def _add_with_torch(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def _add_with_apex(total: Tensor, left: Tensor, right: Tensor) -> None:
    if not (left.T.is_contiguous() and total.is_contiguous()):  # it makes only the gradients of weights
        return _add_in_blocks(total, left, right)
    kernels = importlib.import_module("fused_weight_gradient_mlp_cuda")
    kernels.wgrad_gemm_accum_fp32(right.contiguous(), left.T, total)


@functools.cache
def _mixed_adder(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor, Tensor, Tensor], None]:
    """The first that gets a small case right. Older torch refuses an fp32 total for bf16 factors; Apex takes one."""
    if device.type == "meta":  # which has no values to compare
        return _add_with_torch
    factors = (torch.arange(2 * 16 * 32) % 7).view(2, 16, 32).to(device, dtype)
    left, right = factors[0].T, factors[1]
    for adder in (_add_with_torch, _add_with_apex):
        total = torch.ones(32, 32, device=device)
        with contextlib.suppress(RuntimeError, ImportError):
            adder(total, left, right)
            if total.equal(1 + left.float() @ right.float()):
                return adder
    text = "Gradients are added up in a pass of their own, which is slower, as neither torch nor Apex could fuse that."
    warnings.warn(text, SlowPathWarning, stacklevel=1)
    return _add_in_blocks


@functools.cache
def prefers_onednn() -> bool:
    """On AMD's CPUs with AVX-512, torch's choice of MKL runs at half the speed of oneDNN, which it also ships. With
    AVX2 alone, MKL is the faster by 10 to 30%.

    The CPU decides, and no timing, so that a resumed run rounds as it did before.
    """
    info = Path("/proc/cpuinfo")
    gains = info.exists() and "AuthenticAMD" in info.read_text() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return gains and torch.backends.mkldnn.is_available() and os.environ.get("NEMO_KD_ONEDNN") != "0"


@contextlib.contextmanager
def rounded_products() -> Iterator[None]:
    """Within this, `cpu_product` has oneDNN multiply in bf16 if the CPU can, which takes about 0.6 of the time."""
    before = _ROUNDS.set(torch.cpu._is_avx512_bf16_supported())
    try:
        yield
    finally:
        _ROUNDS.reset(before)


def cpu_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right` in their own type, outside autograd."""
    with torch.no_grad():
        if out is None and len(left) <= _THIN_ROWS and right.numel() >= _LARGE_WEIGHT and right.T.is_contiguous():
            return thin_product(left, right)
        if out is None and _goes_to_onednn(left, right):
            dtype = torch.bfloat16 if _ROUNDS.get() else left.dtype
            return _onednn_product(left.to(dtype), right.to(dtype)).to(left.dtype)
        if out is None:
            return torch.mm(left, right, out=left.new_empty(0))
        # A library passes over its result several times, so a wide one is made in blocks that stay in the cache.
        columns = _COLUMNS_PER_THREAD * torch.get_num_threads()
        for block, part in zip(out.split(columns, 1), right.split(columns, 1), strict=True):
            if _goes_to_onednn(left, part):  # which takes no `out`
                block.copy_(cpu_product(left, part))
            else:
                torch.mm(left, part, out=block)
        return out


def thin_product(rows: Tensor, right: Tensor) -> Tensor:
    """`rows @ right`, turned round. A CPU's library would copy the right factor first, which for few rows takes longer
    than multiplying does."""
    if rows.dtype == right.dtype == torch.float32 and right.T.is_contiguous() and prefers_onednn():
        return torch.ops.nemo_kd.onednn_product(right.T, rows.contiguous().T).T.contiguous()
    return torch.addmm(rows.new_zeros(()), right.T, rows.T, beta=0).T.contiguous()


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    # As in a weight's gradient. For the forward kernel, torch would first transpose the factor, in one thread.
    if left.stride(0) == 1 < left.stride(1) and left.dtype == torch.float32:
        like = left.new_empty(len(left), right.size(1))
        return torch.mkldnn_linear_backward_weights(left.T.to_mkldnn(), right.to_mkldnn(), like, False)[0]
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


# Opaque to the compiler, which would demand that the right factor is a constant.
torch.library.define("nemo_kd::onednn_product", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("nemo_kd::onednn_product", "cpu", _onednn_product)
torch.library.register_fake("nemo_kd::onednn_product", torch.mm)


def _goes_to_onednn(left: Tensor, right: Tensor) -> bool:
    large = left.dtype == right.dtype == torch.float32 and left.numel() * right.size(1) >= 2**24
    dense = right.is_contiguous() or right.T.is_contiguous()  # oneDNN crawls through anything else
    return large and dense and prefers_onednn()


class OutputLayer:
    """This rank's real rows of the weight, filled up with zeros to a multiple of `ALIGNMENT`.

    Only the last few rows are copied for that. The weight's own padding is never read, as it may hold anything.
    """

    def __init__(self, weight: Tensor, shard: Shard, dtype: torch.dtype) -> None:
        """`dtype` is that of the logits."""
        self._weight, self._real = weight, shard.real
        # Alone, a rank can leave the padding out. In a group, all shards keep one width.
        blocks = math.ceil((shard.columns if shard.group else shard.real) / ALIGNMENT)
        # Rows that lie a large power of two apart would compete for the same few lines of a CPU's cache.
        self.columns = (blocks | 1 if weight.is_cpu else blocks) * ALIGNMENT
        whole = shard.real // ALIGNMENT * ALIGNMENT
        parts = {0: weight[:whole]} if whole else {}
        if whole < shard.real:
            parts[whole] = pad(weight[whole : shard.real], (0, 0, 0, whole + ALIGNMENT - shard.real))
        self._parts = [(slice(start, start + len(part)), part) for start, part in parts.items()]
        self._logits, self._gradient = weight.new_empty(0, dtype=dtype), weight.new_empty(0)

    def blank_logits(self, tokens: int) -> Tensor:
        """[tokens, columns], in the same memory for each chunk."""
        return self._logits.resize_(tokens, self.columns)

    def blank_gradient(self, tokens: int) -> Tensor:
        """The same for the gradient by the logits, in the weight's type."""
        return self._gradient.resize_(tokens, self.columns)

    def fill_logits(self, hidden: Tensor, finish: Callable[[Tensor], object] | None = None) -> None:
        """Those that `blank_logits` gave last. `finish` changes the products in place."""
        for columns, part in self._parts:
            product(hidden, part.T, out=self._logits[:, columns])
        if finish:
            finish(self._logits[:, : self._real])
        self._logits[:, self._real :].fill_(ABSENT)

    def hidden_gradient(self, gradient: Tensor) -> Tensor:
        total = self._logits.new_zeros(len(gradient), self._weight.size(1))
        for columns, part in self._parts:
            add_product(total, gradient[:, columns], part)
        return total

    def zero_gradient(self) -> Tensor:
        """With a row for each of the weight's rows, and for each column of the logits."""
        return self._logits.new_zeros(max(len(self._weight), self.columns), self._weight.size(1))
