"""Causal attention on torch's fused kernel, with sliding windows, packed examples and context parallelism."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from nemo_kd.errors import UserError

# On recent GPUs torch prefers cuDNN, which would build a plan for each new length of example.
FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The CPU's kernel skips hidden keys only in blocks of 512, so for these lengths it would compute the whole square.
_WORTH_HALVING = range(257, 513)
_QUERIES = 256  # in a block, whose scores are made again in the backward pass, so that no more than those exist


def context_parts(rank: int, size: int) -> tuple[int, int]:
    """Which of a sequence's `2 * size` parts a rank holds: an early and a late one, so that the work is even."""
    return rank, 2 * size - 1 - rank


def context_slice(tensor: Tensor, rank: int, size: int) -> Tensor:
    """A context-parallel rank's share of the last dimension."""
    if size == 1:
        return tensor
    parts = tensor.chunk(2 * size, dim=-1)
    return torch.cat([parts[index] for index in context_parts(rank, size)], dim=-1)


def end_to_end(tensor: Tensor) -> Tensor:
    """[sequence, batch, ...] as [batch * sequence, ...], in which each example's tokens are consecutive."""
    return tensor.transpose(0, 1).flatten(0, 1)


def side_by_side(tensor: Tensor, batch_size: int) -> Tensor:
    """The inverse of `end_to_end`."""
    return tensor.unflatten(0, (batch_size, -1)).transpose(0, 1)


class _QueryRun(NamedTuple):
    """Consecutive queries of one example, and the keys that they see. The last query belongs to the last key."""

    example: int
    queries: int
    keys: range  # counted from the example's start


class AttentionRule(NamedTuple):
    """How a layer's queries weigh its keys."""

    scale: float | None
    cap: float | None
    reach: int | None  # earlier keys that a query sees
    dropout: float = 0.0

    @classmethod
    def of(cls, config: TransformerConfig, layer_number: int, scale: float | None) -> "AttentionRule":
        if config.softmax_type != "vanilla":
            raise UserError(f"softmax_type={config.softmax_type} needs Transformer Engine, and unpacked data.")
        windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        return cls(scale, getattr(config, "attn_logit_softcapping", None), config.window_size[0] if windowed else None)


class Attention(torch.nn.Module):
    """Takes the place of Megatron's `DotProductAttention`, which builds every score and refuses context parallelism.

    `attention_mask` is one of: `None`, for causal attention; Megatron's booleans [batch, 1, queries, keys], true if
    hidden; or integers on the host, the lengths of the examples in the whole sequences, one sequence after another.
    The lengths come as a tensor because activation recompute keeps nothing else for the second pass.
    """

    def __init__(
        self, config: TransformerConfig, layer_number: int, softmax_scale: float | None, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        self.config, self.context_group = config, pg_collection.cp
        self.rule = AttentionRule.of(config, layer_number, softmax_scale)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **_: Any) -> Tensor:
        """[sequence, batch, heads, channels] in, [sequence, batch, heads * channels] out."""
        if self.context_group.size() > 1:
            key, value = self._whole_sequence(torch.cat([key, value], dim=2)).chunk(2, dim=2)
        length, batch_size = key.shape[:2]
        # Each rank's heads need their own dropout. Under sequence parallelism, the block has forked already.
        rule = self.rule._replace(dropout=self.config.attention_dropout if self.training else 0.0)
        fork = rule.dropout and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else contextlib.nullcontext():
            if attention_mask is None:
                output = within_examples(rule, query, key, value, [length], self._held(length, length))
            elif attention_mask.dtype == torch.bool:
                output = _attend(rule, query, key, value, ~attention_mask)
            else:
                query, key, value = (end_to_end(tensor).unsqueeze(1) for tensor in (query, key, value))
                held = self._held(len(key), length)
                with sdpa_kernel(FOR_ANY_LENGTH):
                    output = within_examples(rule, query, key, value, attention_mask.tolist(), held)
                output = side_by_side(output.squeeze(1), batch_size)
        return output.flatten(2).contiguous()

    def _whole_sequence(self, tensor: Tensor) -> Tensor:
        """Every rank's parts, in order. The gradient is summed back onto the rank that owns each."""
        size = self.context_group.size()
        parts = tensor_parallel.gather_from_sequence_parallel_region(tensor, group=self.context_group).chunk(2 * size)
        return torch.cat(parts[::2] + parts[::-2])

    def _held(self, tokens: int, length: int) -> list[range]:
        return _held_queries(tokens, length, self.context_group.rank(), self.context_group.size())


