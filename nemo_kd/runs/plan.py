"""A config checked against its files and its ranks. No weights load here."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.checkpoints import Model, is_quantized, open_model
from nemo_kd.checkpoints.scratch import random_model
from nemo_kd.config.data import DataConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import check_same_vocabulary, load_tokenizer, source_problems, vocabulary_size
from nemo_kd.data.recording import Recording
from nemo_kd.errors import UserError, refuse
from nemo_kd.losses import Objective
from nemo_kd.runs.demo_text import with_demo_text
from nemo_kd.runs.quantizing import quantizing_problems
from nemo_kd.runs.shapes import layer_problems, shape_problems, training_problems


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    data: DataConfig
    teacher: Model | None
    student_source: Model  # before pruning
    student: Architecture
    objective: Objective
    recording: Recording | None = None  # in the teacher's place

    @property
    def teacher_tokenizer(self) -> Path | None:
        teacher = self.recording or self.teacher
        return teacher.tokenizer_dir if teacher else None

    @functools.cached_property
    def vocab_size(self) -> int:
        """The real tokens. Further rows of either model are padding."""
        if self.recording:
            return self.recording.vocab_size
        rows = min(model.architecture.vocab_size for model in (self.student_source, self.teacher) if model)
        folder = self.student_source.tokenizer_dir or self.teacher_tokenizer
        return min(vocabulary_size(load_tokenizer(folder)), rows) if folder else rows


@contextmanager
def collecting(problems: list[str], key: str = "") -> Iterator[None]:
    """Note a user's mistakes and go on, so that all are reported together."""
    try:
        yield
    except UserError as error:
        problems += [f"{key}: {problem}" if key else problem for problem in error.problems]


def make_plan(config: RunConfig, earlier_problems: list[str], *, trains: bool = True) -> Plan:
    problems = list(earlier_problems)
    data = config.data
    with collecting(problems):
        data = with_demo_text(data, config.cache)
        problems += source_problems(data)

    models: dict[str, Model] = {}
    for role, section in (("student", config.student), ("teacher", config.teacher)):
        with collecting(problems, f"{role}.path"):
            if section.path:
                fallback = models["student"].architecture if "student" in models else None
                models[role] = _language_model(open_model(section.path, tokenizer=section.tokenizer, fallback=fallback))
    teacher, source = models.get("teacher"), models.get("student" if config.student.path else "teacher")
    recording = None
    with collecting(problems, "teacher.logits"):
        if config.teacher.logits:
            recording = Recording.open(Path(config.teacher.logits))
            problems += recording.problems(config, teacher.fingerprint if teacher else None)
    tokenizer = recording.tokenizer_dir if recording else teacher.tokenizer_dir if teacher else None
    if config.student.from_scratch:
        source = None
        with collecting(problems):
            if teacher or not config.teacher.path:
                source = random_model(config.student, teacher, tokenizer, config.seed)
    if config.teacher.logits:
        teacher = None  # at most a source for the student
    if recording and source and source.architecture.vocab_size < recording.vocab_size:
        problems.append(f"teacher.logits has {recording.vocab_size} tokens, and the student has fewer rows.")

    shapes = {"teacher": teacher.architecture} if teacher else {}
    with collecting(problems):
        if source:
            shapes["student"] = config.student.prune.pruned_architecture(source.architecture)
    problems += shape_problems(config, shapes)
    if trains and "student" in shapes:
        problems += training_problems(config, shapes["student"])
        with collecting(problems):
            whole = {"teacher": teacher, "student": None if config.student.prune.requested else source}
            quantized = [role for role, model in whole.items() if model and is_quantized(model)]
            problems += list(quantizing_problems(config, shapes["student"], quantized))
    with collecting(problems):
        if tokenizer and source and source.tokenizer_dir not in (None, tokenizer):
            check_same_vocabulary(tokenizer, source.tokenizer_dir)
    with collecting(problems):
        if not earlier_problems:
            objective = config.objective(
                *(shapes[role].num_layers if role in shapes else 0 for role in ("student", "teacher"))
            )
            problems += layer_problems(objective, shapes)
    refuse(problems)
    assert source is not None
    return Plan(config, data, teacher, source, shapes["student"], objective, recording)


def _language_model(model: Model) -> Model:
    if model.kind != "lm":
        raise UserError(f"{model.path} is a {model.kind} model. Distillation needs a language model.")
    return model


def uses_gpu(config: RunConfig) -> bool:
    return config.trainer.accelerator != "cpu" and torch.cuda.is_available()


def run_dtype(config: RunConfig) -> torch.dtype:
    if config.trainer.precision == "auto":
        return torch.bfloat16 if uses_gpu(config) and torch.cuda.is_bf16_supported(False) else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[config.trainer.precision]


def device_problems(config: RunConfig, devices: int) -> Iterator[str]:
    found = torch.cuda.device_count()
    if config.trainer.accelerator == "gpu" and not found:
        yield "trainer.accelerator=gpu, but torch finds no GPU. Check the driver, or use trainer.accelerator=cpu."
    elif uses_gpu(config) and devices > found:
        yield f"trainer.devices={devices}, but there are {found} GPU(s). Lower it, or use trainer.accelerator=cpu."
