"""Decode steps on a CPU, compiled a layer at a time, so that layers of one kind share their kernels."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.utils._pytree import tree_leaves

from nemo_kd.backends.decoding.cache import LayerCache, Pass
from nemo_kd.backends.decoding.decoder import Decoder, call_plainly
from nemo_kd.backends.decoding.steps import PlainSteps
from nemo_kd.losses import Head
from nemo_kd.losses.passes import KERNELS, run_compiled
from nemo_kd.losses.products import thin_product

FEW_ROWS = 16
_VECTORS = {"AVX2": 2, "AVX512": 1}.get(torch.backends.cpu.get_cpu_capability(), 0)  # for an entry of each row
_SUMS = 8  # at a time, enough to keep a core's adders busy
# Importing NeMo has the compiler suppress its errors, and each of Megatron's row-parallel layers warns of itself.
_TRACING = {"suppress_errors": False, "ignore_logger_methods": {warnings.warn}, "recompile_limit": 32}


class CompiledSteps(PlainSteps):
    run = staticmethod(run_compiled)

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._met = set[tuple[int, int]]()  # chunks with counts of rows

    def padded(self, count: int, most: int) -> int:
        return max(super().padded(count, most), FEW_ROWS)

    def layers(self, chunk: int, given: Tensor, step: Pass, caches: Sequence[LayerCache]) -> Tensor:
        call, rows = _compiled_call(), len(step.slots)
        if (chunk, rows) not in self._met:  # it may be compiled now, and then for any count of rows and pages
            self._met.add((chunk, rows))
            call = functools.partial(_for_any_rows, rows)
            for tensor in filter(torch.is_tensor, tree_leaves([step, [each.tensors() for each in caches]])):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with _compiling():
            # With the strides of a later layer's input, the first needs no kernels of its own.
            return self._decoder.layers(chunk, given.clone(memory_format=torch.contiguous_format), step, caches, call)

    def logits(self, head: Head) -> Tensor:
        if (rows := len(head.hidden)) > FEW_ROWS or not _suits_sums(head.weight):
            return head.logits()
        with _compiling():
            return head.finish(_compiled_logits()(pad(head.hidden, (0, 0, 0, FEW_ROWS - rows)), head.weight)[:rows])


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """`portable` turns it off for the sake of Megatron's small functions."""
    with torch.compiler.set_stance("default"), torch._dynamo.config.patch(_TRACING):
        yield


def _for_any_rows(rows: int, *args: Any, **kwargs: Any) -> Any:
    for tensor in filter(torch.is_tensor, tree_leaves([args, kwargs])):
        torch._dynamo.maybe_mark_dynamic(tensor, [axis for axis, size in enumerate(tensor.shape[:-1]) if size == rows])
    return _compiled_call()(*args, **kwargs)


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    return torch.compile(call_plainly, backend=_with_our_products, fullgraph=True)


@functools.cache
def _compiled_logits() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_linear, dynamic=False, options=dict(KERNELS))


def _with_our_products(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    def matmul(left: Tensor, right: Tensor) -> Tensor:
        return _linear(left, right.T) if right.ndim == 2 else left @ right

    for node in graph.graph.nodes:
        node.target = {torch.matmul: matmul, linear: _linear}.get(node.target, node.target)
    graph.recompile()
    return torch._inductor.compile(graph, inputs, KERNELS | {"size_asserts": False})  # the guards have checked them


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = input.flatten(0, -2)
    if _suits_sums(weight) and rows.size(0) == FEW_ROWS:
        products = _as_sums(rows, weight).view(*input.shape[:-1], -1)
    else:
        products = _in_memory(thin_product(rows, weight.T)).view(*input.shape[:-1], -1)
    return products if bias is None else products + bias


def _in_memory(matrix: Tensor) -> Tensor:
    """Row by row. The compiler would otherwise read a transposed matrix where it lies, an entry at a time."""
    return matrix.contiguous().as_strided(matrix.shape, (matrix.size(1), 1))


def _suits_sums(weight: Tensor) -> bool:
    return _VECTORS > 0 and weight.dtype == torch.float32 and len(weight) % _SUMS == 0


def _as_sums(rows: Tensor, weight: Tensor) -> Tensor:
    """The compiler fuses these into one loop, which multiplies each weight as it arrives from memory.

    A library reads and multiplies in turn, and at this size the two take about equally long.
    """
    columns, streams = _in_memory(rows.T).chunk(_VECTORS, 1), weight.unflatten(0, (_SUMS // _VECTORS, -1))
    sums = [torch.cat([(each[..., None] * part).sum(1) for part in columns], 1) for each in streams]
    return torch.cat(sums).T.contiguous()
