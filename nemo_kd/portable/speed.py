"""Faster kernels for the ranks of this package's own commands, whose whole process is ours."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from nemo_kd.losses.products import cpu_product, prefers_onednn


@contextmanager
def faster_kernels() -> Iterator[None]:
    from megatron.core.models.common.embeddings import rope_utils

    from nemo_kd.portable.rope import rotate

    with mock.patch.object(rope_utils, "_apply_rotary_pos_emb_bshd", rotate), fastest_products():
        yield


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
