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

from nemo_kd.distillation.criterion import Criterion, LossTracker
from nemo_kd.distillation.routing import hook_routers, with_router_loss
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.errors import UserError, refuse
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.forward import ActivationHooks, advance, run_output_layer
from nemo_kd.modeling.lora import output_rows
from nemo_kd.modeling.payload import STUDENT, TEACHER, Payload, Slot
from nemo_kd.modeling.quantizing import with_halves_apart
from nemo_kd.modeling.spec import ModelChunk


@dataclass(frozen=True)
class _Stage:
    """What a chunk of the student works with."""

    chunk: int
    teacher: Teacher
    tracker: LossTracker
    payload: Payload
    pair_hooks: ActivationHooks
    router_hooks: ActivationHooks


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
        with stage.router_hooks.recording() as logits:
            states |= advance(self, stage.pair_hooks, STUDENT, states, batch)
        if logits and self.training:
            hidden, logits = stage.router_hooks.connect(states[STUDENT], logits)
            states[STUDENT], loss = with_router_loss(hidden, list(logits.values()), batch, self.config)
            stage.tracker.router += loss
        if not self.post_process:
            return self.payload.pack(states, self.config.pipeline_dtype)
        run_output_layer(self, states[STUDENT], batch)
        return self.compute_kd_loss(
            targets=targets, batch=batch, states=states, validation=not self.training, trained_rows=output_rows(self)
        )

    def train(self, mode: bool = True) -> "Distiller":
        super().train(mode)
        self.teacher_model.eval()
        return self

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with self.hide_teacher_model():
            return with_halves_apart(super().sharded_state_dict(*args, **kwargs), self.config)


def make_distillers(
    students: list[ModelChunk], teacher: Teacher, tracker: LossTracker, vocab_size: int, seed: int
) -> list[Distiller]:
    """Join each of this rank's chunks of the student with the loaded teacher."""
    config, tapped = students[0].config, tracker.objective.tapped
    routers = [hook_routers(student) for student in students]
    hooks = [ActivationHooks(student, (name for name, _ in tapped)) for student in students]
    held: dict[Slot, bool] = {}
    for chunk, student in enumerate(students):
        theirs = teacher.model.paired_layers(chunk) if teacher.model else []
        slots = [*(Slot("student", name) for name in hooks[chunk].names), *(Slot("teacher", name) for name in theirs)]
        held |= dict.fromkeys(slots, student.post_process)
    widths = {"student": config.hidden_size, "teacher": teacher.width}
    slots = [STUDENT, TEACHER, *_sent_between_stages(held, tapped)]
    payload = Payload({slot: widths[slot.model] for slot in slots if widths[slot.model]}, config.hidden_size)
    return [
        Distiller.of(
            student,
            _Stage(chunk, teacher, tracker, payload, hooks[chunk], routers[chunk]),
            Criterion(tracker, config, teacher.width, vocab_size, seed) if student.post_process else None,
        )
        for chunk, student in enumerate(students)
    ]


def _sent_between_stages(held: dict[Slot, bool], tapped: list[tuple[str, str]]) -> list[Slot]:
    """The paired outputs that arise before the model's last chunk, in the same order on every rank.

    `held` has this rank's paired outputs, and for each whether it is in that last chunk.
    """
    group = parallel_state.get_pipeline_model_parallel_group()
    stages: list[Any] = [None] * group.size()
    torch.distributed.all_gather_object(stages, held, group)
    is_last = {slot: last for stage in stages for slot, last in stage.items()}
    wanted = [slot for student, teacher in tapped for slot in (Slot("student", student), Slot("teacher", teacher))]
    refuse(f"The {slot.model} has no layer {slot.layer}." for slot in wanted if slot not in is_last)
    return [slot for slot, last in is_last.items() if not last]
