"""The keys of a run. The models, `data`, `optim` and the objective have files of their own."""

import functools
import glob
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_kd.config.data import DataConfig, plain_name
from nemo_kd.config.keys import RankCount, Section, Size, Trait, UsedBy, also_spelled, has_trait, keys_with
from nemo_kd.config.models import RecordConfig, StudentConfig
from nemo_kd.config.objective import LossConfig, ObjectiveConfig
from nemo_kd.config.score import ScoreConfig
from nemo_kd.config.teachers import NamedTeacherConfig, TeacherConfig, of_teacher
from nemo_kd.config.training import ExportConfig, OnPolicyConfig, OptimConfig
from nemo_kd.errors import Problem, missing, unused
from nemo_kd.files.cache import default_cache_dir
from nemo_kd.files.paths import user_path

NO_PAIRS = "gives the teacher a sequence of its own, so pairs and loss.layers can't be used. Remove those keys."
ROLES = ("teacher", "student", "none")
_AS_IN_LIGHTNING = also_spelled({"32": "fp32", "32-true": "fp32", "bf16-mixed": "bf16"})


def _absolute(key: str, name: str) -> str:
    """An input that names nothing on disk, like a Hugging Face id or a weight, stays as it is."""
    if has_trait(RunConfig, key, Trait.OUTPUT):
        return str(user_path(name).absolute())
    is_keyword = has_trait(RunConfig, key, Trait.OR_ROLE) and name in ROLES
    if is_keyword or "{%" in name or "{{" in name:
        return name
    path = os.path.expanduser(name)  # noqa: PTH111
    on_disk = os.path.lexists(path) or os.path.lexists(f"{path}.idx") or next(glob.iglob(path, recursive=True), None)  # noqa: PTH207
    return str(Path(path).absolute()) if on_disk else name


class ParallelConfig(Section):
    tp: RankCount = 1
    """Tensor-parallel ranks."""
    pp: RankCount = 1
    """Pipeline stages. Neither model's depth needs to divide by it."""
    vpp: RankCount | None = None
    """Virtual (interleaved) stages on each rank. Default: 1."""
    cp: RankCount = 1
    """Context-parallel ranks."""
    ep: RankCount = 1
    """Expert-parallel ranks, taken from the data- and context-parallel ones."""
    sp: bool = False
    """Sequence parallelism, over the `tp` ranks."""
    recompute: Annotated[Literal["none", "selective", "full"], UsedBy.TRAIN] = "none"
    """Activation checkpointing of the student's attention and MLPs (`selective`), or whole layers (`full`)."""
    overlap_grad_reduce: Annotated[bool, UsedBy.TRAIN] = True
    """Overlap the data-parallel gradient reduction with the backward pass."""
    overlap_param_gather: Annotated[bool, UsedBy.TRAIN] = True
    """Overlap gathering the updated weights with the next forward pass."""
    bucket_size: Annotated[PositiveInt | None, UsedBy.TRAIN] = None
    """Parameters in each overlapped transfer. Default: Megatron's 40 million."""

    @property
    def ranks_per_replica(self) -> int:
        return self.tp * self.pp * self.cp

    @property
    def fewest_ranks(self) -> int:
        return self.tp * self.pp * math.lcm(self.cp, self.ep)

    @property
    def sequence_parts(self) -> int:
        """What a sequence's length must divide by."""
        return (2 * self.cp if self.cp > 1 else 1) * (self.tp if self.sp else 1)

    @property
    def interleaved(self) -> bool:
        return (self.vpp or 1) > 1

    def problems(self) -> Iterator[Problem]:
        if self.sp and self.tp == 1:
            yield Problem(
                "parallel.sp", "unused", "parallel.sp=true needs parallel.tp above 1. Raise that, or remove this."
            )
        if self.interleaved and self.pp == 1:
            yield self.unused("parallel.vpp", "needs parallel.pp above 1. Raise that, or remove this.")
        if self.bucket_size and not self.overlap_grad_reduce:
            yield self.unused("parallel.bucket_size", "needs parallel.overlap_grad_reduce=true.")


