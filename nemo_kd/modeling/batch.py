"""A micro-batch as one rank needs it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_kd.modeling.attention import context_slice
from nemo_kd.portable.transfers import indices_to_device, to_device

_PADDING_BLOCK = 256


@dataclass(frozen=True)
class Batch:
    """Sequences are cut to this context-parallel rank's share. Rows index states flattened to [sequence * batch]."""

    tokens: Tensor  # [batch, sequence]
    positions: Tensor  # [batch, sequence]
    example_lengths: Tensor | None  # on the host and for the whole sequences, if any holds several examples
    counted: Tensor  # the rows that count
    counted_here: Tensor  # the same, within this rank's slice under sequence parallelism
    labels: Tensor  # one for each counted row
    columns: Mapping[str, Tensor]  # all that the loader gave, as it gave it
    loss_mask: Tensor  # [sequence, batch], on the host

    @property
    def numbers(self) -> Tensor | None:
        """Of the sequences within a run's prepared data; -1 for a blank."""
        return self.columns.get("sequence_number")

    def counted_rows(self, column: str) -> Tensor:
        """A loader's column [batch, sequence, width] as [counted rows, width], on the device."""
        return to_device(self.counted_of(self.columns[column].cpu()))

    def counted_of(self, values: Tensor) -> Tensor:
        """From [batch, whole sequence, width] to this rank's [counted rows, width]."""
        rank, size = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_world_size()
        mine = context_slice(values[:, : len(self.loss_mask) * size].mT, rank, size)
        rows = self.loss_mask.flatten().nonzero()[:, 0] if values.is_cpu else self.counted
        return mine[rows % len(mine), :, rows // len(mine)]

    @classmethod
    def from_loader(cls, batch: Mapping[str, Tensor], sequence_parallel: bool, length: int | None = None) -> "Batch":
        """Whatever depends on the data's values is settled here on the host, so the step never waits for the device."""
        rank, size = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_world_size()
        length = length or _needed_length(batch["loss_mask"].cpu(), sequence_parallel)

        def mine(tensor: Tensor) -> Tensor:
            return context_slice(tensor.cpu()[..., :length], rank, size)

        positions = batch["position_ids"].cpu()[:, :length]
        mask = mine(batch["loss_mask"]).T != 0
        local_mask = mask
        if sequence_parallel:
            slices = mask.chunk(parallel_state.get_tensor_model_parallel_world_size())
            local_mask = slices[parallel_state.get_tensor_model_parallel_rank()]
        sent = {
            "tokens": mine(batch["tokens"]),
            "positions": mine(positions),
            "counted": mask.flatten().nonzero()[:, 0],
            "counted_here": local_mask.flatten().nonzero()[:, 0],
            "labels": mine(batch["labels"]).T[mask],
        }
        return cls(
            **dict(zip(sent, indices_to_device(*sent.values()), strict=True)),
            example_lengths=example_lengths(positions, batch["loss_mask"].cpu()[:, :length]),
            columns=batch,
            loss_mask=mask,
        )


def example_lengths(positions: Tensor, loss_mask: Tensor) -> Tensor | None:
    """An example starts at each position 0. Returns their lengths, one sequence after another, or `None` if unpacked.

    What follows a sequence's last counted token affects nothing, and is divided into blocks. As a part of the last
    example it would cost its length squared, and where a loader pads with position 0, a call for each token.
    """
    starts, places = positions == 0, torch.arange(positions.size(1))
    if not starts[:, 1:].any():
        return None
    last_counted = ((loss_mask != 0) * places).amax(1, keepdim=True)
    starts = torch.where(places > last_counted, places % _PADDING_BLOCK == 0, starts | (places == 0))
    return starts.flatten().nonzero()[:, 0].diff(append=torch.tensor([starts.numel()]))


def _needed_length(loss_mask: Tensor, sequence_parallel: bool) -> int:
    """What follows the last counted token can't affect it, and is cut off in steps of a sixteenth of the length."""
    length = loss_mask.size(1)
    if (
        parallel_state.get_pipeline_model_parallel_world_size() * parallel_state.get_expert_model_parallel_world_size()
        > 1
    ):
        return length  # these ranks exchange tensors of one shape
    parts = 2 * parallel_state.get_context_parallel_world_size()
    parts *= parallel_state.get_tensor_model_parallel_world_size() if sequence_parallel else 1
    step = math.ceil(length / (16 * parts)) * parts
    last = int((loss_mask.any(0) * torch.arange(length)).max())
    return min((last // step + 1) * step, length)
