"""ModelOpt's `DistillationModel`, taught Megatron's pipeline: one chunk of the student with one of the teacher."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import modelopt.torch.distill as mtd
import modelopt.torch.opt as mto
import torch
from megatron.core import parallel_state
from modelopt.torch.distill.registry import DistillationDMRegistry
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss

from nemo_kd.errors import UserError, refuse
from nemo_kd.portable.attention import Attention
from nemo_kd.training.batch import Batch
from nemo_kd.training.gated_ranges import with_halves_apart
from nemo_kd.training.ledger import Ledger
from nemo_kd.training.output_layer import LazyOutputLayer
from nemo_kd.training.payload import STUDENT, TEACHER, Payload, Slot, States
from nemo_kd.training.routing import tap_routers, with_router_loss
from nemo_kd.training.taps import Taps


class Distiller(mtd.DistillationModel):
    ledger: Ledger
    whole_payload: Payload
    student_taps: Taps
    teacher_taps: Taps
    router_taps: Taps
    _received: Any

    def _setup(self) -> None:
        super()._setup()
        for name in ("ledger", "whole_payload", "student_taps", "teacher_taps", "router_taps", "_received"):
            self._register_temp_attribute(name, None)

    @property
    def runs_teacher(self) -> bool:
        return TEACHER in self.whole_payload.widths and (
            self.ledger.objective.balancer.uses_teacher or not self.training
        )

    @property
    def payload(self) -> Payload:
        return self.whole_payload if self.runs_teacher else self.whole_payload.student_only()

    def set_input_tensor(self, received: Tensor | list[Tensor | None] | None) -> None:
        super().set_input_tensor(received)
        self._received = received[0] if isinstance(received, list) else received

    def forward(self, *args: Any, batch: Batch | None = None, **kwargs: Any) -> Tensor:
        """For a `batch`, the payload, or on the last stage the stacked `Sums`. Otherwise, the plain student."""
        if batch is None:
            with self.only_student_forward():
                return super().forward(*args, **kwargs)

        states = {} if self.pre_process else self.payload.unpack(self._received, len(batch.tokens))
        if self.runs_teacher:
            with torch.no_grad():
                states |= run_chunk(self.teacher_model, self.teacher_taps, TEACHER, states, batch)
        with self.router_taps.recording() as logits:
            states |= run_chunk(self, self.student_taps, STUDENT, states, batch)
        if logits and self.training:
            hidden, logits = self.router_taps.connect(states[STUDENT], logits)
            states[STUDENT], loss = with_router_loss(hidden, list(logits.values()), batch, self.config)
            self.ledger.router += loss
        if not self.post_process:
            return self.payload.pack(states, self.config.pipeline_dtype)
        if self.runs_teacher:
            _reach_head(self.teacher_model, states[TEACHER], batch)
        _reach_head(self, states[STUDENT], batch)
        return self.compute_kd_loss(batch=batch, states=states, validation=not self.training)

    def train(self, mode: bool = True) -> "Distiller":
        super().train(mode)
        self.teacher_model.eval()
        return self

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with self.hide_teacher_model():
            return with_halves_apart(super().sharded_state_dict(*args, **kwargs), self.config)


def run_chunk(chunk: Any, taps: Taps, slot: Slot, states: States, batch: Batch) -> States:
    """One model's chunk, up to its output layer."""
    chunk.decoder.set_input_tensor(states.get(slot))
    with taps.recording() as outputs:
        hidden = chunk.embedding(batch.tokens, batch.positions) if chunk.pre_process else None
        hidden = chunk.decoder(hidden, attention_mask=_mask(chunk, batch), rotary_pos_emb=_angles(chunk, batch))
    hidden, outputs = taps.connect(hidden, outputs)
    return {slot: hidden} | {Slot(slot.model, name): output for name, output in outputs.items()}


def _reach_head(chunk: Any, hidden: Tensor, batch: Batch) -> None:
    """ModelOpt's hook keeps what the output layer returns, for the criterion."""
    tied = chunk.shared_embedding_or_output_weight() if chunk.share_embeddings_and_output_weights else None
    chunk.output_layer(hidden, weight=tied, rows=batch.counted)