class TrainerConfig(Section):
    max_steps: Annotated[PositiveInt | None, Trait.MAY_CHANGE, UsedBy.TRAIN] = None
    """Optimizer steps in the whole run."""
    max_epochs: Annotated[float | None, Trait.MAY_CHANGE, UsedBy.TRAIN] = Field(default=None, gt=0, le=10**6)
    """In place of `max_steps`: passes over the training data, rounded up to a whole step."""
    devices: Annotated[RankCount | None, Trait.MAY_CHANGE] = None
    """Ranks on each node. Default: what torchrun or srun started, else the fewest that the layout needs."""
    num_nodes: Annotated[Size | None, Trait.MAY_CHANGE] = None
    """Nodes. Default: what torchrun or srun started, else 1."""
    accelerator: Annotated[Literal["auto", "gpu", "cpu"], Trait.MAY_CHANGE] = "auto"
    """`auto` takes GPUs if there are any."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], _AS_IN_LIGHTNING] = "auto"
    """`bf16` keeps fp32 master weights. `auto` takes it on a GPU that has it, and `fp32` elsewhere."""
    local_layers: Annotated[bool, Trait.MAY_CHANGE] = False
    """Use torch's layers even where Transformer Engine is installed."""
    device_memory_gb: Annotated[PositiveFloat | None, Trait.MAY_CHANGE, UsedBy.TRAIN_AND_RECORD] = None
    """Plan for GPUs of this size, and warn if a rank would need more."""
    timeout_minutes: Annotated[PositiveFloat, Trait.MAY_CHANGE] = 30.0
    """End the job if a rank makes no progress for this long, in loading or saving too."""
    val_check_interval: Annotated[PositiveInt | None, Trait.MAY_CHANGE, UsedBy.TRAIN] = None
    """Steps between validations. A run also begins and ends with one. Default: an eighth of the run, from 5 to 250."""
    patience: Annotated[PositiveInt | None, Trait.MAY_CHANGE, UsedBy.TRAIN] = None
    """Finish after this many validations with no new best `val_score`, or without one, `val_kl` or `val_lm`."""

    def steps_between_validations(self, max_steps: int) -> int:
        return self.val_check_interval or min(math.ceil(max_steps / min(max(max_steps // 5, 1), 8)), 250)


class CheckpointConfig(Section):
    every_n_steps: PositiveInt | None = None
    """Save at multiples of this step. A run always saves when it ends or stops."""
    every_minutes: PositiveFloat | None = 30.0
    """Save when this long has passed since the last save."""
    keep: PositiveInt = 2
    """The newest checkpoints to keep."""
    keep_every: PositiveInt | None = None
    """Also save and keep each multiple of this step."""
    async_save: bool = False
    """Write in the background. A save still finishes before the next starts."""
    margin_seconds: NonNegativeFloat | None = None
    """Stop this long before Slurm's time limit. Default: a tenth of the limit, at most 300."""


class ResumeConfig(Section):
    allow_changes: bool = False
    """Resume though the teacher, data, objective, optimizer or seed has changed."""


class LogConfig(Section):
    tensorboard: bool = True
    """Write the metrics to `out_dir/tensorboard` too."""
    wandb_project: str | None = None
    """Send the metrics to this Weights & Biases project too."""
    samples: NonNegativeInt = 4
    """Held-out prompts that the student answers at each validation, for `samples.jsonl` and the report."""


class RunConfig(ObjectiveConfig):
    teacher: Annotated[TeacherConfig, UsedBy.ALL] = TeacherConfig()
    teachers: Annotated[dict[str, NamedTeacherConfig], Trait.MODEL, UsedBy.ALL_BUT_GENERATE] = Field(
        default_factory=dict
    )
    """Several teachers, each with the keys of `teacher.*` and `data`, as in `teachers.math.path`."""
    student: StudentConfig = StudentConfig()
    data: Annotated[DataConfig, UsedBy.ALL] = DataConfig()
    distill_file: Annotated[str | None, Trait.MAY_CHANGE, UsedBy.TRAIN_AND_RECORD] = None
    """A NeMo, ModelOpt or Megatron-Bridge distillation YAML, resolved into `loss`, `pairs` and `balancer`."""
    on_policy: Annotated[OnPolicyConfig, UsedBy.TRAIN_AND_RECORD] = OnPolicyConfig()
    score: Annotated[ScoreConfig, Trait.MAY_CHANGE, UsedBy.TRAIN_AND_EVALUATE] = ScoreConfig()
    record: Annotated[RecordConfig, Trait.BY_RESULT, UsedBy.TRAIN_AND_RECORD] = RecordConfig()
    parallel: Annotated[ParallelConfig, Trait.MAY_CHANGE, UsedBy.ALL] = ParallelConfig()
    trainer: Annotated[TrainerConfig, UsedBy.ALL] = TrainerConfig()
    optim: OptimConfig = OptimConfig()
    checkpoint: Annotated[CheckpointConfig, Trait.MAY_CHANGE] = CheckpointConfig()
    resume: Annotated[ResumeConfig, Trait.MAY_CHANGE, UsedBy.TRAIN_AND_RECORD] = ResumeConfig()
    log: Annotated[LogConfig, Trait.MAY_CHANGE] = LogConfig()
    export: Annotated[ExportConfig, Trait.MAY_CHANGE] = ExportConfig()
    cache_dir: Annotated[str | None, Trait.OUTPUT, Trait.MAY_CHANGE, UsedBy.ALL] = None
    """Converted weights and tokenized data. Default: `$NEMO_KD_CACHE`, else the user's cache folder."""
    out_dir: Annotated[str | None, Trait.OUTPUT, Trait.MAY_CHANGE] = None
    """The run's folder. The same command resumes from it."""
    seed: Annotated[int, Trait.SAMPLING, UsedBy.ALL] = Field(default=1234, ge=0, lt=2**31)
    """Seeds the data order, dropout, and the initial projections and adapters."""
    dry_run: Annotated[bool, Trait.MAY_CHANGE, UsedBy.TRAIN_AND_RECORD] = False
    """Check everything, show the data and the memory plan, and train nothing."""

    @property
    def cache(self) -> Path:
        return (user_path(self.cache_dir) if self.cache_dir else default_cache_dir()).absolute()

    @property
    def by_teacher(self) -> dict[str, "RunConfig"]:
        """For each of `teachers`, the run with that one as its `teacher`. Without any, this run under the name ""."""
        named = sorted(self.teachers.items())
        return {name: self.model_copy(update={"teacher": keys, "teachers": {}}) for name, keys in named} or {"": self}

    @property
    def has_teacher(self) -> bool:
        return bool(self.teachers or self.teacher.chosen)

    @property
    def has_system_prompt(self) -> bool:
        return any(each.teacher.system_prompt for each in self.by_teacher.values())

    @property
    def served_k(self) -> int:
        """The entries that a server is asked for."""
        recorded = self.teacher.logits and self.record.k != RecordConfig().k and self.record.k
        return self.teacher.top_k or self.loss.top_k or recorded or 20  # which is vLLM's default limit

    @property
    def longest_scored_answer(self) -> int:
        return self.score.max_new_tokens or self.on_policy.max_new_tokens

    def with_paths(self, change: Callable[[str, str], str]) -> "RunConfig":
        """A copy in which `change(key, text)` replaces each text that may name a file."""
        values = self.model_dump(by_alias=True)
        for key in keys_with(type(self), Trait.INPUT | Trait.HUB_INPUT | Trait.OUTPUT, values):
            *sections, name = key.split(".")
            owner = functools.reduce(dict.__getitem__, sections, values)
            items = owner[name] if isinstance(owner[name], list) else [owner[name]]
            items = [change(key, item) if isinstance(item, str) and item else item for item in items]
            owner[name] = items if isinstance(owner[name], list) else items[0]
        return self.model_validate(values)

    def with_data(self, **changes: Any) -> "RunConfig":
        return self.model_copy(update={"data": self.data.model_copy(update=changes)})

    def with_absolute_paths(self) -> "RunConfig":
        """The same run, from any working folder."""
        return self.with_paths(_absolute)

    def paths(self) -> list[tuple[str, str]]:
        found: list[tuple[str, str]] = []

        def note(key: str, path: str) -> str:
            found.append((key, path))
            return path

        self.with_paths(note)
        return found

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        teacher, student = self.teacher, self.student
        if not self.has_teacher:
            if self.balancer.alpha != 0:
                yield missing("teacher.path", "Name the teacher, or train without one with balancer.alpha=0.")
            elif self.loss != LossConfig():
                yield unused("loss.*", "without a teacher. Remove those keys.")
        if self.record != RecordConfig() and not any(each.teacher.logits for each in self.by_teacher.values()):
            yield unused("record.*", "without teacher.logits. Name a folder for the recording.")
        yield from self._problems_of_several() if self.teachers else self._teacher_problems()
        if not student.path and not student.from_scratch and not (student.prune.requested and teacher.path):
            yield missing("student.path", "Name one, or make one with student.prune.* or student.architecture.*.")
        if not self.data.path:
            yield missing("data.path", "Name the training data.")
        yield from self.length_problems()

    def _teacher_problems(self) -> Iterator[Problem]:
        teacher, loss = self.teacher, self.loss
        for name in teacher.chosen.keys() - {"path"} if self.pairs.any or loss.layers else ():
            yield self.invalid(f"teacher.{name}", "holds no hidden states, which pairs and loss.layers need.")
        if teacher.reads_own_tokens and (self.pairs.any or loss.layers):
            key = "teacher.cross_tokenizer" if teacher.cross_tokenizer else "teacher.system_prompt"
            yield Problem(key, "invalid", f"{key} {NO_PAIRS}")
        if teacher.logits and self.on_policy.fraction:
            reason = "needs a teacher that can read the student's answers, and teacher.logits holds only the data's."
            yield self.invalid("on_policy.fraction", f"{reason} Use teacher.path alone.")
        if teacher.url and loss.temperature != 1:
            yield self.invalid("loss.temperature", "needs more than the top entries that teacher.url gives. Use 1.")
        if teacher.url and (loss.top_p or 1) < 1:
            yield self.invalid("loss.top_p", "needs more than the top entries that teacher.url gives. Remove it.")
        if teacher.url and loss.top_k not in (None, self.served_k):
            yield self.invalid("loss.top_k", f"differs from teacher.top_k={teacher.top_k}. Remove one.")

    def _problems_of_several(self) -> Iterator[Problem]:
        if self.teacher != TeacherConfig():
            yield unused("teacher.*", "beside teachers.*. Give those keys to each teacher, as teachers.NAME.KEY.")
        if self.pairs.any or self.loss.layers:
            yield Problem("teachers", "invalid", "pairs and loss.layers need a single teacher. Remove those keys.")
            return
        spelled = [plain_name(name) for name in self.teachers]
        for name, own in self.by_teacher.items():
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or spelled.count(plain_name(name)) > 1:
                text = f"teachers.{name} needs a name of letters, digits, - and _, which differs in more than its case."
                yield Problem("teachers", "invalid", text)
            if not own.teacher.chosen:
                yield missing(f"teachers.{name}.path", "Name the teacher's model, its url or its logits.")
            yield from (of_teacher(name, each) for each in (*own.teacher.problems(), *own._teacher_problems()))

    def length_problems(self) -> Iterator[Problem]:
        if (self.data.length or 0) % (parts := self.parallel.sequence_parts):
            yield self.invalid("data.seq_length", f"must divide by {parts}, for parallel.cp and parallel.sp.")

    def training_problems(self) -> Iterator[Problem]:
        """What `train` needs beyond `prepare`."""
        if not self.trainer.max_steps and not self.trainer.max_epochs:
            yield missing("trainer.max_steps", "Say how many steps to train for, or set trainer.max_epochs.")
        if self.trainer.max_steps and self.trainer.max_epochs:
            reason = f"takes the place of trainer.max_steps={self.trainer.max_steps}. Set one of them to null."
            yield self.invalid("trainer.max_epochs", reason)
        if not self.data.val_path and not self.data.val_fraction:
            yield from self.needs_of_validation()
        if not self.out_dir:
            yield missing("out_dir", "Name a folder for the run.")
        yield from self._on_policy_problems()

    def needs_of_validation(self) -> Iterator[Problem]:
        """What is wrong with a run that has no validation data."""
        keys = {
            "export.step": self.export.step == "best",
            "trainer.patience": self.trainer.patience,
            "score.function": self.score.function,
        }
        reason = "needs validation data. Set data.val_path, or raise data.val_fraction."
        return (self.invalid(key, reason) for key, is_set in keys.items() if is_set)

    def _on_policy_problems(self) -> Iterator[Problem]:
        on_policy = self.on_policy
        if not on_policy.fraction:
            if self.log.samples or on_policy == OnPolicyConfig():
                return
            if not self.score.function:
                yield unused("on_policy.*", "without on_policy.fraction or log.samples. Remove those keys.")
            elif self.score.max_new_tokens and on_policy.max_new_tokens != OnPolicyConfig().max_new_tokens:
                yield unused("on_policy.max_new_tokens", "beside score.max_new_tokens and log.samples=0. Remove it.")
            return
        if not self.has_teacher:
            yield missing("teacher.path", "On-policy steps need a teacher to judge the student's answers.")
        if not on_policy.has_ordinary_steps and self.balancer.build().uses_labels:
            key = "balancer=matched" if self.balancer.name == "matched" else "balancer.alpha"
            yield unused(key, "when every step is on-policy, as those have no language-model loss. Remove it.")
