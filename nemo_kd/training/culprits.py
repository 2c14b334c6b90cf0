"""Finding out which of the user's rows made a loss infinite or not a number."""

from typing import Any

import torch
from torch import Tensor

from nemo_kd.losses import Head
from nemo_kd.runs.work import ForwardWork
from nemo_kd.training.batch import Batch

_NAMED_AT_MOST = 8


def broken_sequences(batch: Batch, loss: Tensor, heads: list[Head]) -> Tensor:
    """For each sequence of a micro-batch, whether it is to blame for a loss that is not finite. Stays on the device.

    Those whose final states are not finite are. If there are none, all that count are.
    """
    owners = batch.counted % len(batch.tokens)
    states = torch.stack([head.hidden.detach().sum(-1, dtype=torch.float32) for head in heads]).sum(0)
    broken = ~states.isfinite()
    broken |= ~broken.any() & ~loss.isfinite()
    return owners.new_zeros(len(batch.tokens)).index_add_(0, owners, broken.long()) > 0


def explain(seen: list[tuple[Tensor, Tensor]], work: ForwardWork) -> str:
    """The cause and the way out, from each micro-batch's sequence numbers and `broken_sequences`. All ranks call it."""
    ranks: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(ranks, [(numbers.tolist(), broken.tolist()) for numbers, broken in seen])
    flags = [flag for rank in ranks for batch in rank for flag in zip(*batch, strict=True) if flag[0] >= 0]
    everything, broken = {number for number, _ in flags}, sorted({number for number, bad in flags if bad})
    if len(broken) == len(everything) > 1:
        return f"All {len(broken)} sequences give that. Check the models' weights, or lower optim.lr."
    cause = f"It comes from {len(broken)} of {len(everything)} sequence(s):"
    if not broken:
        cause, broken = "The forward pass was finite. The gradient overflowed on one of these:", sorted(everything)
    return f"{cause}\n{named(broken, work)}"


def named(broken: list[int], work: ForwardWork) -> str:
    """Where these sequences come from, and how to leave them out."""
    skip = ",".join(map(str, sorted({*work.config.data.skip_sequences, *broken})))
    lines = [f"  sequence {number}: {_listed(work.data.places(number))}" for number in broken[:_NAMED_AT_MOST]]
    way_out = f"To go past them, add 'data.skip_sequences=[{skip}]'. If others follow, check the models' weights."
    return "\n".join([*lines, way_out])


def _listed(places: list[str]) -> str:
    more = len(places) - _NAMED_AT_MOST
    return "; ".join(places[:_NAMED_AT_MOST]) + (f" and {more} more rows" if more > 0 else "")
