"""Numbers between the host and the device. While the host waits for a GPU, it queues no work, and the GPU runs dry."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

Value = TypeVar("Value")


def to_device(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """From the host to this rank's device, without a wait. CUDA promises that only for pinned memory."""
    device = device or torch.device(torch.cuda.current_device())
    return tensor.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def indices_to_device(*tensors: Tensor) -> list[Tensor]:
    """In one copy."""
    joined = to_device(torch.cat([tensor.long().flatten() for tensor in tensors]))
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def over_ranks(numbers: Sequence[int], operation: Any = ReduceOp.SUM, group: Any = None) -> list[int]:
    """Each number's sum or maximum. All the ranks of the group call this, and wait."""
    if torch.distributed.get_world_size(group) == 1:
        return list(map(int, numbers))
    torch.distributed.all_reduce(reduced := to_device(torch.tensor(numbers, dtype=torch.long)), operation, group)
    return reduced.tolist()


def gathered(value: Value, group: Any = None) -> list[Value]:
    """Each rank's, in their order. All the ranks of the group call this, and wait."""
    values = [value] * torch.distributed.get_world_size(group)
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, group)
    return values
