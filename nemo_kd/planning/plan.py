"""A config checked against its files and its ranks. No weights load here, and nothing is tokenized."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.description import real_tokens
from nemo_kd.backends import backend_of, has_fingerprint, open_for
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.migrate import STAMP_HINT, is_stamp
from nemo_kd.config.data import USUAL_LENGTH
from nemo_kd.config.keys import LARGEST_SIZE
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import check_same_vocabulary, count_tokens, source_problems
from nemo_kd.data.recording import Recording
from nemo_kd.data.sources.demo_text import with_demo_text
from nemo_kd.errors import Problem, collecting, invalid, missing, refuse, unused

log = logging.getLogger(__name__)

Role = Literal["student", "teacher"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A config that has passed its checks, with its models opened from their headers."""

    config: RunConfig  # with a `data.seq_length`
    student: Model  # before pruning; for a recording that names no student, the teacher
    teacher: Model | None
    recording: Recording | None  # in the teacher's place
    teacher_tokenizer: Path | None
    vocab_size: int
    has_default_length: bool


class Planner:
    """The checks that all jobs share. It goes on after a problem, so that all are reported together."""

    def __init__(self, config: RunConfig, problems: Sequence[Problem]) -> None:
        self.config, self.problems = config, list(problems)
        self._has_default_length = config.data.length is None
        self._shapes: dict[str, Architecture] = {}
        with collecting(self.problems):
            self.problems += source_problems(with_demo_text(config.data, config.cache))

    def open(self, role: Role, backend: str, problems: list[Problem] | None = None) -> Model | None:
        """If the config names it. Its problems go to `problems`, if they may turn out not to matter."""
        keys = getattr(self.config, role)
        with collecting(self.problems if problems is None else problems, f"{role}.path"):
            if keys.path:
                return open_for(backend, keys.path, keys.tokenizer, self.config.cache)
        return None

    def fit(
        self,
        *,
        teacher: Architecture | None = None,
        student: Architecture | None = None,
        leader: Role = "student",
        begun_at: int | None = None,
        length_is_a_limit: bool = False,
    ) -> None:
        """Settle `data.seq_length`, and check the models against it and the layout, which is the `leader`'s.

        By default the length is the one that stored work has `begun_at`, or else what both models can read.
        """
        shapes = {role: arch for role, arch in {"teacher": teacher, "student": student}.items() if arch}
        if self._has_default_length:
            most = LARGEST_SIZE if length_is_a_limit else USUAL_LENGTH
            parts = 1 if length_is_a_limit else self.config.parallel.sequence_parts
            fitting = max(min([most, *(arch.short_length for arch in shapes.values())]) // parts, 1) * parts
            self.config = self.config.with_data(length=begun_at or fitting)
            self.problems += self.config.length_problems() if begun_at else ()
        self.problems += shape_problems(self.config, shapes, leader)
        self._shapes = shapes if leader == "student" else {role: shapes[role] for role in shapes if role == leader}

    def finish(self, student: Model | None, teacher: Model | None, recording: Recording | None = None) -> Plan:
        """Raises all the problems that were found."""
        config, source = self.config, recording or teacher
        theirs = source.tokenizer_dir if source else None
        with collecting(self.problems):
            if config.teacher.cross_tokenizer:
                refuse(
                    missing(f"{role}.tokenizer", "teacher.cross_tokenizer needs both, and this model came with none.")
                    for role, model in {"teacher": teacher, "student": student}.items()
                    if model and not model.tokenizer_dir
                )
            elif theirs and student and student.tokenizer_dir not in (None, theirs):
                check_same_vocabulary(theirs, student.tokenizer_dir)
        if config.teacher.shards and (shared := teacher or student) and shared.architecture.is_native:
            self.problems.append(
                unused("teacher.shards", "on a model that Megatron-Core splits by parallel.*. Remove it.")
            )
        refuse(self.problems)
        assert student
        _warn_of_positions(config.data.seq_length, self._shapes)
        sharing = [student] if config.teacher.cross_tokenizer or not teacher else [student, teacher]
        return Plan(
            config=config,
            student=student,
            teacher=teacher,
            recording=recording,
            teacher_tokenizer=theirs,
            vocab_size=recording.vocab_size if recording else shared_tokens(student.tokenizer_dir or theirs, sharing),
            has_default_length=self._has_default_length,
        )


def shared_tokens(tokenizer: Path | None, models: Sequence[Model]) -> int:
    return real_tokens(
        count_tokens(tokenizer) if tokenizer else None, [each.architecture.vocab_size for each in models]
    )


def shape_problems(config: RunConfig, shapes: dict[str, Architecture], leader: Role = "student") -> Iterator[Problem]:
    for role, arch in shapes.items():
        yield from backend_of(arch).layout_problems(role, arch, config, leads=role == leader)
        if arch.position_embedding_type == "learned_absolute" and config.data.seq_length > arch.max_positions:
            yield config.invalid("data.seq_length", f"must be at most the {role}'s {arch.max_positions}.")
    parallel = config.parallel
    if parallel.ep > 1 and shapes and not any(arch.num_moe_experts and arch.is_native for arch in shapes.values()):
        yield parallel.invalid(
            "parallel.ep", "has no effect, as no model has experts in Megatron-Core's layers. Remove it."
        )


def _warn_of_positions(length: int, shapes: dict[str, Architecture]) -> None:
    limits = [
        f"the {role}'s {arch.max_positions:,}"
        for role, arch in shapes.items()
        if arch.position_embedding_type == "rope" and length > arch.max_positions
    ]
    if limits:
        log.warning(
            f"data.seq_length={length} is above {' and '.join(limits)} positions (max_position_embeddings), beyond "
            "which predictions may be poor. Lower it, unless you are extending the context."
        )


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
