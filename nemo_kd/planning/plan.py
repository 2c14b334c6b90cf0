"""A config checked against its files and its ranks. No weights load here, and nothing is tokenized."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.description import real_tokens
from nemo_kd.backends import backend_of, open_for
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.model import BY_CONTENT
from nemo_kd.config.data import USUAL_LENGTH
from nemo_kd.config.keys import LARGEST_SIZE
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import TeacherConfig, naming_teacher, of_teacher
from nemo_kd.data import check_same_vocabulary, count_tokens, source_problems
from nemo_kd.data.recording import Recording
from nemo_kd.data.sources.demo_text import with_demo_text
from nemo_kd.errors import Problem, ServerError, UserError, collecting, invalid, missing, refuse, unused
from nemo_kd.files.hashing import digest
from nemo_kd.planning.teachers import OpenTeacher, key_problems, open_teacher
from nemo_kd.served.protocols import Completions
from nemo_kd.served.server import Server

log = logging.getLogger(__name__)

Role = Literal["student", "teacher"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A config that has passed its checks, with its models opened from their headers."""

    config: RunConfig  # with a `data.seq_length`
    student: Model  # before pruning; for a recording that names no student, the teacher
    vocab_size: int
    has_default_length: bool
    teacher_tokenizer: Path | None  # of the teachers that share the student's vocabulary
    own_tokenizer: Path | None = None  # of the only teacher
    # Of these, at most one is set.
    teacher: Model | None = None
    recording: Recording | None = None
    server: Server | None = None
    several: Mapping[str, "Plan"] = field(default_factory=dict)

    @property
    def by_teacher(self) -> Mapping[str, "Plan"]:
        """As `RunConfig.by_teacher`."""
        return self.several or {"": self}

    @property
    def servers(self) -> list[Server]:
        return [own.server for own in self.by_teacher.values() if own.server]

    @property
    def teacher_fingerprint(self) -> str | None:
        """A server's numbers vary with its load, so here it is known by its model's name."""
        if self.server:
            return BY_CONTENT + digest(self.server.name, self.server.k)
        if self.recording:
            return self.recording.teacher
        return self.teacher.identity.fingerprint if self.teacher else None


def role_of(teacher: str) -> str:
    """What messages and tables call the teacher of this name."""
    return f"teacher {teacher}".strip()


