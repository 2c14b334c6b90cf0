"""The `teacher.*`, `student.*` and `record.*` keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from nemo_kd.config.keys import Section, Size, Trait, UsedBy
from nemo_kd.config.prune import PruneConfig
from nemo_kd.errors import Problem, unused

Target = Literal["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
Fp8Format = Literal["fp8_real_quant", "fp8_blockwise_real_quant"]
TARGETS: tuple[Target, ...] = get_args(Target)
ATTENTION_TARGETS = TARGETS[:2]


class LoraConfig(Section):
    rank: Size | None = None
    """Train only LoRA adapters, of this rank. Default: all the weights train."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by `alpha / rank`. Default: the rank."""
    targets: list[Target] | None = Field(default=None, min_length=1)
    """The linear layers to adapt. Default: all four, or in a mixture of experts the first two."""
    tokens: list[int | str] | None = None
    """Tokens, by text or id, whose embedding and output rows train too. Default: those that the student is new to."""

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        return [str(name).strip().lower() for name in names] if isinstance(names, list) else value

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0

    def targets_in(self, *, has_experts: bool) -> tuple[Target, ...]:
        wanted = self.targets or (ATTENTION_TARGETS if has_experts else TARGETS)
        return tuple(target for target in TARGETS if target in wanted)

    def problems(self) -> Iterator[Problem]:
        for name in ("alpha", "targets", "tokens"):
            if getattr(self, name) is not None and not self.rank:
                yield unused(f"student.lora.{name}", "without student.lora.rank. Set that, or remove this.")


@dataclass(frozen=True)
class Chooses:
    """On a key that names a teacher: the module of `distillation.teachers` whose `make` makes it."""

    module: str


class TeacherConfig(Section):
    path: Annotated[str | None, Trait.MODEL, Trait.HUB_INPUT, UsedBy.TRAIN_AND_RECORD, Chooses("live")] = None
    """A Hugging Face id, or a checkpoint in any format."""
    tokenizer: Annotated[str | None, Trait.HUB_INPUT, Trait.BY_RESULT, UsedBy.ALL_BUT_GENERATE] = None
    """A tokenizer, if the checkpoint has none."""
    backend: Annotated[Literal["auto", "megatron", "transformers"], Trait.MAY_CHANGE] = "auto"
    """What runs the teacher. `auto` takes Megatron-Core if a native family computes the model, else `transformers`."""
    shards: Annotated[Size | None, Trait.MAY_CHANGE, UsedBy.ALL] = None
    """Ranks that share one copy of a teacher that `transformers` runs. Default: a node's, or in `generate` 1."""
    system_prompt: Annotated[str | None, Trait.INHERITED] = None
    """Context distillation: text before each example that only the teacher sees, like a row's `teacher_context`."""
    cross_tokenizer: Annotated[bool, Trait.INHERITED, UsedBy.ALL_BUT_GENERATE] = False
    """Allow a teacher with another tokenizer. Each model then reads the data in its own tokens and chat template."""
    seq_length: Annotated[Size | None, Trait.INHERITED, UsedBy.ALL_BUT_GENERATE] = None
    """Across tokenizers, the most tokens in its sequence. Default: twice `data.seq_length`, plus its own prompts."""
    logits: Annotated[str | None, Trait.MODEL, Trait.OUTPUT, UsedBy.TRAIN_AND_RECORD, Chooses("recorded")] = None
    """The folder that `record` fills with the teacher's logits. `train` reads them, and loads no teacher."""
    real_quant_cfg: Annotated[Fp8Format | None, UsedBy.TRAIN_AND_RECORD] = None
    """Refused: Megatron-Core's FP8 layers load only compressed weights, which no format here has."""

    @property
    def chosen(self) -> dict[str, str]:
        """The module for each such key that is set. The last teaches, so a recording stands in for its model."""
        fields = ((name, field) for name, field in type(self).model_fields.items() if getattr(self, name))
        return {name: each.module for name, field in fields for each in field.metadata if isinstance(each, Chooses)}

    @property
    def reads_own_tokens(self) -> bool:
        """By these keys alone. The data's `teacher_context` has the same result."""
        return bool(self.system_prompt or self.cross_tokenizer)

    def problems(self) -> Iterator[Problem]:
        if self.system_prompt is not None and not self.system_prompt.strip():
            yield unused("teacher.system_prompt", "as it is empty. Write the text, or remove the key.")
        elif self.system_prompt and not (self.path or self.logits):
            yield unused("teacher.system_prompt", "without a teacher. Remove it.")
        if self.cross_tokenizer and self.logits:
            yield unused("teacher.cross_tokenizer", "with teacher.logits, which holds one vocabulary. Remove one.")
        elif self.cross_tokenizer and not self.path:
            yield unused("teacher.cross_tokenizer", "without teacher.path. Remove it.")
        if self.seq_length and not self.cross_tokenizer:
            yield unused("teacher.seq_length", "without teacher.cross_tokenizer=true. Remove it.")
        if self.real_quant_cfg:
            yield self.invalid(
                "teacher.real_quant_cfg",
                "needs Transformer Engine's layers and a teacher that is "
                "compressed to FP8 already, which teacher.path can't read. Remove it. To save the teacher's memory, "
                "raise parallel.tp or parallel.pp, or record its logits first.",
            )


