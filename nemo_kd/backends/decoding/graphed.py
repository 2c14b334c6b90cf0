"""Decode steps on a GPU, each replayed from a CUDA graph in one launch."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from nemo_kd.backends.decoding.cache import LayerCache, Pass
from nemo_kd.backends.decoding.decoder import Decoder
from nemo_kd.backends.decoding.steps import PlainSteps
from nemo_kd.losses.passes import run_compiled


class GraphedSteps(PlainSteps):
    """The first step of each shape runs plainly, which loads its kernels. The second is captured."""

    run = staticmethod(run_compiled)

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._stream = torch.cuda.Stream()
        self._replays: dict[tuple[int, ...], Callable[..., Tensor] | None] = {}
        self._latest: Any = None  # keeps the pool alive, in which all the graphs have their activations

    def padded(self, count: int, most: int) -> int:
        """Few shapes, as each takes a capture. Up to 64 rows, a GPU spends its time on reading the weights."""
        return min(max(1 << (count - 1).bit_length(), 64), most)

    def layers(self, chunk: int, given: Tensor, step: Pass, caches: Sequence[LayerCache]) -> Tensor:
        assert step.pages
        plainly = functools.partial(super().layers, chunk, caches=caches)
        if (shape := (id(caches), len(step.slots), len(step.pages.owners))) not in self._replays:
            self._replays[shape] = None
            return plainly(given, step)
        self._replays[shape] = replay = self._replays[shape] or self._captured(plainly, given, step)
        return replay(given, step)

    def forget(self) -> None:
        self._replays.clear()

    def _captured(self, function: Callable[..., Tensor], *like: Any) -> Callable[..., Tensor]:
        """Not by `torch.cuda.graph`, which waits for the device and empties the allocator's cache each time."""
        graph, inputs = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, like)
        with torch.cuda.stream(self._stream):
            # Other threads, such as NCCL's watchdog and the one that pins batches, go on calling CUDA.
            graph.capture_begin(self._latest and self._latest.pool(), capture_error_mode="thread_local")
            try:
                output = function(*inputs)
            finally:
                graph.capture_end()
        self._latest = graph

        def replay(*given: Any) -> Tensor:
            for fixed, new in zip(tree_leaves(inputs), tree_leaves(given), strict=True):
                fixed.copy_(new)
            graph.replay()
            return output.clone()  # another graph may use its memory

        return replay


@contextlib.contextmanager
def refusing_waits() -> Iterator[None]:
    """Within this, a wait for the device raises an error. In a capture it would also leave CUDA in a broken state."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
