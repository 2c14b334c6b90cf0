"""ModelOpt's `DistillationModel`, taught Megatron's pipeline: one chunk of the student with one of the teacher."""

import warnings
from dataclasses import dataclass
from typing import Any

import modelopt.torch.distill as mtd
import modelopt.torch.opt as mto
import torch
from megatron.core import parallel_state
from modelopt.torch.distill.registry import DistillationDMRegistry
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss

from nemo_kd.backends import TrainedModel
from nemo_kd.distillation.criterion import Criterion, LossTracker
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.errors import UserError, refuse
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import ROUTER_LOSS, STUDENT, TEACHER, Payload, Slot
from nemo_kd.modeling.quantizing import with_halves_apart
from nemo_kd.modeling.spec import ModelChunk
from nemo_kd.portable.transfers import gathered


@dataclass(frozen=True)
class _Stage:
    """What a chunk of the student works with."""

    chunk: int
    student: TrainedModel
    teacher: Teacher
    tracker: LossTracker
    payload: Payload


class Distiller(mtd.DistillationModel):
    _stage: _Stage
    _received: Any

    @classmethod
    def of(cls, student: ModelChunk, stage: _Stage, criterion: _Loss | None) -> "Distiller":
        """ModelOpt changes the student's class in place, and so runs no constructor."""
        if type(student) not in DistillationDMRegistry:
            DistillationDMRegistry.register({type(student): "student_class"})(cls)
        # ModelOpt's hook hands the criterion the student's `Head`. The teacher's targets go to it as an argument.
        criteria = {("output_layer", ""): criterion} if criterion else {}
        teacher = stage.teacher.model.module(stage.chunk) if stage.teacher.model else nn.Module()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No distillation loss criterion")
            distiller = mtd.convert(student, [("kd_loss", {"teacher_model": lambda: teacher, "criterion": criteria})])
        if not isinstance(distiller, Distiller):
            raise UserError("ModelOpt has already distilled this kind of model in this process. Start a new process.")
        # Checkpoints hold a plain student, so they must not record this mode. Earlier ones, like quantization, stay.
        modes = mto.ModeloptStateManager(distiller).state_dict()
        modes.pop()
        if not modes:
            mto.ModeloptStateManager.remove_state(distiller)
        distiller._register_temp_attribute("_stage", stage)
        distiller._register_temp_attribute("_received", None)
        return distiller.train()

    @property
    def runs_teacher(self) -> bool:
        return self._stage.tracker.objective.balancer.uses_teacher or not self.training

    @property
    def payload(self) -> Payload:
        return self._stage.payload if self.runs_teacher else self._stage.payload.student_only()

    def set_input_tensor(self, received: Tensor | list[Tensor | None] | None) -> None:
        super().set_input_tensor(received)
        self._received = received[0] if isinstance(received, list) else received

    def forward(self, *args: Any, batch: Batch | None = None, **kwargs: Any) -> Tensor:
        """For a `batch`, the payload, or on the last stage the stacked `Sums`. Otherwise, the plain student."""
        if batch is None:
            with self.only_student_forward():
                return super().forward(*args, **kwargs)

        stage, states, targets = self._stage, self.payload.unpack(self._received, len(batch.tokens)), None
        if self.runs_teacher:
            with torch.no_grad():
                states |= stage.teacher.advance(stage.chunk, states, batch)
                targets = stage.teacher.targets(states, batch) if self.post_process else None
        states |= stage.student.advance(stage.chunk, states, batch)
        stage.tracker.router += states.pop(ROUTER_LOSS, 0.0)
        if not self.post_process:
            return self.payload.pack(states, self.config.pipeline_dtype)
        stage.student.head(states, batch)
        return self.compute_kd_loss(
            targets=targets,
            batch=batch,
            states=states,
            validation=not self.training,
            trained_rows=stage.student.trained_rows(),
        )

    def train(self, mode: bool = True) -> "Distiller":
        super().train(mode)
        self.teacher_model.eval()
        return self

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with self.hide_teacher_model():
            return with_halves_apart(super().sharded_state_dict(*args, **kwargs), self.config)


def make_distillers(
    student: TrainedModel, chunks: list[ModelChunk], teacher: Teacher, tracker: LossTracker, vocab_size: int, seed: int
) -> list[Distiller]:
    """Join each of this rank's chunks of the student with the loaded teacher."""
    config, held = chunks[0].config, dict[Slot, bool]()
    for index, chunk in enumerate(chunks):
        ours, theirs = student.paired_layers(index), teacher.model.paired_layers(index) if teacher.model else []
        slots = [*(Slot("student", name) for name in ours), *(Slot("teacher", name) for name in theirs)]
        held |= dict.fromkeys(slots, chunk.post_process)
    widths = {"student": config.hidden_size, "teacher": teacher.width}
    slots = [STUDENT, TEACHER, *_sent_between_stages(held, tracker.objective.tapped)]
    payload = Payload({slot: widths[slot.model] for slot in slots if widths[slot.model]}, config.hidden_size)
    return [
        Distiller.of(
            chunk,
            _Stage(index, student, teacher, tracker, payload),
            Criterion(tracker, config, teacher.hidden_size, vocab_size, seed) if chunk.post_process else None,
        )
        for index, chunk in enumerate(chunks)
    ]


def _sent_between_stages(held: dict[Slot, bool], tapped: list[tuple[str, str]]) -> list[Slot]:
    """The paired outputs that arise before the model's last chunk, in the same order on every rank.

    `held` has this rank's paired outputs, and for each whether it is in that last chunk.
    """
    stages = gathered(held, parallel_state.get_pipeline_model_parallel_group())
    is_last = {slot: last for stage in stages for slot, last in stage.items()}
    wanted = [slot for student, teacher in tapped for slot in (Slot("student", student), Slot("teacher", teacher))]
    refuse(f"The {slot.model} has no layer {slot.layer}." for slot in wanted if slot not in is_last)
    return [slot for slot, last in is_last.items() if not last]