class StudentConfig(Section):
    path: Annotated[str | None, Trait.MODEL, Trait.HUB_INPUT, UsedBy.TRAIN_AND_RECORD] = None
    """The starting weights. Default: cut from the teacher by `student.prune.*`."""
    tokenizer: Annotated[str | None, Trait.HUB_INPUT, Trait.BY_RESULT, UsedBy.ALL] = None
    """A tokenizer, if the checkpoint has none."""
    backend: Annotated[Literal["auto", "megatron", "transformers"], Trait.BY_RESULT] = "auto"
    """What runs the student, chosen as for the teacher."""
    prune: PruneConfig = PruneConfig()
    lora: LoraConfig = LoraConfig()
    architecture: Annotated[dict[str, Any], Trait.MODEL, Trait.BY_RESULT] = Field(default_factory=dict)
    """Start from random weights, with these settings as `describe` names them. The rest are the teacher's."""
    architecture_file: Annotated[str | None, Trait.MODEL, Trait.INPUT, Trait.BY_RESULT] = None
    """The same, from a `model_config.yaml`."""
    quantize: Annotated[str | None, Trait.PUBLIC] = None
    """Quantization-aware training (QAT): `int8`, `int4`, `fp8`, or a ModelOpt config's name."""
    calibration_sequences: PositiveInt = 32
    """Training sequences for `student.quantize` to calibrate on."""
    router_loss_weight: NonNegativeFloat | None = None
    """For a mixture of experts, the weight of each layer's load-balancing loss. Default: 0.01."""
    hidden_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout after the embedding, each attention and each MLP."""
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on attention weights."""

    @property
    def router_weight(self) -> float:
        return 0.01 if self.router_loss_weight is None else self.router_loss_weight

    @property
    def from_scratch(self) -> bool:
        return bool(self.architecture or self.architecture_file)

    def problems(self) -> Iterator[Problem]:
        if self.from_scratch and (self.path or self.prune.requested):
            yield unused("student.architecture", "beside student.path or student.prune.*. Keep one of them.")
        if self.lora.rank and self.from_scratch:
            yield self.lora.invalid(
                "student.lora.rank", "would leave student.architecture's random weights frozen. Remove it."
            )
        if self.lora.rank and self.quantize:
            yield self.lora.invalid(
                "student.lora.rank", "can't be used with student.quantize. Quantize in a later run."
            )
        if self.tokenizer and not self.path and not self.from_scratch:
            yield unused("student.tokenizer", "without student.path. Use teacher.tokenizer.")
        if not self.quantize and self.calibration_sequences != StudentConfig().calibration_sequences:
            yield unused("student.calibration_sequences", "without student.quantize. Remove it.")


class RecordConfig(Section):
    kind: Literal["top_k", "sampled"] = "sampled"
    """What `record` keeps: sampled logits, or the top-k and the remaining mass."""
    k: PositiveInt = 50
    """Samples or entries for each token."""
    shard_size: PositiveInt = 256
    """Sequences in each file. A recording resumes after its last whole file."""
