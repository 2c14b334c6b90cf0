"""A teacher that runs beside the student, on the student's sequence or on one of its own."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.backends import FrozenModel, frozen_model
from nemo_kd.backends.sampling import Generator
from nemo_kd.data import PreparedData, Prompt, Sample
from nemo_kd.data.teacher.side import NO_ROW, TEACHERS
from nemo_kd.distillation.teachers.base import Teacher
from nemo_kd.losses import Head, fused_head
from nemo_kd.losses.cross_tokenizer import CrossTokenizerTargets
from nemo_kd.losses.targets import Targets
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import pad_vocabulary
from nemo_kd.modeling.payload import TEACHER, States
from nemo_kd.modeling.spec import ModelSpec
from nemo_kd.planning.inputs import Inputs
from nemo_kd.portable.transfers import to_device

_SEQUENCE = ("tokens", "labels", "loss_mask", "position_ids")


def make(inputs: Inputs) -> Teacher:
    assert inputs.teacher
    config, side = inputs.config, inputs.data.teacher_side
    model = frozen_model(inputs.teacher, config, TEACHER, side.longest_example if side else None)
    if side:
        return OwnTokensTeacher(model, inputs.data, config.data.seq_length, config.parallel.sequence_parts)
    return LiveTeacher(model)


class LiveTeacher(Teacher):
    model: FrozenModel

    def __init__(self, model: FrozenModel) -> None:
        self.model, self.width, self.hidden_size = model, model.width, model.hidden_size

    def targets(self, states: States, batch: Batch) -> Targets:
        return Targets(head=self.model.head(states, batch))


@dataclass(frozen=True, kw_only=True)
class _MeasuredTargets(CrossTokenizerTargets):
    """With what it takes to measure each model on its own tokens."""

    own: Head
    own_labels: Tensor
    bytes: Tensor
    teacher_bytes: Tensor

    def totals(self, score_teacher: bool) -> dict[str, Tensor]:
        totals = {"aligned": self.aligned.sum(), "bytes": self.bytes, "teacher_bytes": self.teacher_bytes}
        if score_teacher:
            group, size = parallel_state.get_tensor_model_parallel_group(), len(self.teacher_classes)
            totals["teacher_lm"] = fused_head(self.own, None, self.own_labels, vocab_size=size, group=group).lm
        return {name: total.float() for name, total in totals.items()}

    def computed(self) -> Head:
        return self.own


class OwnTokensTeacher(LiveTeacher):
    """Reads a prompt that only it sees, or another tokenizer's ids.

    Between stages, its states are folded into the shape of the student's sequence, which fixes the payload's.
    """

    def __init__(self, model: FrozenModel, data: PreparedData, seq_length: int, parts: int) -> None:
        """The layout needs a sequence's length to divide by `parts`."""
        assert data.teacher_side
        self.model, self._data, self._side = model, data, data.teacher_side
        self._length = math.ceil(self._side.length / parts) * parts
        self._step = math.ceil(seq_length / (16 * parts)) * parts
        self.width = math.ceil(model.width * self._length / seq_length)

    def load(self, student: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        if translation := self._side.translation:
            student = replace(student, config=copy.copy(student.config))
            student.config.vocab_size = translation.teacher.size
            pad_vocabulary(student)
        self._sequence_parallel = student.config.sequence_parallel
        self.model.load(student, paired, strategy)

    def annotate(self, sample: Sample, number: int | None, answered: Sequence[Prompt] = ()) -> Sample:
        frames = self._data.frames(number, answered)
        labelled = np.full(len(sample["labels"]), not answered)
        return sample | self._side.columns(sample, frames, self._length) | {"labelled": labelled}

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        own, received = self._own_batch(batch), {}
        if not self.width:
            return self.model.advance(chunk, {}, own)
        if TEACHER in states:
            shape = (self._held(own), len(own.tokens), self.model.width)
            received[TEACHER] = states[TEACHER].flatten()[: math.prod(shape)].view(shape)
        hidden = self.model.advance(chunk, received, own)[TEACHER]
        if parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk):
            return {TEACHER: hidden}
        shape = (self._held(batch), len(batch.tokens), self.width)
        return {TEACHER: pad(hidden.flatten(), (0, math.prod(shape) - hidden.numel())).view(shape)}

    def targets(self, states: States, batch: Batch) -> Targets:
        own = self._own_batch(batch)
        head = self.model.head(states, own)
        # The teacher's counted tokens are numbered through its whole sequences. One more row stays zero.
        counted, rows = own.columns["loss_mask"] != 0, batch.columns[TEACHERS + "row"].cpu()
        numbers, blank = counted.flatten().cumsum(0).view_as(counted) - 1, int(counted.sum())
        whole = head.hidden.new_zeros(blank + 1, head.hidden.size(1))
        whole[_counted(own, numbers)] = head.hidden
        if (group := parallel_state.get_context_parallel_group()).size() > 1:
            torch.distributed.all_reduce(whole, group=group)
        wanted = _counted(batch, numbers.gather(1, rows.clamp(min=0)).where(rows != NO_ROW, blank))
        teacher = head.with_hidden(whole[wanted])
        if not self._side.translation:
            return Targets(head=teacher)
        student_classes, teacher_classes, sizes, teacher_sizes = self._tables
        return _MeasuredTargets(
            head=teacher,
            student_classes=student_classes,
            teacher_classes=teacher_classes,
            class_count=self._class_count,
            aligned=wanted != blank,
            labels=batch.labels,
            labelled=_counted(batch, batch.columns["labelled"].cpu()),
            own=head,
            own_labels=own.labels,
            bytes=sizes[batch.labels].sum(),
            teacher_bytes=teacher_sizes[own.labels].sum(),
        )

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator | None:
        if translation := self._side.translation:
            vocab_size, stop_tokens = translation.teacher.size, translation.teacher.stop_tokens
        return self.model.generator(vocab_size, stop_tokens, batch_size)

    @cached_property
    def _tables(self) -> list[Tensor]:
        translation = self._side.translation
        assert translation
        return [torch.from_numpy(table).cuda() for table in (*translation.classes, *translation.sizes)]

    @cached_property
    def _class_count(self) -> int:
        assert self._side.translation
        return int(self._side.translation.classes[0].max()) + 1

    def _own_batch(self, batch: Batch) -> Batch:
        """Without the padding, except where the ranks of experts must exchange tensors of one shape."""
        columns = {name: batch.columns[TEACHERS + name].cpu() for name in _SEQUENCE}
        if parallel_state.get_expert_model_parallel_world_size() == 1:
            last = int((columns["loss_mask"].any(0) * torch.arange(self._length)).max())
            columns = {name: column[:, : (last // self._step + 1) * self._step] for name, column in columns.items()}
        return Batch.from_loader(columns, self._sequence_parallel)

    def _held(self, batch: Batch) -> int:
        """The positions of a sequence that this rank holds between layers."""
        ranks = parallel_state.get_tensor_model_parallel_world_size() if self._sequence_parallel else 1
        return batch.tokens.size(1) // ranks


def _counted(batch: Batch, values: Tensor) -> Tensor:
    """From [batch, whole sequence] on the host to this rank's counted rows on the device."""
    return to_device(batch.counted_of(values[..., None])[:, 0])
