"""The one description of a job, from its checks to its ranks."""

import logging
import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch

from nemo_kd import checkpoints
from nemo_kd.architecture import Architecture
from nemo_kd.architecture.costs import forward_flops, parameter_count
from nemo_kd.architecture.description import real_tokens
from nemo_kd.backends import backend_of
from nemo_kd.checkpoints import Model
from nemo_kd.config.prune import PruneConfig
from nemo_kd.config.schema import NOTHING_TO_CHOOSE_BY, RunConfig
from nemo_kd.data import PreparedData, count_tokens, prepare_data
from nemo_kd.data.batching.holdout import Split
from nemo_kd.data.recording import Recording
from nemo_kd.data.sources.demo_text import NAME as DEMO_TEXT
from nemo_kd.data.sources.demo_text import with_demo_text
from nemo_kd.data.teacher.preparing import TeacherTokens
from nemo_kd.data.tokenizer import load_tokenizer
from nemo_kd.errors import UserError, invalid, refuse
from nemo_kd.files.paths import user_path
from nemo_kd.files.privacy import EVERYONE, OWNER, allowed_mode
from nemo_kd.losses import Objective
from nemo_kd.planning.devices import run_dtype, uses_gpu
from nemo_kd.planning.lora_tokens import choose_tokens
from nemo_kd.planning.resume import check_same_student, continue_from
from nemo_kd.planning.shapes import own_sequence_problems
from nemo_kd.processes.children import Rank
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.ranks import Ranks
from nemo_kd.pruning import Pruned, pruned_student
from nemo_kd.report.sizes import Sizes
from nemo_kd.runs.folder import Progress, RunFolder

