"""The head's passes over a chunk of logits. Compiled, each reads the logits once.

Every tensor argument has a row for each token, or no dimension at all, and rows never meet. Nothing here talks to
other ranks: `chunk.py` does that between the passes.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from nemo_kd.losses.divergences import Divergence
from nemo_kd.losses.vocabulary import ABSENT

_STRETCH = 512
Runner = Callable[..., Any]
"""Takes a pass and its arguments, and returns what the pass does."""
_CACHED_LOGITS = 2**18
# No pool of workers for each rank, and fused multiply-adds.
KERNELS: dict[str, Any] = {"compile_threads": 1, "cpp.enable_floating_point_contract_flag": "fast"}
_LN2, _LN2_HEAD = math.log(2), 355 / 512  # whose multiples are exact in fp32


class Softmax(NamedTuple):
    """Logits [tokens, columns], and the two numbers [tokens, 1] that turn a row into log-probabilities."""

    logits: Tensor
    peak: Tensor
    log_sum: Tensor
    temperature: float

    def log_probs(self, logits: Tensor | None = None) -> Tensor:
        """Of all its logits, or of some. Subtracting the peak first keeps small differences between large logits."""
        return _tempered((self.logits if logits is None else logits) - self.peak, self.temperature).sub_(self.log_sum)


class Labels(NamedTuple):
    """What the gradient of the language-model loss is made of."""

    student: Softmax  # at temperature 1
    column: Tensor  # [tokens, 1]; -1 where another rank has the label
    weight: Tensor


class Bucket(NamedTuple):
    """The entries whose teacher logit is more than `depth` below the peak, which count as a single entry."""

    depth: Tensor
    log_s: Tensor  # of the student's mass in it
    slope: Tensor


def masses(logits: Tensor, temperatures: tuple[float, ...]) -> tuple[Tensor, ...]:
    """Each row's peak, and at each temperature the sum of its exponentials relative to that peak."""
    if not torch.compiler.is_compiling():
        return _masses(logits, temperatures)
    # A row is too long for a GPU to hold between its peak and its sum. A stretch of it is read only once.
    peaks, *sums = _masses(logits.unflatten(1, (-1, math.gcd(logits.size(1), _STRETCH))), temperatures)
    peak = peaks.amax(1)
    return peak, *(each.sum(1) for each in rebased(sums, peaks - peak[:, None], temperatures))


def rebased(sums: Sequence[Tensor], shift: Tensor, temperatures: tuple[float, ...]) -> list[Tensor]:
    """The sums of `masses`, relative to another peak, which theirs lies `shift` above."""
    return [each * (shift / temperature).exp_() for each, temperature in zip(sums, temperatures, strict=True)]


def bucket_masses(teacher: Softmax, student: Softmax, depth: Tensor) -> tuple[Tensor, ...]:
    """`masses` of the teacher's and then of the student's log-probabilities in the bucket."""
    kept = teacher.peak - teacher.logits <= depth
    theirs, ours = (masses(side.log_probs().masked_fill_(kept, ABSENT), (1.0,)) for side in (teacher, student))
    return *theirs, *ours


def forward_kl(teacher: Softmax, student: Softmax, weight: Tensor, labels: Labels | None, out: Tensor | None) -> Tensor:
    """Each row's KL(t ‖ s). Its gradient is s - t, which needs no sum, so the same pass writes it to `out`."""
    log_t, log_s = teacher.log_probs(), student.log_probs()
    sums = (log_t - log_s).mul_(t := exp_(log_t)).sum(-1, keepdim=True)
    if out is not None:
        _write(exp_(log_s).sub_(t).mul_(weight), labels, out)
    return sums


def slopes(
    divergence: Divergence, teacher: Softmax, student: Softmax, bucket: Bucket | None, out: Tensor | None
) -> Tensor:
    """Writes the divergence's derivative by `log_s` to `out`. Returns each row's sums of its terms and of that."""
    log_t, log_s = teacher.log_probs(), student.log_probs()
    if bucket is None:
        sums, by_log_s = divergence.sums_and_slopes(log_t, log_s)
    else:
        kept = teacher.peak - teacher.logits <= bucket.depth
        sums, by_log_s = divergence.sums_and_slopes(log_t.where(kept, ABSENT), log_s.where(kept, ABSENT))
        # An entry of the bucket takes the bucket's slope in proportion to its share of the student's mass there.
        by_log_s = by_log_s.where(kept, log_s.sub_(bucket.log_s).clamp_(max=0).exp_().mul_(bucket.slope))
    if out is not None:
        out.copy_(by_log_s)
    return torch.stack([sums, by_log_s.sum(-1)], -1)


def remainder(student: Softmax, by_log_s: Tensor, total: Tensor) -> Tensor:
    """Each row's sum of the gradient, which is 0 but for what rounding left of a large `total`."""
    return torch.addcmul(by_log_s, exp_(student.log_probs()), total, value=-1).sum(-1, keepdim=True)


def through_softmax(
    student: Softmax, by_log_s: Tensor, total: Tensor, left: Tensor, weight: Tensor, labels: Labels | None, out: Tensor
) -> None:
    """Writes the gradient by the logits: slope - s * Σ slope, with that sum in two parts."""
    s = exp_(student.log_probs())
    _write(torch.addcmul(by_log_s, s, total, value=-1).addcmul_(s, left, value=-1).mul_(weight), labels, out)


def probabilities(student: Softmax, factor: Tensor, labels: Labels | None, out: Tensor) -> None:
    """Writes each row's probabilities times its factor: the dense part of the gradient from a recorded teacher."""
    _write(exp_(student.log_probs()).mul_(factor), labels, out)


def cross_entropy(labels: Labels, out: Tensor) -> None:
    """Writes the gradient of the language-model loss alone."""
    out.copy_(_label_gradient(labels))


def _masses(logits: Tensor, temperatures: tuple[float, ...]) -> tuple[Tensor, ...]:
    peak = logits.amax(-1, keepdim=True)
    return peak, *(exp_(_tempered(logits - peak, each)).sum(-1, keepdim=True) for each in temperatures)


def _write(gradient: Tensor, labels: Labels | None, out: Tensor) -> None:
    out.copy_(gradient if labels is None else gradient.add_(_label_gradient(labels)))


def _label_gradient(labels: Labels) -> Tensor:
    s = exp_(labels.student.log_probs())
    if torch.compiler.is_compiling():  # a scatter would be a kernel of its own
        s = s.where(torch.arange(s.size(1), device=s.device) != labels.column, s - 1)
    else:
        s.scatter_add_(-1, labels.column.clamp(min=0), -(labels.column >= 0).to(s.dtype))
    return s.mul_(labels.weight)


def exp_(x: Tensor) -> Tensor:
    """Of x below 88, which it may overwrite. In a CPU kernel, torch would call a library, and take twice as long."""
    if not (torch.compiler.is_compiling() and x.is_cpu and x.dtype == torch.float32):
        return x.exp_()
    whole = (x := x.clamp(min=-127 * _LN2)).mul(1 / _LN2).round()
    rest = x - whole * _LN2_HEAD - whole * (_LN2 - _LN2_HEAD)
    series = torch.full_like(rest, 1 / math.factorial(7))
    for power in range(6, -1, -1):
        series = rest * series + 1 / math.factorial(power)
    return series * ((whole.int() + 127) << 23).view(torch.float32)  # the bits of 2**whole, or of 0 at the least


def _tempered(shifted: Tensor, temperature: float) -> Tensor:
    return shifted if temperature == 1 else shifted.div_(temperature)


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
    return torch.compile(function, dynamic=False, options=dict(KERNELS))


def _has_rows(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0
