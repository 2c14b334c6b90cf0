"""A config checked against its files and its ranks. No weights load here."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from nemo_kd.architecture import Architecture
from nemo_kd.checkpoints import Model, is_quantized, is_same_model, open_model
from nemo_kd.checkpoints.identity import STAMP_HINT, is_stamp
from nemo_kd.checkpoints.scratch import random_model
from nemo_kd.config.data import DataConfig
from nemo_kd.config.models import StudentConfig, TeacherConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import check_same_vocabulary, load_tokenizer, source_problems, vocabulary_size
from nemo_kd.data.recording import Recording
from nemo_kd.errors import UserError, refuse
from nemo_kd.losses import Objective
from nemo_kd.runs.demo_text import with_demo_text
from nemo_kd.runs.folder import Progress, RunFolder
from nemo_kd.runs.quantizing import quantizing_problems
from nemo_kd.runs.shapes import layer_problems, shape_problems, training_problems

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    data: DataConfig
    teacher: Model | None
    student_source: Model  # before pruning
    student: Architecture
    objective: Objective
    recording: Recording | None = None  # in the teacher's place
    saved: Progress = field(default_factory=Progress)  # of the run that this job resumes
    source_is_checkpoint: bool = False  # the run's own stands in for a `student_source` that is gone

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

    folder = RunFolder(config.out_dir) if trains and config.out_dir else None
    saved = Progress()
    with collecting(problems):
        saved = folder.progress() if folder else saved

    student = teacher = recording = None
    unless_resuming: list[str] = []  # of what only gives the student's first weights
    with collecting(unless_resuming, "student.path"):
        student = _language_model(config.student, None)
    with collecting(unless_resuming if config.teacher.logits else problems, "teacher.path"):
        teacher = _as_before(_language_model(config.teacher, student), saved)
    with collecting(problems, "teacher.logits"):
        if config.teacher.logits:
            recording = Recording.open(Path(config.teacher.logits))
            problems += [*recording.problems(config), *recorded_teacher_problems(recording, teacher, config)]
    tokenizer = recording.tokenizer_dir if recording else teacher.tokenizer_dir if teacher else None
    source = student if config.student.path else teacher
    if config.student.from_scratch:
        source = None
        with collecting(unless_resuming):
            if teacher or not config.teacher.path:
                source = random_model(config.student, teacher, tokenizer, config.seed)
    checkpoint = _saved_student(folder) if folder and unless_resuming else None
    if checkpoint:
        log.info("%s\nThe run goes on without it, from its checkpoint.", unless_resuming[0])
        source = checkpoint
    else:
        problems += unless_resuming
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
            whole = {"teacher": teacher, "student": None if config.student.prune.requested or checkpoint else source}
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
    return Plan(config, data, teacher, source, shapes["student"], objective, recording, saved, bool(checkpoint))


def _language_model(section: StudentConfig | TeacherConfig, like: Model | None) -> Model | None:
    if not section.path:
        return None
    model = open_model(section.path, tokenizer=section.tokenizer, fallback=like.architecture if like else None)
    if model.kind != "lm":
        raise UserError(f"{model.path} is a {model.kind} model. Distillation needs a language model.")
    return model


def _as_before(teacher: Model | None, saved: Progress) -> Model | None:
    """A run that meets a new copy of its teacher keeps the weights that it has converted."""
    if teacher is None or (key := saved.settings.get("teacher_cache_key")) is None:
        return teacher
    is_same = saved.settings["teacher.path"] == teacher.identity.fingerprint
    return replace(teacher, identity=teacher.identity.cached_as(key)) if is_same else teacher


def _saved_student(folder: RunFolder) -> Model | None:
    step = next((step for step in reversed(folder.steps()) if not folder.damage(step)), None)
    return open_model(folder.checkpoint(step)) if step else None


def recorded_teacher_problems(recording: Recording, teacher: Model | None, config: RunConfig) -> Iterator[str]:
    if teacher is None or is_same_model(teacher, recording.teacher, config.cache):
        return
    where = f"teacher.logits={recording.folder} was not recorded from teacher.path={config.teacher.path} as it is now."
    if not is_stamp(recording.teacher):
        yield f"{where} Name the teacher that it was made with, or another folder."
    elif not config.resume.allow_changes:
        yield f"{where} {STAMP_HINT}"
