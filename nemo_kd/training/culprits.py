"""Finding out which of the user's rows made a loss infinite or not a number."""

from typing import Any

import torch
from torch import Tensor

from nemo_kd.errors import NAMED_AT_MOST, listed
from nemo_kd.planning.spec import RunSpec


def explain(seen: list[tuple[Tensor, Tensor]], spec: RunSpec) -> str:
    """The cause and the way out, from each micro-batch's sequence numbers and their flags. All ranks call it."""
    ranks: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(ranks, [(numbers.tolist(), broken.tolist()) for numbers, broken in seen])
    flags = [flag for rank in ranks for batch in rank for flag in zip(*batch, strict=True) if flag[0] >= 0]
    everything, broken = {number for number, _ in flags}, sorted({number for number, bad in flags if bad})
    if len(broken) == len(everything) > 1:
        return f"All {len(broken)} sequences give that. Check the models' weights, or lower optim.lr."
    cause = f"It comes from {len(broken)} of {len(everything)} sequence(s):"
    if not broken:
        cause, broken = "The forward pass was finite. The gradient overflowed on one of these:", sorted(everything)
    return f"{cause}\n{named(broken, spec)}"


def named(broken: list[int], spec: RunSpec) -> str:
    """Where these sequences come from, and how to leave them out."""
    skip = ",".join(map(str, sorted({*spec.config.data.skip_sequences, *broken})))
    lines = [
        f"  sequence {number}: {listed(spec.data.sequences.places(number), '; ')}" for number in broken[:NAMED_AT_MOST]
    ]
    way_out = f"To go past them, add 'data.skip_sequences=[{skip}]'. If others follow, check the models' weights."
    return "\n".join([*lines, way_out])
