"""Attention whose scores are capped, as Gemma 2's are. No fused kernel of torch's can do that."""

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

_QUERIES = 256  # in a block, whose scores are made again in the backward pass, so that no more than those exist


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
