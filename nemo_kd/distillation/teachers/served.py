"""A teacher behind an API. One rank of each replica asks for a sequence as it is loaded, well ahead of its step."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_kd.backends.sampling import GREEDY, Answer, Generator, Request, Sampling
from nemo_kd.data import PreparedData, Prompt, Sample
from nemo_kd.distillation.teachers.base import Teacher
from nemo_kd.errors import ServerError
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.targets import Targets
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import States
from nemo_kd.modeling.spec import ModelSpec
from nemo_kd.planning.inputs import Inputs
from nemo_kd.portable.transfers import gathered, over_ranks, to_device
from nemo_kd.processes.watchdog import made_progress
from nemo_kd.served.client import CONNECTIONS
from nemo_kd.served.server import Server

_SECONDS_A_ROUND = 0.5
_SILENT_SECONDS = 15  # a job that must stop gives up after these, which leaves time to save before Slurm's kill
_must_stop: ContextVar[Callable[[], bool]] = ContextVar("must_stop", default=lambda: False)


def make(inputs: Inputs) -> Teacher:
    assert inputs.server
    return ServedTeacher(inputs.server, inputs.data)


@contextlib.contextmanager
def giving_up_when(must_stop: Callable[[], bool]) -> Iterator[None]:
    """For every wait within, be it for a batch's entries or for the teacher's own answers."""
    before = _must_stop.set(must_stop)
    try:
        yield
    finally:
        _must_stop.reset(before)


def await_together(replies: Sequence[AsyncResult]) -> float:
    """All ranks call this, each with the replies that it needs. Returns the seconds that it took.

    If one is lost, all raise here, where no collective is half done. Until then they meet in rounds, so that a rank
    which only waits for another's replies isn't taken for stuck.
    """
    started = heard = time.perf_counter()
    pending = list(replies)
    while True:
        deadline, cause = time.perf_counter() + _SECONDS_A_ROUND, ""
        for reply in pending:
            reply.wait(max(deadline - time.perf_counter(), 0))
        ready = [reply.ready() for reply in pending]
        try:
            for reply in (reply for reply, is_ready in zip(pending, ready, strict=True) if is_ready):
                reply.get()
        except ServerError as error:
            cause = str(error)
        pending = [reply for reply, is_ready in zip(pending, ready, strict=True) if not is_ready]
        heard = time.perf_counter() if any(ready) else heard
        if not cause and pending and time.perf_counter() - heard > _SILENT_SECONDS and _must_stop.get()():
            cause = "The job has to stop, and the teacher's server has not answered yet."
        made_progress()
        waiting, failed = over_ranks([bool(pending), bool(cause)])
        if failed:
            raise ServerError(next(filter(None, gathered(cause))))
        if not waiting:
            return time.perf_counter() - started


@dataclass(frozen=True, kw_only=True)
class _ServedTargets(Targets):
    recorded: Recorded

    def totals(self, score_teacher: bool) -> dict[str, Tensor]:
        return {"top_mass": self.recorded.log_probs[:, :-1].exp().sum()}


class ServedTeacher(Teacher):
    is_served = True

    def __init__(self, server: Server, data: PreparedData) -> None:
        self._server, self._data = server, data

    def load(self, student: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        self._sharers = parallel_state.get_tensor_and_context_parallel_group()
        asks = parallel_state.is_pipeline_last_stage(ignore_virtual=True) and self._sharers.rank() == 0
        self._threads = ThreadPool(CONNECTIONS) if asks else None

    def annotate(self, sample: Sample, number: int | None, answered: Sequence[Prompt] = ()) -> Sample:
        reply = None
        if self._threads and sample["loss_mask"].any():
            frames = self._data.frames(number, answered)
            reply = self._threads.apply_async(self._server.predictions, (sample, self._data.teacher_side, frames))
        return sample | {"reply": np.array(reply, object)}

    def targets(self, states: States, batch: Batch) -> Targets:
        k, counted = self._server.k, batch.columns["loss_mask"] != 0
        table = torch.zeros(*counted.shape, 2 * k + 4)  # which holds any id exactly
        for row, reply in enumerate(batch.columns["reply"]):
            if reply:
                table[row, counted[row]] = torch.from_numpy(np.concatenate(reply.get(), 1, dtype=np.float32))
        if self._sharers.size() > 1:
            torch.distributed.broadcast(table := to_device(table), group=self._sharers, group_src=0)
            rows = batch.counted_of(table)
        else:
            rows = to_device(batch.counted_of(table))
        return _ServedTargets(recorded=Recorded.unpack(rows[:, :k].long(), rows[:, k:]))

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return _ServedGenerator(self._server, self._threads, stop_tokens)


@dataclass(frozen=True)
class _ServedGenerator:
    server: Server
    threads: ThreadPool | None
    stop_tokens: Collection[int]

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        assert sampling == GREEDY
        asked = [(each.prompt, each.limit, self.stop_tokens) for each in requests]
        replies = [self.threads.apply_async(self.server.answer, each) for each in asked] if self.threads else []
        await_together(replies)
        replica = parallel_state.get_data_parallel_rank()
        shared = gathered((replica, [Answer(*reply.get()) for reply in replies]))
        return [answer for owner, answers in shared if owner == replica for answer in answers]