class Planner:
    """The checks that all jobs share. It goes on after a problem, so that all are reported together."""

    def __init__(self, config: RunConfig, problems: Sequence[Problem]) -> None:
        self.config, self.problems = config, list(problems)
        self.teachers = {"": OpenTeacher()}
        self._has_default_length = config.data.length is None
        self._shapes: dict[str, Architecture] = {}
        with collecting(self.problems):
            self.problems += source_problems(with_demo_text(config.data, config.cache))

    def open_student(self, backend: str, problems: list[Problem] | None = None) -> Model | None:
        """If the config names it. Its problems go to `problems`, if they may turn out not to matter."""
        keys = self.config.student
        with collecting(self.problems if problems is None else problems, "student.path"):
            if keys.path:
                return open_for(backend, keys.path, keys.tokenizer, self.config.cache)
        return None

    def open_teachers(
        self, if_needed: list[Problem] | None = None, *, records: bool = False, is_patient: bool = False
    ) -> OpenTeacher:
        """Returns the only one, or for several, none. The arguments are those of `open_teacher`."""
        refuse([*leaks, *self.problems] if (leaks := list(key_problems(self.config.by_teacher))) else ())
        self.teachers = {}
        for name, own in self.config.by_teacher.items():
            found, optional = list[Problem](), list[Problem]()
            self.teachers[name] = open_teacher(name, own, found, optional, records=records, is_patient=is_patient)
            self.problems += (of_teacher(name, each) for each in found)
            (self.problems if if_needed is None else if_needed).extend(of_teacher(name, each) for each in optional)
        return self.teachers.get("", OpenTeacher())

    def fit(
        self,
        student: Architecture | None,
        *,
        leader: Role = "student",
        begun_at: int | None = None,
        length_is_a_limit: bool = False,
    ) -> None:
        """Settle `data.seq_length`, and check the models against it and the layout, which is the `leader`'s.

        By default the length is the one that stored work has `begun_at`, or else what all the models can read.
        """
        shapes = {role_of(name): each.model.architecture for name, each in self.teachers.items() if each.model}
        shapes |= {"student": student} if student else {}
        if self._has_default_length:
            limits = [LARGEST_SIZE if length_is_a_limit else USUAL_LENGTH]
            limits += [arch.short_length for arch in shapes.values()]
            limits += [each.api.longest_example for each in self.teachers.values() if each.api]
            parts = 1 if length_is_a_limit else self.config.parallel.sequence_parts
            self.config = self.config.with_data(length=begun_at or max(min(limits) // parts, 1) * parts)
            self.problems += self.config.length_problems() if begun_at else ()
        self.problems += shape_problems(self.config, shapes, leader)
        self._shapes = {role: arch for role, arch in shapes.items() if leader == "student" or role != "student"}

    def finish(self, student: Model | None) -> Plan:
        """Raises all the problems that were found."""
        configs = self.config.by_teacher
        sharing = [each for name, each in self.teachers.items() if not configs[name].teacher.cross_tokenizer]
        theirs = next((each.tokenizer_dir for each in sharing if each.tokenizer_dir), None)
        tokenizer = (student and student.tokenizer_dir) or theirs
        for name, teacher in self.teachers.items():
            with collecting(self.problems), naming_teacher(name):
                refuse(_teacher_problems(configs[name].teacher, teacher, student, tokenizer))
        refuse(self.problems)
        assert student
        _warn_of_positions(self.config.data.seq_length, self._shapes)
        recorded = (each.recording.vocab_size for each in sharing if each.recording)
        models = [student, *(each.model for each in sharing if each.model)]
        plan = Plan(
            config=self.config,
            student=student,
            vocab_size=next(recorded, 0) or shared_tokens(tokenizer, models),
            has_default_length=self._has_default_length,
            teacher_tokenizer=theirs,
        )
        plans = {
            name: replace(
                plan,
                config=configs[name],
                own_tokenizer=each.tokenizer_dir,
                teacher=each.model,
                recording=each.recording,
                server=_proven(name, each.api, configs[name], plan.vocab_size, tokenizer) if each.api else None,
            )
            for name, each in self.teachers.items()
        }
        return plans.get("") or replace(plan, several=plans)


def _teacher_problems(
    keys: TeacherConfig, teacher: OpenTeacher, student: Model | None, tokenizer: Path | None
) -> Iterator[Problem]:
    if keys.shards and (shared := teacher.model or student) and shared.architecture.is_native:
        yield unused("teacher.shards", "on a model that Megatron-Core splits by parallel.*. Remove it.")
    if (recording := teacher.recording) and student and student.architecture.vocab_size < recording.vocab_size:
        yield invalid("teacher.logits", keys.logits, f"has {recording.vocab_size} tokens, more than the student.")
    if keys.cross_tokenizer:
        yield from (
            missing(f"{role}.tokenizer", "teacher.cross_tokenizer needs both, and this model came with none.")
            for role, model in {"teacher": teacher.model, "student": student}.items()
            if model and not model.tokenizer_dir
        )
    elif teacher.tokenizer_dir and tokenizer:
        check_same_vocabulary(teacher.tokenizer_dir, tokenizer)


def _proven(name: str, api: Completions, config: RunConfig, vocab_size: int, tokenizer: Path | None) -> Server:
    with naming_teacher(name):
        try:
            return Server(api, config.served_k, vocab_size, tokenizer)
        except ServerError as error:
            raise UserError(Problem("teacher.url", "invalid", f"teacher.url: {error}")) from None


def shared_tokens(tokenizer: Path | None, models: Sequence[Model]) -> int:
    return real_tokens(
        count_tokens(tokenizer) if tokenizer else None, [each.architecture.vocab_size for each in models]
    )


def shape_problems(config: RunConfig, shapes: dict[str, Architecture], leader: Role = "student") -> Iterator[Problem]:
    for role, arch in shapes.items():
        yield from backend_of(arch).layout_problems(role, arch, config, leads=role.startswith(leader))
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
