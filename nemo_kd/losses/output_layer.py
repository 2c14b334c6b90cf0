"""An output layer's products with a chunk of tokens, in shapes that a GPU's fastest kernels take."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.losses.products import add_product, product
from nemo_kd.losses.vocabulary import ABSENT, Shard

ALIGNMENT = 64


class OutputLayer:
    """This rank's real rows of the weight, filled up with zeros to a multiple of `ALIGNMENT`.

    Only the last few rows are copied for that. The weight's own padding is never read, as it may hold anything.
    """

    def __init__(self, weight: Tensor, shard: Shard, dtype: torch.dtype) -> None:
        """`dtype` is that of the logits."""
        self._weight, self._real = weight, shard.real
        # Alone, a rank can leave the padding out. In a group, all shards keep one width.
        blocks = math.ceil((shard.columns if shard.group else shard.real) / ALIGNMENT)
        # Rows that lie a large power of two apart would compete for the same few lines of a CPU's cache.
        self.columns = (blocks | 1 if weight.is_cpu else blocks) * ALIGNMENT
        whole = shard.real // ALIGNMENT * ALIGNMENT
        parts = {0: weight[:whole]} if whole else {}
        if whole < shard.real:
            parts[whole] = pad(weight[whole : shard.real], (0, 0, 0, whole + ALIGNMENT - shard.real))
        self._parts = [(slice(start, start + len(part)), part) for start, part in parts.items()]
        self._logits, self._gradient = weight.new_empty(0, dtype=dtype), weight.new_empty(0)

    def blank_logits(self, tokens: int) -> Tensor:
        """[tokens, columns], in the same memory for each chunk."""
        return self._logits.resize_(tokens, self.columns)

    def blank_gradient(self, tokens: int) -> Tensor:
        """The same for the gradient by the logits, in the weight's type."""
        return self._gradient.resize_(tokens, self.columns)

    def fill_logits(self, hidden: Tensor, finish: Callable[[Tensor], object] | None = None) -> None:
        """Those that `blank_logits` gave last. `finish` changes the products in place."""
        for columns, part in self._parts:
            product(hidden, part.T, out=self._logits[:, columns])
        if finish:
            finish(self._logits[:, : self._real])
        self._logits[:, self._real :].fill_(ABSENT)

    def hidden_gradient(self, gradient: Tensor) -> Tensor:
        total = self._logits.new_zeros(len(gradient), self._weight.size(1))
        for columns, part in self._parts:
            add_product(total, gradient[:, columns], part)
        return total

    def zero_gradient(self) -> Tensor:
        """With a row for each of the weight's rows, and for each column of the logits."""
        return self._logits.new_zeros(max(len(self._weight), self.columns), self._weight.size(1))
