"""Operations over a vocabulary that is split evenly between the ranks of a group."""

import torch
import torch.distributed as dist
from torch import Tensor

# The log-probability of an entry that doesn't exist. It is finite, so that 0 * (ABSENT - ABSENT) is 0.
ABSENT = -1e30


class Shard:
    """This rank's columns of the logits. Arguments are [tokens, columns]; results are the same on every rank."""

    def __init__(self, columns: int, vocab_size: int, group: dist.ProcessGroup | None) -> None:
        self.group = group if group is not None and group.size() > 1 else None
        self.columns = columns
        self.start = columns * self.group.rank() if self.group else 0
        self.real = min(max(vocab_size - self.start, 0), columns)  # the other columns are padding

    def reduce(self, values: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
        if self.group:
            dist.all_reduce(values, op, self.group)
        return values

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """For ids [tokens] or [tokens, n]: columns [tokens, n], and whether each is really its id's."""
        local = (ids[:, None] if ids.ndim == 1 else ids) - self.start
        column = local.clamp(0, self.columns - 1)
        return column, column == local

    def pick(self, values: Tensor, ids: Tensor) -> Tensor:
        column, here = self.locate(ids)
        return self.reduce(values.gather(-1, column).where(here, 0))

    def argmax(self, values: Tensor) -> Tensor:
        best, column = values.max(-1)
        overall = self.reduce(best.clone(), dist.ReduceOp.MAX)
        return self.reduce((column + self.start).where(best == overall, 2**62), dist.ReduceOp.MIN)

    def largest(self, values: Tensor, count: int | None) -> Tensor:
        """The `count` largest values of each row (all, for `None`), in falling order."""
        if count is not None and count < values.size(-1):
            values = values.topk(count, sorted=False).values
        if self.group:
            parts = [torch.empty_like(values) for _ in range(self.group.size())]
            dist.all_gather(parts, values, self.group)
            values = torch.cat(parts, dim=-1)
        return values.sort(descending=True).values[:, :count]
