"""Where `top_k` and `top_p` cut the teacher's distribution off."""

import torch
from torch import Tensor

from nemo_kd.losses.passes import Runner, Softmax
from nemo_kd.losses.vocabulary import Shard

_DIGITS = ((20, 11), (10, 10), (0, 10))  # the lowest bit and the number of bits of each digit of a positive float32
_UNIT = 2**30  # a probability of 1. Whole numbers add up alike in any order, and so in any layout.


def cut_depth(teacher: Softmax, top_k: int | None, top_p: float, shard: Shard, run: Runner) -> Tensor:
    """How far below its row's peak the last kept logit is. Its ties are kept too, so no layout has to break one."""
    if top_k is None:
        return _nucleus_depth(teacher, top_p, shard, run)
    ranked = shard.largest(teacher.logits, top_k)
    if top_p == 1:
        return teacher.peak - ranked[:, -1:]
    last = (teacher.log_probs(ranked).exp_().cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=ranked.size(-1) - 1)
    return teacher.peak - ranked.gather(-1, last)


def _nucleus_depth(teacher: Softmax, top_p: float, shard: Shard, run: Runner) -> Tensor:
    """A radix selection, in place of a sort: positive floats are ordered as their bits are.

    Each round adds up the mass by the next digit of the depth, and keeps the digit at which `top_p` is reached.
    """
    found = torch.zeros_like(teacher.peak, dtype=torch.int32)
    missing = torch.full_like(found, max(round(top_p * _UNIT), 1))
    for lowest, count in _DIGITS:
        by_digit = shard.reduce(run(_mass_by_digit, teacher, found, lowest, count))
        running = by_digit.cumsum(-1, dtype=torch.int32)
        missing = missing.minimum(running[:, -1:])  # rounding may leave the whole a little under 1
        digit = (running < missing).sum(-1, keepdim=True).clamp(max=2**count - 1)
        missing = missing - (running - by_digit).gather(-1, digit)
        found = found | (digit.int() << lowest)
    if teacher.peak.dtype == torch.float64:  # its depths were rounded, possibly down
        found = found + 1
    return found.view(torch.float32).to(teacher.peak.dtype)


def _mass_by_digit(teacher: Softmax, found: Tensor, lowest: int, count: int) -> Tensor:
    """[tokens, 2**count], of the entries whose higher digits are those of `found`."""
    digits = ((teacher.peak - teacher.logits).float().view(torch.int32) ^ found) >> lowest
    mass = teacher.log_probs().exp_().mul_(_UNIT).round_().int().masked_fill_(digits >= 2**count, 0)
    return mass.new_zeros(len(mass), 2**count).scatter_add_(-1, (digits & (2**count - 1)).long(), mass)
