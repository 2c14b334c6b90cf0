"""The load-balancing loss of a student's experts.

Megatron's counts padding, and its gradient changes with the micro-batch size and the layout. This one balances each
sequence's loss tokens, which makes it a sum over tokens like every other term.
"""

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from nemo_kd.modeling.batch import Batch


def with_router_loss(
    hidden: Tensor, logits: list[Tensor], batch: Batch, topk: int, weight: float
) -> tuple[Tensor, Tensor]:
    """`hidden`, whose backward pass now brings the loss's gradient too, and this rank's share of the layers' sum.

    For a token it is E·Σ f·p, with f the share of its sequence's picks that each expert got: 1 if they are even.
    """
    stacked = torch.stack(logits).float()  # [layers, sequence, batch, experts]
    counted = stacked.new_zeros(stacked[0, ..., 0].numel()).index_fill_(0, batch.counted_here, 1)
    counted = counted.view(*stacked.shape[1:3], 1)
    picks = torch.zeros_like(stacked).scatter_(-1, stacked.topk(topk).indices, 1).mul_(counted).sum(1)
    torch.distributed.all_reduce(picks, group=parallel_state.get_tensor_and_context_parallel_group())
    shares = picks / picks.sum(-1, keepdim=True).clamp(min=1)
    loss = stacked.size(-1) * (shares * (stacked.softmax(-1) * counted).sum(1)).sum()
    return MoEAuxLossAutoScaler.apply(hidden, weight * loss), loss.detach()
