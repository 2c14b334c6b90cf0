"""The two ways to run one of the head's passes: as it is written, or compiled."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

Runner = Callable[..., Any]
"""Takes a pass and its arguments, and returns what the pass does."""

_CACHED_LOGITS = 2**18


def run_plain(function: Callable[..., Any], *arguments: Any) -> Any:
    """A CPU takes a few rows at a time, so that what lies between two operations stays in its cache."""
    leaves, layout = tree_flatten(arguments)
    logits = next(filter(_has_rows, leaves))
    step = max(_CACHED_LOGITS // logits.size(1), 1)
    if not logits.is_cpu or len(logits) <= step:
        return function(*arguments)
    results = [
        function(*tree_unflatten([leaf[start : start + step] if _has_rows(leaf) else leaf for leaf in leaves], layout))
        for start in range(0, len(logits), step)
    ]
    return None if results[0] is None else tree_map(lambda *parts: torch.cat(parts), *results)


def run_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """One kernel serves any number of tokens above 1."""
    tensors = list(filter(_has_rows, tree_leaves(arguments)))
    if len(tensors[0]) < 2:
        return function(*arguments)
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    # On a CPU, `portable` turns compiling off for the sake of Megatron's small functions.
    with torch.compiler.set_stance("default") if tensors[0].is_cpu else contextlib.nullcontext():
        return _compiled(function)(*arguments)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, options={"compile_threads": 1})  # no pool of workers for each rank


def _has_rows(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0
