"""Faster matrix products on AMD's CPUs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nemo_kd.losses.products import cpu_product, prefers_onednn


@contextmanager
def fastest_products() -> Iterator[None]:
    """Within this, every layer's products on a CPU go through `cpu_product`, where that is faster."""
    if torch.cuda.is_available() or not prefers_onednn():
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of replacing a kernel
            library.impl("mm", cpu_product, "CPU")
        yield
