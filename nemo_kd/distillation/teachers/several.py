"""Several teachers, each of which gets only its own sequences of a micro-batch."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.backends.sampling import Answer, Generator, Request, Sampling
from nemo_kd.data import PreparedData, Prompt, Sample, blank_sample
from nemo_kd.distillation.teachers.base import Teacher
from nemo_kd.losses.targets import RoutedTargets, Targets, TaughtRows
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import TEACHER, States
from nemo_kd.modeling.spec import ModelSpec
from nemo_kd.portable.transfers import to_device


class _Turn(NamedTuple):
    """One teacher's work on a micro-batch."""

    number: int
    batch: Batch
    states: States


class SeveralTeachers(Teacher):
    """Between stages, each sequence carries the state of its own teacher, padded to the widest."""

    def __init__(self, teachers: Mapping[str, Teacher], data: PreparedData) -> None:
        self.names, self._teachers, self._data = tuple(teachers), list(teachers.values()), data
        self.width = max(each.width for each in self._teachers)
        self.gives_kl = all(each.gives_kl for each in self._teachers)
        self.is_served = any(each.is_served for each in self._teachers)
        self._turns: list[_Turn] = []  # on the last stage, from `advance` to `targets`

    def load(self, student: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        self._sequence_parallel = student.config.sequence_parallel
        for teacher in self._teachers:
            teacher.load(student, paired, strategy)

    def annotate(self, sample: Sample, number: int | None, answered: Sequence[Prompt] = ()) -> Sample:
        """The others annotate a blank, so that all samples have the same columns. A blank goes to the first."""
        own = 0 if number is None else self.names.index(self._data.teacher_of(number))
        columns, blank = {"teacher": np.array(own)}, blank_sample(len(sample["tokens"]))
        for index, teacher in enumerate(self._teachers):
            annotated = teacher.annotate(sample, number, answered) if index == own else teacher.annotate(blank, None)
            columns |= {f"{index}/{name}": column for name, column in annotated.items() if name not in sample}
        return sample | columns

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        is_last, sent = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk), None
        for number, teacher in enumerate(self._teachers):
            rows = (batch.columns["teacher"] == number).nonzero()[:, 0]
            if not len(rows) and not (teacher.model and teacher.model.spans_replicas):
                continue
            own = self._own_batch(batch, number, rows)
            received, on_device = {}, to_device(rows if len(rows) else rows.new_zeros(1))
            if teacher.width and TEACHER in states:
                received[TEACHER] = states[TEACHER][..., : teacher.width].index_select(1, on_device)
            found = teacher.advance(chunk, received, own)
            if is_last:
                self._turns.append(_Turn(number, own, found))
            elif teacher.width and len(rows):
                state = pad(found[TEACHER], (0, self.width - teacher.width))
                sent = state.new_zeros(len(state), len(batch.tokens), self.width) if sent is None else sent
                sent.index_copy_(1, on_device, state.to(sent.dtype))
        return {} if sent is None else {TEACHER: sent}

    def targets(self, states: States, batch: Batch) -> Targets:
        turns, self._turns = self._turns, []
        return RoutedTargets(by_teacher=list(self._parts(turns, batch)))

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator | None:
        """None if one of them can't answer, as a mean over the others' prompts would not compare with the student's."""
        made = (teacher.generator(vocab_size, stop_tokens, batch_size) for teacher in self._teachers)
        generators = {name: each for name, each in zip(self.names, made, strict=True) if each}
        return _RoutedGenerator(generators) if len(generators) == len(self.names) else None

    def _own_batch(self, batch: Batch, number: int, rows: Tensor) -> Batch:
        """With no rows, it has one sequence in which nothing counts, to take part in the other replicas' work."""
        named = ((name.removeprefix(f"{number}/"), column) for name, column in batch.columns.items())
        columns = {name: column[rows.tolist() or [0]] for name, column in named if "/" not in name}
        columns["loss_mask"] = columns["loss_mask"] * bool(len(rows))
        length = batch.tokens.size(1) * parallel_state.get_context_parallel_world_size()
        return Batch.from_loader(columns, self._sequence_parallel, length)

    def _parts(self, turns: list[_Turn], batch: Batch) -> Iterator[TaughtRows]:
        """A teacher's loss tokens have the same order in its own batch as in the whole."""
        owners = batch.columns["teacher"].expand_as(batch.loss_mask)[batch.loss_mask]
        for number, own, states in turns:
            if number in batch.columns["teacher"] and (targets := self._teachers[number].targets(states, own)):
                yield TaughtRows(number, to_device(torch.nonzero(owners == number)[:, 0]), targets)


@dataclass(frozen=True)
class _RoutedGenerator:
    generators: Mapping[str, Generator]

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        answers = {
            name: iter(generator.answer([each for each in requests if each.teacher == name], sampling))
            for name, generator in self.generators.items()
        }
        return [next(answers[each.teacher]) for each in requests]
