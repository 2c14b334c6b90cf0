"""What travels between pipeline stages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import make_viewless_tensor
from torch import Tensor


class Slot(NamedTuple):
    model: Literal["student", "teacher"]
    layer: str | None = None  # None for the state that enters the next layer


STUDENT, TEACHER = Slot("student"), Slot("teacher")
ROUTER_LOSS = Slot("student", "the routers' loss")  # a number, which stays on its stage
States = dict[Slot, Tensor]  # each [sequence, batch, width]


@dataclass(frozen=True)
class Payload:
    """Both models' states, and the paired outputs on their way to the last stage, as one tensor.

    Megatron's schedules send [sequence, micro-batch size, the first model's width], and use the micro-batch size for
    nothing else. So the payload takes that shape, with `rows` in the middle: no schedule needs to know, and the
    stages need not exchange shapes, which would wait for the host.
    """

    widths: Mapping[Slot, int]
    unit: int  # the first model's width

    def rows(self, batch_size: int) -> int:
        return math.ceil(batch_size * sum(self.widths.values()) / self.unit)

    def student_only(self) -> "Payload":
        return Payload({STUDENT: self.widths[STUDENT]}, self.unit)

    def pack(self, states: States, dtype: torch.dtype) -> Tensor:
        """Slots that a later stage fills travel as zeros."""
        first = states[next(iter(self.widths))]
        (length, batch_size), width = first.shape[:2], self.unit
        zero = first.new_zeros((), dtype=dtype)
        parts = [
            states[slot].to(dtype).flatten(1) if slot in states else zero.expand(length, batch_size * slot_width)
            for slot, slot_width in self.widths.items()
        ]
        padding = zero.expand(length, self.rows(batch_size) * width - sum(part.size(1) for part in parts))
        packed = torch.cat([*parts, padding], dim=1).view(length, -1, width)
        return make_viewless_tensor(packed, requires_grad=packed.requires_grad, keep_graph=True)  # it gets freed

    def unpack(self, packed: Tensor | None, batch_size: int) -> States:
        """The first stage receives nothing."""
        if packed is None:
            return {}
        flat = packed.flatten(1)
        sizes = [batch_size * width for width in self.widths.values()]
        parts = flat.split([*sizes, flat.size(1) - sum(sizes)], dim=1)
        return {
            slot: (part if slot.model == "student" else part.detach()).unflatten(1, (batch_size, -1)).contiguous()
            for slot, part in zip(self.widths, parts, strict=False)
        }


def order_exchanges(config: TransformerConfig) -> None:
    """For the config that the schedule reads. Only the interleaved one can overlap exchanges with computation."""
    if config.virtual_pipeline_model_parallel_size:
        # With two stages, a batched exchange silently swaps the activations and gradients bound for one peer.
        config.batch_p2p_comm = False
    else:
        config.overlap_p2p_comm = False
    if config.overlap_p2p_comm:
        # The schedule would free a payload that is still being sent, which corrupts it on NCCL as on gloo.
        config.deallocate_pipeline_outputs = False
    # With this, a validation pass drops its last send without waiting, and gloo then never finishes it.
    config.overlap_p2p_comm_warmup_flush &= config.overlap_p2p_comm and torch.cuda.is_available()
