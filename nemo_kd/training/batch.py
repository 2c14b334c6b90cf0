"""A micro-batch as one rank needs it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_kd.portable.attention import context_slice


@dataclass(frozen=True)
class Batch:
    """Sequences are cut to this context-parallel rank's share. Rows index states flattened to [sequence * batch]."""

    tokens: Tensor  # [batch, sequence]
    positions: Tensor  # [batch, sequence]
    example_starts: Tensor | None  # [batch, sequence], if any sequence holds several examples
    counted: Tensor  # the rows that count
    counted_here: Tensor  # the same, within this rank's slice under sequence parallelism
    labels: Tensor  # one for each counted row

    @classmethod
    def from_loader(cls, batch: Mapping[str, Tensor], sequence_parallel: bool) -> "Batch":
        """Whatever depends on the data's values is settled here on the host, so the step never waits for the device."""
        rank, size = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_world_size()

        def mine(tensor: Tensor) -> Tensor:
            return context_slice(tensor.cpu(), rank, size)

        def send(tensor: Tensor) -> Tensor:
            return tensor.long().cuda(non_blocking=True)

        positions = batch["position_ids"].cpu()
        starts = ((positions == 0) * torch.arange(positions.size(1))).cummax(1).values
        mask = mine(batch["loss_mask"]).T != 0
        local_mask = mask
        if sequence_parallel:
            slices = mask.chunk(parallel_state.get_tensor_model_parallel_world_size())
            local_mask = slices[parallel_state.get_tensor_model_parallel_rank()]
        return cls(
            tokens=send(mine(batch["tokens"])),
            positions=send(mine(positions)),
            example_starts=send(mine(starts)) if starts.any() else None,
            counted=send(mask.flatten().nonzero()[:, 0]),
            counted_here=send(local_mask.flatten().nonzero()[:, 0]),
            labels=send(mine(batch["labels"]).T[mask]),
        )