log = logging.getLogger(__name__)
Job = Literal["train", "evaluate", "record", "generate"]
_FOR_RANKS = (
    *("dtype", "vocab_size", "data", "student", "objective", "start", "stop_tokens", "mode"),
    *("student_weights", "built_student", "teacher", "teacher_weights", "lora_tokens"),
)
_WITH_TENSORS = ("student_source", "teacher_source", "first_student")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """A config that has passed its checks. Its inputs are tokenized, pruned and converted when first asked for."""

    job: Job
    config: RunConfig
    cuts: Sequence[PruneConfig]  # one, or those that meet `student.prune.parameters`
    student_source: Model  # before pruning; for `record` with no student, the teacher
    teacher_source: Model | None
    recording: Recording | None  # in the teacher's place
    saved: Progress = field(default_factory=Progress)  # of the run that this job resumes
    source_is_checkpoint: bool = False  # the run's own stands in for a `student_source` that is gone
    recorded_split: Split | None = None  # that of the recording that this job reads or completes
    has_default_length: bool = False
    inherited: tuple[str, ...] = ()  # keys that were another job's, and need not have an effect here

    def prepare(self, inputs: Sequence[str] = _FOR_RANKS) -> None:
        """Make these now. By default, they are all that ranks read, so that no rank has to make one."""
        for name in inputs:
            if name != "data" or self.job != "generate":  # which reads prompts, and cuts no sequences
                getattr(self, name)

    def __getstate__(self) -> dict[str, Any]:
        """What is sent to the ranks. They have no use for the index of a model's tensors, which can be large."""
        self.prepare()
        return {name: value for name, value in vars(self).items() if name not in _WITH_TENSORS}

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.out_dir or "")

    @property
    def teacher_tokenizer(self) -> Path | None:
        teacher = self.recording or self.teacher_source
        return teacher.tokenizer_dir if teacher else None

    @cached_property
    def teacher(self) -> Architecture | None:
        return self.teacher_source.architecture if self.teacher_source else None

    @cached_property
    def shapes(self) -> list[Architecture]:
        """The student's, after each of `cuts`."""
        return [cut.pruned_architecture(self.student_source.architecture) for cut in self.cuts]

    @cached_property
    def student(self) -> Architecture:
        """After pruning. Under a budget, asking for it runs the search, which a dry run leaves out."""
        is_searched = self.config.student.prune.parameters and (self.saved.step or not self.config.dry_run)
        return self.first_student.model.architecture if is_searched else self.shapes[0]

    @cached_property
    def objective(self) -> Objective:
        return self.config.objective(self.student.num_layers, self.teacher.num_layers if self.teacher else 0)

    @cached_property
    def dtype(self) -> torch.dtype:
        return run_dtype(self.config)

    def sizes(self, student: Architecture) -> Sizes:
        dtype = self.source_dtype or str(self.dtype).removeprefix("torch.")
        models = {"teacher": self.teacher, "student": student}
        length = self.config.data.seq_length
        return {
            role: {"parameters": parameter_count(arch), "flops": forward_flops(arch, length), "dtype": dtype}
            for role, arch in models.items()
            if arch
        }

    @property
    def source_dtype(self) -> str | None:
        """The type of the model that the student came from, which its export has by default."""
        source = self.teacher_source if self.config.student.from_scratch else self.student_source
        if self.saved.source_dtype or self.source_is_checkpoint or not source or source.dtype.itemsize < 2:
            return self.saved.source_dtype
        return str(source.dtype).removeprefix("torch.")

    @cached_property
    def mode(self) -> int:
        """The most permissions for those of the job's outputs that hold the user's text or its tokens."""
        config = self.config
        destination = {"train": config.out_dir, "record": config.teacher.logits}.get(self.job)
        return self._mode_at(user_path(destination)) if destination else OWNER

    @property
    def is_public(self) -> bool:
        """Whether its text may go into a log, which could lie anywhere."""
        return self._mode_at(Path("/")) == EVERYONE

    def _mode_at(self, place: Path) -> int:
        if self.config.teacher.system_prompt:
            return OWNER
        return allowed_mode(() if self.config.data.path == DEMO_TEXT else self.data.files, place)

    @cached_property
    def vocab_size(self) -> int:
        if self.recording:
            return self.recording.vocab_size
        folder = self.student_source.tokenizer_dir or self.teacher_tokenizer
        sharing = (self.student_source.architecture, None if self.config.teacher.cross_tokenizer else self.teacher)
        rows = (architecture.vocab_size for architecture in sharing if architecture)
        return real_tokens(count_tokens(folder) if folder else None, rows)

    @cached_property
    def data(self) -> PreparedData:
        config, saved = self.config, self.saved
        prepare = partial(
            prepare_data,
            with_demo_text(config.data, config.cache),
            teacher_tokenizer=self.teacher_tokenizer,
            student_tokenizer=self.student_source.tokenizer_dir,
            vocab_size=self.vocab_size,
            cache_dir=config.cache,
            seed=config.seed,
            answer_room=config.on_policy.max_new_tokens if config.on_policy.fraction else 0,
            teacher=self._reader(),
            is_default_length=self.has_default_length,
            optional=self.inherited,
        )
        stored = replace(Split(config.data.held_out_share), **saved.split) if saved.step else None
        data = prepare(begun=self.recorded_split or stored)
        if self.recording:
            self.recording.check_data(data)
        elif stored and saved.settings["data.path"] not in (data.training_fingerprint, data.fingerprint):
            data = prepare()  # this is other data, if the user accepts that
        refuse(own_sequence_problems(config, self.teacher, data.teacher_side))
        if config.data.val_path and not len(data.val):
            raise UserError("The run has been training on every row of data.val_path. Validate on other rows.")
        if config.on_policy.fraction and config.on_policy.has_ordinary_steps and not data.has_answers:
            raise UserError(
                "data.path holds prompts alone, so the steps that are not on-policy would have nothing to train on. "
                "Set on_policy.fraction=1 and on_policy.start_step=1, or get answers with `nemo-kd generate`."
            )
        if self.job == "train" and config.export.step == "best" and not len(data.val):
            raise UserError(config.invalid("export.step", NOTHING_TO_CHOOSE_BY))
        count = len(data.sequences)
        refuse(
            invalid("data.skip_sequences", number, f"is too high: the data's sequences end at {count - 1}. Remove it.")
            for number in config.data.skip_sequences
            if number >= count
        )
        return data

    def _reader(self) -> TeacherTokens | None:
        teacher, folder = self.teacher_source, self.teacher_tokenizer
        if not (teacher or self.recording):
            return None
        size, has_learned = self.vocab_size, self.teacher and self.teacher.position_embedding_type == "learned_absolute"
        if self.config.teacher.cross_tokenizer and self.teacher and folder:
            size = real_tokens(count_tokens(folder), [self.teacher.vocab_size])
        return TeacherTokens(
            config=self.config.teacher,
            vocab_size=size,
            positions=self.teacher.max_positions if self.teacher and has_learned else None,
            stop_tokens=tuple(teacher.stop_tokens) if teacher else (),
            student_stop_tokens=tuple(self.student_source.stop_tokens),
        )

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """What ends an answer. A base student and an instruct teacher stop on different tokens, so it takes both."""
        if self.config.teacher.cross_tokenizer:
            assert self.data.teacher_side and self.data.teacher_side.translation
            return self.data.teacher_side.translation.stop_tokens
        models = [model for model in (self.student_source, self.teacher_source) if model]
        folders = dict.fromkeys(model.tokenizer_dir for model in models if model.tokenizer_dir)
        ends = [load_tokenizer(folder, for_encoding=False).eos_token_id for folder in folders]
        of_template = () if self.job == "generate" else self.data.stop_token_ids  # its prompts bring their own
        recorded = self.recording and self.recording.stop_tokens
        found = [*of_template, *(token for model in models for token in model.stop_tokens), *ends, *(recorded or ())]
        return tuple(token for token in dict.fromkeys(found) if token is not None and token < self.vocab_size)

    @cached_property
    def lora_tokens(self) -> list[int]:
        """Those whose embedding and output rows train beside the adapters. A run keeps the ones that it began with."""
        if self.saved.step:
            return self.saved.settings.get("lora_tokens", [])
        return choose_tokens(self) if self.job == "train" and self.config.student.lora.rank else []

    @property
    def max_steps(self) -> int:
        trainer = self.config.trainer
        if not trainer.max_epochs:
            return trainer.max_steps or 0
        sequences = Fraction(str(trainer.max_epochs)) * len(self.data.train.by_id)
        return math.ceil(sequences / self.config.data.global_batch_size)

    @cached_property
    def start(self) -> Progress:
        """Where training starts. Raises if the settings have changed and the user has not accepted that."""
        return continue_from(self) if self.job == "train" else Progress()

    @cached_property
    def first_student(self) -> Pruned:
        """The student as this job finds it, and what pruning kept if this job prunes."""
        config = self.config
        if self.saved.step:
            checkpoint = self.folder.checkpoint(self.saved.step)
            student = checkpoints.open_model(checkpoint)
            check_same_student(self, student.architecture)
            checkpoints.check_pickles(checkpoint / "weights", with_modelopt_state=True)
            return Pruned(student, {})
        if not config.student.prune.requested:
            return Pruned(self.student_source, {})
        arguments = (self.student_source, self.cuts, self.data, config.cache)
        if uses_gpu(config):  # in a process of its own, as a CUDA context keeps its memory until its process ends
            log.info("Pruning on the first GPU.")
            logs = Path(tempfile.mkdtemp(prefix="nemo_kd_prune_"))
            Ranks(Placement.alone(1), logs, on_gpu=True).run(
                _prune_into_the_cache, *arguments, "cuda", on_message=log.info
            )
            shutil.rmtree(logs)  # after a failure, the message points to them
        return pruned_student(*arguments)

    @cached_property
    def built_student(self) -> Architecture:
        """`student`, once pruning has chosen which kinds of layer it keeps."""
        return self.first_student.model.architecture if self.job == "train" else self.student

    @cached_property
    def student_weights(self) -> Path | None:
        """A resumed student's weights come with the optimizer's state, but quantizers must be there before either."""
        if self.job == "record" or (self.saved.step and not checkpoints.is_quantized(self.first_student.model)):
            return None
        return self._weights_for_ranks(self.first_student.model)

    @cached_property
    def teacher_weights(self) -> Path | None:
        return self._weights_for_ranks(self.teacher_source) if self.teacher_source else None

    def _weights_for_ranks(self, model: Model) -> Path | None:
        return backend_of(model.architecture).weights_for_ranks(model, self.config.cache)


def _prune_into_the_cache(rank: Rank, *arguments: Any) -> None:
    class ToTheSupervisor(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            rank.report(record.getMessage())

    logging.getLogger("nemo_kd.pruning").setLevel(logging.INFO)
    logging.getLogger("nemo_kd.pruning").addHandler(ToTheSupervisor())
    pruned_student(*arguments)
