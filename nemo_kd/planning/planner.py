"""A config checked against its files and its ranks. No weights load here."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from nemo_kd.architecture import Architecture
from nemo_kd.backends import backend_of, has_fingerprint, open_for
from nemo_kd.checkpoints import Model, is_quantized, open_model
from nemo_kd.checkpoints.identity import STAMP_HINT, is_stamp
from nemo_kd.checkpoints.scratch import random_model
from nemo_kd.config.budget import candidate_cuts
from nemo_kd.config.data import USUAL_LENGTH
from nemo_kd.config.models import StudentConfig
from nemo_kd.config.prune import PruneConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.section import LARGEST_SIZE
from nemo_kd.data import check_same_vocabulary, source_problems
from nemo_kd.data.recording import MANIFEST, Recording
from nemo_kd.data.sources.demo_text import with_demo_text
from nemo_kd.errors import Problem, UserError, collecting, invalid, missing, refuse
from nemo_kd.files.paths import user_path
from nemo_kd.planning.quantizing import quantizing_problems
from nemo_kd.planning.shapes import (
    layer_problems,
    lora_problems,
    shape_problems,
    student_export_warning,
    suits_the_run,
    training_problems,
)
from nemo_kd.planning.spec import Job, RunSpec
from nemo_kd.runs.folder import Progress, RunFolder

log = logging.getLogger(__name__)


def make_spec(job: Job, config: RunConfig, earlier_problems: Sequence[Problem] = ()) -> RunSpec:
    problems, wanted, logits = list(earlier_problems), config.student, config.teacher.logits
    if job == "record":  # it writes `teacher.logits`, and a student has a say only in the tokenizer
        wanted, logits = StudentConfig(path=wanted.path, tokenizer=wanted.tokenizer), None
    with collecting(problems):
        problems += source_problems(with_demo_text(config.data, config.cache))

    folder, saved = RunFolder(config.out_dir) if job == "train" and config.out_dir else None, Progress()
    with collecting(problems):
        saved = folder.progress() if folder else saved

    student = teacher = recording = begun = None
    unless_resuming: list[Problem] = []  # of what only gives the student's first weights
    with collecting(unless_resuming, "student.path"):
        if wanted.path:
            student = _open_student(job, wanted.path, config)
    with collecting(unless_resuming if logits else problems, "teacher.path"):
        if config.teacher.path:
            teacher = _open_teacher(job, config.teacher.path, config)
    with collecting(problems, "teacher.logits"):
        if logits:
            recording = begun = Recording.open(Path(logits))
            problems += [*recording.problems(config), *recorded_teacher_problems(recording, teacher, config)]
        elif config.teacher.logits and (user_path(config.teacher.logits) / MANIFEST).exists():
            begun = Recording.open(Path(config.teacher.logits))
    tokenizer = recording.tokenizer_dir if recording else teacher.tokenizer_dir if teacher else None
    source = student if wanted.path else teacher
    if wanted.from_scratch:
        source = None
        with collecting(unless_resuming):
            if teacher or not config.teacher.path:
                source = random_model(
                    wanted, teacher, tokenizer, config.seed, config.cache, config.teacher.cross_tokenizer
                )
    if checkpoint := _saved_student(folder) if folder and unless_resuming else None:
        log.info("%s\nThe run goes on without it, from its checkpoint.", unless_resuming[0].text)
        source = checkpoint
    else:
        problems += unless_resuming
    if logits:
        teacher = None  # at most a source for the student
    if recording and source and source.architecture.vocab_size < recording.vocab_size:
        problems.append(config.invalid("teacher.logits", f"has {recording.vocab_size} tokens, more than the student."))

    shapes = {"teacher": teacher.architecture} if teacher else {}
    cuts = [PruneConfig() if checkpoint else wanted.prune]
    with collecting(problems):
        if source:
            cuts = candidate_cuts(cuts[0], source.architecture, partial(suits_the_run, config))
            shapes["student"] = cuts[0].pruned_architecture(source.architecture)
    if has_default_length := config.data.length is None:
        stored = (begun.seq_length or USUAL_LENGTH) if begun else saved.settings.get("data.seq_length")
        config = config.with_data(length=stored or _default_length(job, config, list(shapes.values())))
        problems += config.length_problems() if stored else ()
    problems += shape_problems(config, shapes, "teacher" if job == "record" else "student")
    if job == "train" and "student" in shapes:
        problems += training_problems(config, shapes["student"])
        with collecting(problems):
            whole = {"teacher": teacher, "student": None if wanted.prune.requested or checkpoint else source}
            quantized = [role for role, model in whole.items() if model and is_quantized(model)]
            problems += lora_problems(config, shapes["student"], is_quantized="student" in quantized)
            refuse(quantizing_problems(config, shapes["student"], quantized))
    with collecting(problems):
        if config.teacher.cross_tokenizer:
            models = {"teacher": teacher, "student": source}
            refuse(
                missing(f"{role}.tokenizer", "teacher.cross_tokenizer needs both, and this model came with none.")
                for role, model in models.items()
                if model and not model.tokenizer_dir
            )
        elif tokenizer and source and source.tokenizer_dir not in (None, tokenizer):
            check_same_vocabulary(tokenizer, source.tokenizer_dir)
    with collecting(problems):
        if not earlier_problems:
            depths = (shapes[role].num_layers if role in shapes else 0 for role in ("student", "teacher"))
            refuse(layer_problems(config.objective(*depths), shapes))
    refuse(problems)
    assert source is not None
    if job == "train" and (warning := student_export_warning(config, shapes["student"], source.architecture)):
        log.warning(warning)
    return RunSpec(
        job=job,
        config=config,
        cuts=cuts,
        student_source=source,
        teacher_source=teacher,
        recording=recording,
        saved=saved,
        recorded_split=begun.split(config.data) if begun else None,
        has_default_length=has_default_length,
        source_is_checkpoint=bool(checkpoint),
    )


def _default_length(job: Job, config: RunConfig, models: list[Architecture]) -> int:
    """For `generate` it is only a limit, and costs nothing."""
    most, parts = (LARGEST_SIZE, 1) if job == "generate" else (USUAL_LENGTH, config.parallel.sequence_parts)
    return max(min([most, *(model.short_length for model in models)]) // parts, 1) * parts


def _open_student(job: Job, name: str, config: RunConfig) -> Model:
    """The model of `generate` writes a teacher's answers, and takes the teacher's key for its backend."""
    if job == "train":
        return open_for("megatron", name, config.student.tokenizer, config.cache)
    backend = config.teacher.backend if job == "generate" else "auto"
    return open_for(backend, name, config.student.tokenizer, config.cache)


def _open_teacher(job: Job, name: str, config: RunConfig) -> Model:
    teacher = open_for(config.teacher.backend, name, config.teacher.tokenizer, config.cache)
    if job == "train" and not config.student.path and not backend_of(teacher.architecture).splits_models:
        raise UserError(
            "A student can't be cut from a teacher that transformers runs, nor take its settings. Name one with "
            "student.path."
        )
    return teacher


def _saved_student(folder: RunFolder) -> Model | None:
    step = next((step for step in reversed(folder.steps()) if not folder.damage(step)), None)
    return open_model(folder.checkpoint(step)) if step else None


def recorded_teacher_problems(recording: Recording, teacher: Model | None, config: RunConfig) -> Iterator[Problem]:
    by_stamp = is_stamp(recording.teacher)
    if (
        teacher
        and not has_fingerprint(teacher, recording.teacher, config.cache)
        and not (by_stamp and config.resume.allow_changes)
    ):
        way_out = STAMP_HINT if by_stamp else "Name the teacher that it was made with, or another folder."
        reason = f"was not recorded from teacher.path={config.teacher.path} as it is now."
        yield invalid("teacher.logits", recording.folder, f"{reason} {way_out}")
