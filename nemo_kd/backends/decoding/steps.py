"""The plain way to run a decode step, one operation at a time."""

import math
from collections.abc import Sequence

from torch import Tensor

from nemo_kd.backends.decoding.cache import LayerCache, Pass
from nemo_kd.backends.decoding.decoder import Decoder, call_plainly
from nemo_kd.losses import Head
from nemo_kd.losses.passes import run_plain


class PlainSteps:
    run = staticmethod(run_plain)  # for the passes over the logits

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def padded(self, count: int, most: int) -> int:
        """A CPU multiplies 16 rows sooner than 12, and two sooner than one."""
        return max(1 << (count - 1).bit_length(), 2) if count < 8 else math.ceil(count / 8) * 8

    def layers(self, chunk: int, given: Tensor, step: Pass, caches: Sequence[LayerCache]) -> Tensor:
        return self._decoder.layers(chunk, given, step, caches, call_plainly)

    def logits(self, head: Head) -> Tensor:
        return head.logits()

    def forget(self) -> None:
        """The caches are about to be freed."""
