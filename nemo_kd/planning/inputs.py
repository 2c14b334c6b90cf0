"""The work between a plan and its ranks: tokenizing the data and converting the weights, each once, into the cache."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from nemo_kd.backends import ModelFiles, backend_of
from nemo_kd.checkpoints import Model
from nemo_kd.config.schema import NO_PAIRS, RunConfig
from nemo_kd.data import PreparedData, load_tokenizer, prepare_data
from nemo_kd.data.batching.holdout import Split
from nemo_kd.data.recording import Recording
from nemo_kd.data.sources import demo_text
from nemo_kd.data.teacher.preparing import TeacherTokens
from nemo_kd.errors import UserError, invalid, refuse
from nemo_kd.files.privacy import OWNER, allowed_mode
from nemo_kd.planning.devices import run_dtype
from nemo_kd.planning.plan import Plan, shared_tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """All that the ranks of a job on sequences read. Each is sent a copy."""

    config: RunConfig
    data: PreparedData
    student: ModelFiles
    teacher: ModelFiles | None
    recording: Recording | None
    vocab_size: int
    stop_tokens: tuple[int, ...]


def prepare(plan: Plan, data: PreparedData, student: ModelFiles) -> Inputs:
    return Inputs(
        config=plan.config,
        data=data,
        student=student,
        teacher=files_for_ranks(plan.teacher, plan.config) if plan.teacher else None,
        recording=plan.recording,
        vocab_size=plan.vocab_size,
        stop_tokens=stop_tokens(plan, data),
    )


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
        teacher=_teacher_tokens(plan) if plan.teacher or plan.recording else None,
        is_default_length=plan.has_default_length,
        optional=optional,
        begun=begun,
        score=config.score if config.score.function else None,
    )


def _teacher_tokens(plan: Plan) -> TeacherTokens:
    teacher, keys = plan.teacher, plan.config.teacher
    has_learned = teacher and teacher.architecture.position_embedding_type == "learned_absolute"
    return TeacherTokens(
        config=keys,
        vocab_size=shared_tokens(teacher.tokenizer_dir, [teacher])
        if teacher and keys.cross_tokenizer
        else plan.vocab_size,
        positions=teacher.architecture.max_positions if teacher and has_learned else None,
        stop_tokens=tuple(teacher.stop_tokens) if teacher else (),
        student_stop_tokens=tuple(plan.student.stop_tokens),
    )


def checked_data(plan: Plan, data: PreparedData) -> PreparedData:
    """Raises what only the tokenized data can show to be wrong with a plan."""
    config = plan.config
    refuse(_own_sequence_problems(plan, data))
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
    if data and data.teacher_side and data.teacher_side.translation:
        return data.teacher_side.translation.stop_tokens
    models = [model for model in (plan.student, plan.teacher) if model]
    folders = dict.fromkeys(model.tokenizer_dir for model in models if model.tokenizer_dir)
    found = [
        *(data.stop_token_ids if data else ()),
        *(token for model in models for token in model.stop_tokens),
        *(load_tokenizer(folder, for_encoding=False).eos_token_id for folder in folders),
        *((plan.recording and plan.recording.stop_tokens) or ()),
    ]
    return tuple(token for token in dict.fromkeys(found) if token is not None and token < plan.vocab_size)


def text_mode(config: RunConfig, data: PreparedData, place: Path) -> int:
    """The most permissions for an output at `place` that holds the user's text or its tokens."""
    if config.teacher.system_prompt:
        return OWNER
    return allowed_mode(() if config.data.path == demo_text.NAME else data.files, place)
