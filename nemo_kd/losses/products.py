"""Matrix products on a CPU. On AMD's, torch's choice of MKL runs at half the speed of oneDNN, which it also ships."""

import functools
import os
from pathlib import Path

import torch
from torch import Tensor


@functools.cache
def prefers_onednn() -> bool:
    """The vendor decides, and no timing, so that a resumed run rounds as it did before."""
    info = Path("/proc/cpuinfo")
    is_amd = info.exists() and "AuthenticAMD" in info.read_text()
    return is_amd and torch.backends.mkldnn.is_available() and os.environ.get("NEMO_KD_ONEDNN") != "0"


def cpu_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, outside autograd."""
    large = left.dtype == right.dtype == torch.float32 and left.numel() * right.size(1) >= 2**24
    dense = right.is_contiguous() or right.T.is_contiguous()  # oneDNN crawls through anything else
    with torch.no_grad():
        if large and dense and prefers_onednn():
            return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return torch.mm(left, right, out=left.new_empty(0))
