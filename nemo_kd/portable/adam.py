"""Adam for Megatron where Transformer Engine and Apex are absent.

Megatron then falls back on torch's, which keeps a step count per parameter. The distributed optimizer takes that
count for a shard and fails to save it, and on loading makes all parameters share, and each raise, one counter.
"""

from typing import Any

import torch
from torch.optim.adam import adam


class Adam(torch.optim.Optimizer):
    """torch's fused kernel, with the state laid out as Apex's `FusedAdam` has it: one step count per group."""

    def __init__(self, params: Any, adam_w_mode: bool = True, **defaults: Any) -> None:
        super().__init__(params, {"bias_correction": True} | defaults)  # Transformer Engine looks for it on resuming
        self.adam_w_mode = adam_w_mode

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            done = group.get("step", 0)
            group["step"] = done + 1
            params = [param for param in group["params"] if param.grad is not None]
            if not params:
                continue
            for param in params:
                if not self.state[param]:
                    self.state[param] = {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}
            adam(
                params,
                grads=[param.grad for param in params],
                exp_avgs=[self.state[param]["exp_avg"] for param in params],
                exp_avg_sqs=[self.state[param]["exp_avg_sq"] for param in params],
                max_exp_avg_sqs=[],
                state_steps=list(torch.full((len(params),), float(done), device=params[0].device)),
                fused=True,
                decoupled_weight_decay=self.adam_w_mode,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )


def install() -> None:
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    if optimizer.USING_PYTORCH_OPTIMIZER:
        optimizer.Adam = distrib_optimizer.Adam = Adam
        optimizer.USING_PYTORCH_OPTIMIZER = False
        distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True
