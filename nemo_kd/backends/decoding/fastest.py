"""Whether decode steps are compiled or graphed: where that pays, and only after they have agreed with plain ones."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from nemo_kd.backends.decoding.compiled import FEW_ROWS, CompiledSteps
from nemo_kd.backends.decoding.decoder import Decoder
from nemo_kd.backends.decoding.graphed import GraphedSteps, refusing_waits
from nemo_kd.backends.decoding.lane import Lane
from nemo_kd.backends.decoding.steps import PlainSteps
from nemo_kd.backends.sampling import Request, Sampling, seed_of
from nemo_kd.errors import SlowPathWarning, first_line
from nemo_kd.losses.compiling import compiling_choice
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.portable.transfers import over_ranks, to_device

_LEAST_CPU_WORK = 2**23  # layers × width × tokens. With less, a few calls would not win back the time of compiling.
_LEAST_GPU_STEPS = 8  # the first two of a shape are no faster for a graph
_TRIAL_STEPS = 3


class FastestSteps:
    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self._decoder, self._vocab_size, self._plain = decoder, vocab_size, PlainSteps(decoder)
        self._fast = GraphedSteps(decoder) if torch.cuda.is_available() else CompiledSteps(decoder)
        self._passed: dict[int, bool] = {}  # by the rows of the trial

    @contextlib.contextmanager
    def for_answering(self, requests: Sequence[Request], rows: int) -> Iterator[PlainSteps]:
        """`rows` is the most that a step will have. A CPU has other kernels for many than for few."""
        trials = [FEW_ROWS] + [2 * FEW_ROWS] * (rows > FEW_ROWS and not torch.cuda.is_available())
        try:
            yield self._fast if self._pays(requests) and all(map(self._passes, trials)) else self._plain
        finally:
            self._fast.forget()

    def _pays(self, requests: Sequence[Request]) -> bool:
        """Sizes decide, and no timing, so that a resumed run rounds as it did before."""
        decoder, choice = self._decoder, compiling_choice()
        if not requests or not decoder.is_static or choice is False:
            return False
        if torch.cuda.is_available():
            return choice or max(each.limit for each in requests) >= _LEAST_GPU_STEPS
        # Under tensor parallelism, a CPU's time goes into the ranks' exchanges.
        return not decoder.vocabulary and (
            choice or decoder.size * sum(each.limit for each in requests) >= _LEAST_CPU_WORK
        )

    def _passes(self, rows: int) -> bool:
        if rows not in self._passed:
            fault = self._fault(rows)
            self._fast.forget()
            for group in filter(None, (self._decoder.vocabulary, self._decoder.stages)):  # all must pad steps alike
                if any(over_ranks([bool(fault)], ReduceOp.MAX, group)):
                    fault = fault or "The fast way failed on another rank."
            self._passed[rows] = not fault
            if fault:
                warnings.warn(f"Decode steps run an operation at a time, which is slower. {fault}", SlowPathWarning, 1)
        return self._passed[rows]

    def _fault(self, rows: int) -> str | None:
        expected = self._trial(self._plain, rows)
        try:
            if torch.cuda.is_available():
                self._trial(self._plain, rows, refusing_waits)
            actual = self._trial(self._fast, rows)
        except Exception as error:
            return f"The fast way failed: {first_line(error)}"
        precision = max(torch.finfo(each.dtype).eps for each in expected)
        for ours, theirs in zip(actual, expected, strict=True):
            if not (ours.float() - theirs.float()).norm() <= max(1e-4, 4 * precision) * theirs.float().norm():
                return "The fast way gave another result on a trial input."
        return None

    def _trial(self, steps: PlainSteps, rows: int, watch: Callable[[], Any] = contextlib.nullcontext) -> list[Tensor]:
        """The results of a few steps through this rank's chunks, each of which reads what those before it cached."""
        decoder, vocab_size, results = self._decoder, self._vocab_size, []
        stage, stages = decoder.stage
        lane = Lane(decoder, dict.fromkeys(range(rows), Request([0], _TRIAL_STEPS)), rows, steps.padded)
        for index, work in enumerate(lane.next_passes(_TRIAL_STEPS)):
            step, tokens = work.step(), to_device(7 * torch.arange(work.size) + index) % vocab_size
            for chunk, caches in enumerate(lane.caches):
                if chunk or stage:
                    given = decoder.blank(work.size)
                    given.copy_((torch.arange(given.numel(), device=given.device) + index).sin().view_as(given))
                else:
                    given = decoder.embed(tokens, step)
                with watch():
                    results.append(steps.layers(chunk, given, step, caches))
        if stage == stages - 1:
            results.append(logits := steps.logits(decoder.head(results[-1], rows)))
            noise, seeds = torch.zeros_like(logits), to_device(torch.tensor([[seed_of(row)] for row in range(rows)]))
            Sampling().choose(noise, seeds, Shard(noise.size(1), noise.size(1), None), steps.run)
            results.append(noise)
        return results
