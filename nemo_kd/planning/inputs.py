"""The work between a plan and its ranks: tokenizing the data and converting the weights, each once, into the cache."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from nemo_kd.backends import ModelFiles, backend_of
from nemo_kd.checkpoints import Model
from nemo_kd.config.schema import NO_PAIRS, RunConfig
from nemo_kd.config.teachers import naming_teacher
from nemo_kd.data import PreparedData, load_tokenizer, prepare_data
from nemo_kd.data.batching.holdout import Split
from nemo_kd.data.recording import Recording
from nemo_kd.data.sources import demo_text
from nemo_kd.data.teacher.preparing import TeacherTokens
from nemo_kd.errors import UserError, invalid, refuse
from nemo_kd.files.privacy import OWNER, allowed_mode
from nemo_kd.planning.devices import run_dtype
from nemo_kd.planning.plan import Plan, shared_tokens
from nemo_kd.served.server import Server

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """All that the ranks of a job on sequences read. Each is sent a copy."""

    config: RunConfig
    data: PreparedData
    student: ModelFiles
    vocab_size: int
    stop_tokens: tuple[int, ...]
    # Of these, at most one is set.
    teacher: ModelFiles | None
    recording: Recording | None
    server: Server | None
    several: Mapping[str, "Inputs"] = field(default_factory=dict)

    @property
    def by_teacher(self) -> Mapping[str, "Inputs"]:
        """As `RunConfig.by_teacher`."""
        return self.several or {"": self}


def prepare(plan: Plan, data: PreparedData, student: ModelFiles) -> Inputs:
    stops = stop_tokens(plan, data)

    def inputs_of(own: Plan, data: PreparedData) -> Inputs:
        return Inputs(
            config=own.config,
            data=data,
            student=student,
            vocab_size=own.vocab_size,
            stop_tokens=stops,
            teacher=teacher_files(own.teacher, own.config) if own.teacher else None,
            recording=own.recording,
            server=own.server,
            several={name: inputs_of(each, data.seen_by(name)) for name, each in own.several.items()},
        )

    return inputs_of(plan, data)


def teacher_files(model: Model, config: RunConfig) -> ModelFiles:
    return replace(files_for_ranks(model, config), fp8=config.teacher.real_quant_cfg)


def files_for_ranks(model: Model, config: RunConfig, *, with_weights: bool = True) -> ModelFiles:
    weights = backend_of(model.architecture).weights_for_ranks(model, config.cache) if with_weights else None
    return ModelFiles(model.architecture, weights, run_dtype(config))


def tokenize(
    plan: Plan, begun: Split | None = None, optional: Collection[str] = (), *, keeps_prompts: bool = False
) -> PreparedData:
    """`begun` is the split of stored work on this data. The `optional` keys need not have an effect on it."""
    config = plan.config
    return prepare_data(
        demo_text.with_demo_text(config.data, config.cache),
        teacher_tokenizer=plan.teacher_tokenizer,
        student_tokenizer=plan.student.tokenizer_dir,
        vocab_size=plan.vocab_size,
        cache_dir=config.cache,
        seed=config.seed,
        answer_room=config.on_policy.max_new_tokens if config.on_policy.fraction else int(keeps_prompts),
        teachers={name: _teacher_tokens(own, plan) for name, own in plan.by_teacher.items() if own.config.has_teacher},
        is_default_length=plan.has_default_length,
        optional=optional,
        begun=begun,
        score=config.score if config.score.function else None,
    )


def _teacher_tokens(plan: Plan, whole: Plan) -> TeacherTokens:
    teacher, keys = plan.teacher, plan.config.teacher
    has_learned = teacher and teacher.architecture.position_embedding_type == "learned_absolute"
    return TeacherTokens(
        config=keys,
        tokenizer_dir=plan.own_tokenizer,
        vocab_size=shared_tokens(teacher.tokenizer_dir, [teacher])
        if teacher and keys.cross_tokenizer
        else plan.vocab_size,
        positions=teacher.architecture.max_positions if teacher and has_learned else None,
        stop_tokens=tuple(teacher.stop_tokens) if teacher else (),
        student_stop_tokens=tuple(token for model in _in_our_tokens(whole) for token in model.stop_tokens),
    )


def checked_data(plan: Plan, data: PreparedData) -> PreparedData:
    """Raises what only the tokenized data can show to be wrong with a plan."""
    config = plan.config
    for name, own in plan.by_teacher.items():
        with naming_teacher(name):
            refuse(_own_sequence_problems(own, data.seen_by(name)))
        if own.server:
            own.server.prove_length(data.sides[name].longest_example if name in data.sides else config.data.seq_length)
    if config.data.val_path and not data.has_validation:
        raise UserError("The run has been training on every row of data.val_path. Validate on other rows.")
    if config.on_policy.fraction and config.on_policy.has_ordinary_steps and not data.has_answers:
        raise UserError(
            "data.path holds prompts alone, so the steps that are not on-policy would have nothing to train on. "
            "Set on_policy.fraction=1 and on_policy.start_step=1, or get answers with `nemo-kd generate`."
        )
    count = len(data.sequences)
    refuse(
        invalid("data.skip_sequences", number, f"is too high: the data's sequences end at {count - 1}. Remove it.")
        for number in config.data.skip_sequences
        if number >= count
    )
    return data


def _own_sequence_problems(plan: Plan, data: PreparedData) -> Iterator[str]:
    config, side, teacher = plan.config, data.teacher_side, plan.teacher.architecture if plan.teacher else None
    if side and (config.pairs.any or config.loss.layers):
        yield f"The column teacher_context {NO_PAIRS}"
    if not (side and teacher) or (length := config.data.seq_length + side.longest_prompt) <= teacher.max_positions:
        return
    text = (
        f"With its own prompts, the teacher may read {length:,} tokens of an example, and has only "
        f"{teacher.max_positions:,} positions. Lower data.seq_length, or shorten the prompts."
    )
    if side.positions and not side.translation:
        yield text
    elif side.longest_prompt:
        log.warning("%s", text)


def stop_tokens(plan: Plan, data: PreparedData | None = None) -> tuple[int, ...]:
    """What ends an answer. A base student and an instruct teacher stop on different tokens, so it takes both."""
    plans, sides = plan.by_teacher.values(), data.sides.values() if data else ()
    found: list[int | None] = [token for side in sides if side.translation for token in side.translation.stop_tokens]
    if data and all(own.config.teacher.cross_tokenizer for own in plans):
        return tuple(token for token in dict.fromkeys(found) if token is not None)
    models = _in_our_tokens(plan)
    served = plan.teacher_tokenizer if plan.servers else None
    folders = dict.fromkeys([*(model.tokenizer_dir for model in models), served])
    found += [
        *(data.stop_token_ids if data else ()),
        *(token for model in models for token in model.stop_tokens),
        *(load_tokenizer(folder, for_encoding=False).eos_token_id for folder in folders if folder),
        *(token for own in plans if own.recording for token in own.recording.stop_tokens or ()),
    ]
    return tuple(token for token in dict.fromkeys(found) if token is not None and token < plan.vocab_size)


def _in_our_tokens(plan: Plan) -> list[Model]:
    """The student, and the live teachers that share its vocabulary."""
    teachers = (own.teacher for own in plan.by_teacher.values() if not own.config.teacher.cross_tokenizer)
    return [plan.student, *filter(None, teachers)]


def text_mode(config: RunConfig, data: PreparedData, place: Path) -> int:
    """The most permissions for an output at `place` that holds the user's text or its tokens."""
    if config.has_system_prompt:
        return OWNER
    return allowed_mode(() if config.data.path == demo_text.NAME else data.files, place)
