"""The load-balancing loss of a student's experts.

Megatron's counts padding, and its gradient changes with the micro-batch size and the layout. This one balances each
sequence's counted tokens, which makes it a sum over tokens like every other term.
"""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler, get_default_pg_collection
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.forward import ActivationHooks


class _Router(TopKRouter):
    def __init__(self, router: TopKRouter) -> None:
        super().__init__(router.config, get_default_pg_collection())
        self.weight, self.bias, self.layer_number = router.weight, router.bias, router.layer_number
        self.expert_bias = router.expert_bias
        self.logits = torch.nn.Identity()  # for a hook

    def gating(self, hidden: Tensor) -> Tensor:
        return self.logits(super().gating(hidden))

    def is_aux_loss_enabled(self) -> bool:
        return False


def hook_routers(chunk: Any) -> ActivationHooks:
    names = []
    for layer in chunk.decoder.layers:
        if isinstance(getattr(layer, "mlp", None), MoELayer):
            layer.mlp.router = _Router(layer.mlp.router)
            names.append(f"decoder.layers.{layer.layer_number - 1}.mlp.router.logits")
    return ActivationHooks(chunk, names)


def with_router_loss(hidden: Tensor, logits: list[Tensor], batch: Batch, config: Any) -> tuple[Tensor, Tensor]:
    """`hidden`, whose backward pass now brings the loss's gradient too, and this rank's share of the layers' mean.

    For a token it is E·Σ f·p, with f the share of its sequence's picks that each expert got: 1 if they are even.
    """
    stacked = torch.stack(logits).float()  # [layers, sequence, batch, experts]
    counted = stacked.new_zeros(stacked[0, ..., 0].numel()).index_fill_(0, batch.counted_here, 1)
    counted = counted.view(*stacked.shape[1:3], 1)
    picks = torch.zeros_like(stacked).scatter_(-1, stacked.topk(config.moe_router_topk).indices, 1).mul_(counted).sum(1)
    torch.distributed.all_reduce(picks, group=parallel_state.get_tensor_and_context_parallel_group())
    shares = picks / picks.sum(-1, keepdim=True).clamp(min=1)
    loss = config.num_moe_experts * (shares * (stacked.softmax(-1) * counted).sum(1)).sum()
    return MoEAuxLossAutoScaler.apply(hidden, config.moe_aux_loss_coeff * loss), loss.detach() / config.num_layers
