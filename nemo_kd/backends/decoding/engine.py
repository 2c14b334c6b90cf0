"""Answers from a `Decoder`, with every pipeline stage at work, and with few waits for the device."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.backends.decoding.decoder import Decoder, call_plainly
from nemo_kd.backends.decoding.fastest import FastestSteps
from nemo_kd.backends.decoding.lane import Lane, Work
from nemo_kd.backends.decoding.steps import PlainSteps
from nemo_kd.backends.sampling import PAGE, Answer, Request, Sampling, require_chosen
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.portable.transfers import over_ranks
from nemo_kd.processes.watchdog import made_progress

# Decode steps in a round, after which the host learns which answers have ended. Until then, their rows run on in vain.
_STEPS = 16


class Engine:
    """Each stage has a lane of rows to work on. In each turn, every lane moves on to the next stage."""

    def __init__(self, decoder: Decoder, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> None:
        """It generates at most `batch_size` answers at once."""
        self._decoder, self._vocab_size = decoder, vocab_size
        self._stop_tokens, self._batch_size = frozenset(stop_tokens), batch_size
        self._stage, self._stages = decoder.stage
        # A lone stage on a CPU has no queue of work that could run dry.
        self._steps_in_a_round = _STEPS if torch.cuda.is_available() or self._stages > 1 else 1
        if decoder.stages:  # NCCL needs all of a group's ranks in its first exchange
            over_ranks([0], group=decoder.stages)
        self._fastest = FastestSteps(decoder, vocab_size)

    @torch.inference_mode(False)  # in a validation too, or all would be compiled twice
    @torch.no_grad()
    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        numbered, answers = list(enumerate(requests)), dict[int, Answer]()
        count = min(self._stages, self._batch_size)
        rows = math.ceil(min(len(requests), self._batch_size) / count)
        length = max([PAGE, *(len(each.prompt) + each.limit for each in requests)])  # a trial stays within a page
        with self._decoder.installed(length), self._fastest.for_answering(requests, rows) as steps:
            lanes = [
                Lane(self._decoder, dict(numbered[at::count]), len(range(at, self._batch_size, count)), steps.padded)
                for at in range(count)
            ]
            while any(passes := self._next_passes(lanes)):
                chosen = self._round(lanes, passes, steps, sampling)
                for lane, tokens in zip(lanes, self._on_the_host(chosen, passes), strict=True):
                    answers |= lane.take(tokens, self._stop_tokens)
        return [answers[number] for number in range(len(requests))]

    def _next_passes(self, lanes: list[Lane]) -> list[list[Work]]:
        """A rank that holds experts makes as many passes as any other that may send them tokens."""
        passes = [lane.next_passes(self._steps_in_a_round) for lane in lanes]
        if self._decoder.experts:
            counts = over_ranks(list(map(len, passes)), dist.ReduceOp.MAX, self._decoder.experts)
            for lane, own, count in zip(lanes, passes, counts, strict=True):
                own += [lane.prefill([]) for _ in range(count - len(own))]
        return passes

    def _round(
        self, lanes: list[Lane], passes: list[list[Work]], steps: PlainSteps, sampling: Sampling
    ) -> list[list[Tensor]]:
        """On the last stage, it returns what each lane's decode steps have chosen."""
        decoder, chosen = self._decoder, [list[Tensor]() for _ in lanes]

        def at(turn: int) -> tuple[int, int, list[Work]]:
            """This stage's lane and chunk, and that lane's passes from the current one on."""
            laps, lane = divmod(turn - self._stage, self._stages)
            index, chunk = divmod(laps, decoder.chunks)
            return lane, chunk, passes[lane][index:] if laps >= 0 and lane < len(lanes) else []

        given: Tensor | None = None
        for turn in range((max(map(len, passes)) * decoder.chunks + 1) * self._stages - 1):
            (lane, chunk, ahead), result = at(turn), None
            if ahead:
                result = self._run(ahead[0], chunk, given, lanes[lane], steps)
            if result is not None and (self._stage, chunk) == (self._stages - 1, decoder.chunks - 1):
                if (seeds := ahead[0].seeds) is not None:
                    head = decoder.head(result, len(seeds))
                    shard = Shard(len(head.weight), self._vocab_size, decoder.vocabulary)
                    chosen[lane].append(sampling.choose(steps.logits(head), seeds, shard, steps.run))
                # An id beyond the vocabulary is an error, which the host raises once it sees it.
                is_needed = ahead[1:] and ahead[1].tokens is None
                result = chosen[lane][-1].clamp(max=self._vocab_size - 1) if is_needed else None
            given = self._pass_on(result, *at(turn + 1)[1:]) if self._stages > 1 else result
            made_progress()
        return chosen

    def _run(self, work: Work, chunk: int, given: Any, lane: Lane, steps: PlainSteps) -> Tensor:
        step = work.step()
        if self._stage == chunk == 0:
            tokens = pad(given, (0, work.size - len(given))) if work.tokens is None else work.tokens
            given = self._decoder.embed(tokens, step)
        if step.prompts:
            return self._decoder.layers(chunk, given, step, lane.caches[chunk], call_plainly)
        return steps.layers(chunk, given, step, lane.caches[chunk])

    def _pass_on(self, result: Tensor | None, chunk: int, ahead: list[Work]) -> Tensor | None:
        """To the next stage. It returns what the one before has for this stage's next turn, with this chunk and work.

        Both happen in one call, since stages that all sent first would wait for one another for ever.
        """
        given, group, exchanges = None, self._decoder.stages, []
        if ahead and (self._stage or chunk):
            given = self._decoder.blank(ahead[0].size)
        elif ahead and ahead[0].tokens is None and (seeds := ahead[0].seeds) is not None:
            given = seeds.new_empty(len(seeds))
        for exchange, tensor, shift in ((dist.isend, result, 1), (dist.irecv, given, -1)):
            peer = dist.get_global_rank(group, (self._stage + shift) % self._stages)
            exchanges += [] if tensor is None else [dist.P2POp(exchange, tensor.contiguous(), peer, group)]
        for started in dist.batch_isend_irecv(exchanges) if exchanges else ():
            started.wait()
        return given

    def _on_the_host(self, chosen: list[list[Tensor]], passes: list[list[Work]]) -> list[list[list[int]]]:
        """On every stage. This is the round's one wait for the device."""
        seeds = [[work.seeds[:, 0] for work in own if work.seeds is not None] for own in passes]
        if not any(seeds):
            return [[] for _ in passes]
        tokens = torch.cat([each for own in (chosen if any(chosen) else seeds) for each in own])
        if self._stages > 1:
            dist.broadcast(tokens, group=self._decoder.stages, group_src=self._stages - 1)
        ids = iter(require_chosen(tokens, self._vocab_size))
        return [[list(itertools.islice(ids, len(each))) for each in own] for own in seeds]
