"""The `data.*` keys."""

from pydantic import Field, PositiveInt

from nemo_kd.config.section import Section


class DataConfig(Section):
    path: str | list[str | float] | None = None
    """The training data."""
    val_path: str | list[str | float] | None = None
    """The validation data. Without it, `val_fraction` of the training data is held out."""
    val_fraction: float = Field(0.01, ge=0, lt=1)
    """The share held out for validation; 0 for none."""
    val_max_tokens: PositiveInt = 2_000_000
    """The most tokens that one validation reads."""
    tokenizer: str | None = None
    """`teacher`, `student` or a path. Default: the teacher's for chat data, else the student's."""
    seq_length: PositiveInt = 2048
    """Tokens in a sequence."""
    micro_batch_size: PositiveInt = 1
    """Sequences in one forward pass on one rank."""
    global_batch_size: PositiveInt = 32
    """Sequences in one optimizer step."""