def _mask(chunk: Any, batch: Batch) -> Tensor | None:
    if batch.example_starts is not None and not all(
        isinstance(getattr(getattr(layer, "self_attention", None), "core_attention", None), Attention)
        for layer in chunk.decoder.layers
    ):
        raise UserError("The data packs several examples into a sequence, and these layers can't keep them apart.")
    return batch.example_starts


def _angles(chunk: Any, batch: Batch) -> Tensor | None:
    if chunk.position_embedding_type != "rope":
        return None
    length = batch.tokens.size(1) * chunk.config.context_parallel_size
    if batch.example_starts is None:
        return chunk.rotary_pos_emb(length)
    return chunk.rotary_pos_emb(length, packed_seq=True)[:, 0][batch.positions.T]


def make_distillers(
    students: Sequence[Any], teachers: Sequence[Any] | None, ledger: Ledger, make_criterion: Callable[[], _Loss]
) -> list[Distiller]:
    """Join this rank's chunks of the two models, in place."""
    config = students[0].config
    widths = {"student": config.hidden_size, "teacher": teachers[0].config.hidden_size if teachers else 0}
    tapped, ledger.has_experts = ledger.objective.tapped, bool(config.num_moe_experts)
    if type(students[0]) not in DistillationDMRegistry:
        DistillationDMRegistry.register({type(students[0]): "student_class"})(Distiller)

    distillers = []
    for student, teacher in zip(students, teachers or [nn.Module() for _ in students], strict=True):
        criterion = {}
        if student.post_process:
            for model in (student, teacher) if teachers else (student,):
                model.output_layer = LazyOutputLayer(model.output_layer)
            layers = ("output_layer", "output_layer" if teachers else "")
            criterion[layers] = make_criterion()
        router_taps = tap_routers(student)
        distiller = _convert(student, teacher, criterion)
        distiller.ledger, distiller.router_taps = ledger, router_taps
        distiller.student_taps = Taps(student, (name for name, _ in tapped))
        distiller.teacher_taps = Taps(teacher, (name for _, name in tapped))
        distillers.append(distiller.train())

    slots = [STUDENT, *([TEACHER] if teachers else []), *_travellers(distillers, tapped)]
    payload = Payload({slot: widths[slot.model] for slot in slots})
    for distiller in distillers:
        distiller.whole_payload = payload
    return distillers


def _convert(student: nn.Module, teacher: nn.Module, criterion: dict[tuple[str, str], _Loss]) -> Distiller:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No distillation loss criterion")
        distiller = mtd.convert(student, [("kd_loss", {"teacher_model": lambda: teacher, "criterion": criterion})])
    if not isinstance(distiller, Distiller):
        raise UserError("ModelOpt has already distilled this kind of model in this process. Start a new process.")
    # Checkpoints hold a plain student, so they must not record this mode. Earlier ones, like quantization, stay.
    modes = mto.ModeloptStateManager(distiller).state_dict()
    modes.pop()
    if not modes:
        mto.ModeloptStateManager.remove_state(distiller)
    return distiller


def _travellers(distillers: list[Distiller], tapped: list[tuple[str, str]]) -> list[Slot]:
    """The paired outputs that arise before the last chunk of the last stage, in the same order on every rank."""
    here = {
        Slot(side.model, name): distiller.post_process
        for distiller in distillers
        for side, taps in ((STUDENT, distiller.student_taps), (TEACHER, distiller.teacher_taps))
        for name in taps.names
    }
    group = parallel_state.get_pipeline_model_parallel_group()
    stages: list[Any] = [None] * group.size()
    torch.distributed.all_gather_object(stages, here, group)
    is_last = {slot: last for stage in stages for slot, last in stage.items()}
    wanted = [slot for student, teacher in tapped for slot in (Slot("student", student), Slot("teacher", teacher))]
    refuse(f"The {slot.model} has no layer {slot.layer}." for slot in wanted if slot not in is_last)
    return [slot for slot, last in is_last.items() if not last]