def within_examples(
    rule: AttentionRule, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], held: list[range]
) -> Tensor:
    """The keys are those of examples of these `lengths`, end to end. The queries have the places `held`."""
    pieces = list(_pieces(lengths, held, rule.reach, halved=query.is_cpu))
    cut = frozenset(
        (piece.queries, len(piece.keys))
        for piece in pieces
        if rule.reach is not None and len(piece.keys) > rule.reach + 1
    )
    biases = _window_biases(cut, rule.reach, query.dtype, query.device) if cut else {}
    keys, values, outputs = _split(key, lengths), _split(value, lengths), []
    for piece, queries in zip(pieces, _split(query, [piece.queries for piece in pieces]), strict=True):
        seen = [_rows(examples[piece.example], piece.keys) for examples in (keys, values)]
        outputs.append(_attend(rule, queries, seen[0], seen[1], biases.get((piece.queries, len(piece.keys)))))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attend(rule: AttentionRule, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """One call of the kernel. Without a `mask` it is causal, and the last query sees every key."""
    query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    if rule.cap:
        return capped_attention(query, key, value, mask, rule.cap, rule.scale, rule.dropout).permute(2, 0, 1, 3)
    repeats = query.size(1) // key.size(1)
    # On a GPU only the flash kernel knows query groups, and the fallback would build every score.
    if repeats > 1 and query.is_cuda and (mask is not None or not _has_flash(query, key, value, rule.dropout)):
        key, value = (tensor.repeat_interleave(repeats, dim=1) for tensor in (key, value))
    if mask is None and query.size(2) < key.size(2):
        mask = causal_lower_right(query.size(2), key.size(2))  # only a marker, which the flash kernel accepts
    output = scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        is_causal=mask is None,
        dropout_p=rule.dropout,
        scale=rule.scale,
        enable_gqa=key.size(1) < query.size(1),
    )
    return output.permute(2, 0, 1, 3)


def _has_flash(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    return can_use_flash_attention(SDPAParams(query, key, value, None, dropout, False, True))


def _split(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """The backward pass is one `cat`. That of a slice for each part would fill a whole tensor for each."""
    return tensor.split(sizes) if len(sizes) > 1 else [tensor]


def _rows(tensor: Tensor, rows: range) -> Tensor:
    return tensor[rows.start : rows.stop] if len(rows) < len(tensor) else tensor


def _held_queries(tokens: int, length: int, rank: int, size: int) -> list[range]:
    """The places of a context-parallel rank's queries, among sequences of `length` that lie end to end."""
    if size == 1:
        return [range(tokens)]
    step = length // (2 * size)
    starts = (first + part * step for first in range(0, tokens, length) for part in context_parts(rank, size))
    return [range(start, start + step) for start in starts]


def _pieces(lengths: list[int], held: list[range], reach: int | None, halved: bool) -> Iterator[_QueryRun]:
    """Each overlap of the queries that a rank holds with an example, in order."""
    bounds = [0, *itertools.accumulate(lengths)]
    for span in held:
        for example in range(bisect.bisect_right(bounds, span.start) - 1, bisect.bisect_left(bounds, span.stop)):
            first, stop = max(span.start - bounds[example], 0), min(span.stop - bounds[example], lengths[example])
            middle = [(first + stop) // 2] if halved and stop - first in _WORTH_HALVING else []
            for start, end in itertools.pairwise([first, *middle, stop]):
                yield _QueryRun(example, end - start, range(0 if reach is None else max(start - reach, 0), end))


@functools.lru_cache(maxsize=2)  # the layers of the teacher share one set, and those of the student another
@torch.inference_mode(False)  # what a validation leaves here may be kept for a backward pass
def _window_biases(
    shapes: frozenset[tuple[int, int]], reach: int, dtype: torch.dtype, device: torch.device
) -> dict[tuple[int, int], Tensor]:
    """For each count of queries and of keys, what to add to the scores."""
    biases = {}
    for queries, keys in shapes:
        own = keys - queries  # the diagonal on which a query meets its own key
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(own).triu_(own - reach)
        biases[queries, keys] = torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)
    return biases


def capped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, cap: float, scale: float | None, drop: float = 0.0
) -> Tensor:
    """Each is [batch, heads, tokens, channels], and heads may share their keys.

    `mask` is added to the scores, or is true where a key is seen. Without one, the last query sees every key, and
    each query before it one fewer.
    """

    def attend(queries: Tensor, keys: Tensor, values: Tensor, own: Tensor | None) -> Tensor:
        grouped = queries.unflatten(1, (keys.size(1), -1))  # [batch, groups, heads, queries, channels]
        scores = (grouped.flatten(2, 3) @ keys.mT).unflatten(2, grouped.shape[2:4]).flatten(1, 2)
        scores = (scores.float() * ((scale or queries.size(-1) ** -0.5) / cap)).tanh() * cap
        if own is None:
            own = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril_(keys.size(2) - queries.size(2))
        scores = scores.where(own, -torch.inf) if own.dtype == torch.bool else scores + own
        weights = dropout(scores.softmax(-1), drop).to(values.dtype)
        return (weights.unflatten(1, grouped.shape[1:3]).flatten(2, 3) @ values).reshape(queries.shape)

    outputs = []
    for start in range(0, query.size(2), _QUERIES):
        rows = slice(start, start + _QUERIES)
        seen = key.size(2) - max(query.size(2) - rows.stop, 0) if mask is None else key.size(2)
        own = None if mask is None else mask.expand(*mask.shape[:-2], query.size(2), -1)[..., rows, :]
        block = (query[:, :, rows], key[:, :, :seen], value[:, :, :seen], own)
        outputs.append(checkpoint(attend, *block, use_reentrant=False) if query.requires_grad else attend(*block))
    return torch.cat(outputs, 2)
