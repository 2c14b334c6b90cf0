"""The `student.*` and `record.*` keys."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from nemo_kd.config.keys import Section, Size, Trait, UsedBy
from nemo_kd.config.prune import PruneConfig
from nemo_kd.errors import Problem, unused

Target = Literal["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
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
