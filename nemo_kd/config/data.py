"""The `data.*` keys."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from nemo_kd.config.keys import ONE_OR_MORE, Section, Size, Trait, UsedBy, flattened
from nemo_kd.errors import Problem, UserError, unused

Paths = str | list[str | float]
Reasoning = Literal["auto", "inline", "drop", "as_given"]
Vital = Literal["reasoning", "system", "prompt", "answer", "tools", "media", "marks", "length"]
UNDECIDED = "undecided"
"""In the place of a `Vital`: a single such row stops a run, until a key says what the row means."""
RESERVED_SETTINGS = {
    *("messages", "conversations", "tools", "documents", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}
"""What a template is given by other means than `chat_template_kwargs`."""
_VAL_FRACTION = 0.01
USUAL_LENGTH = 2048
_READS_ROWS = Trait.BY_RESULT | Trait.INHERITED | Trait.FOR_ROWS


class DataConfig(Section):
    path: Annotated[Paths | None, Trait.INPUT, UsedBy.TRAIN_AND_RECORD] = None
    """The training data: a file, folder, glob, dataset name or `.bin`/`.idx` prefix; a list; or `[0.7, a, 0.3, b]`."""
    val_path: Annotated[Paths | None, Trait.INPUT, Trait.MAY_CHANGE, UsedBy.TRAIN_AND_RECORD] = None
    """The validation data. Default: `data.val_fraction` of the training data."""
    val_fraction: Annotated[float, Trait.MAY_CHANGE, UsedBy.TRAIN_AND_RECORD] = Field(default=_VAL_FRACTION, ge=0, lt=1)
    """The share held out for validation; 0 for none."""
    val_max_tokens: Annotated[PositiveInt, Trait.MAY_CHANGE, Trait.INHERITED, UsedBy.ALL_BUT_GENERATE] = 2_000_000
    """The most tokens that one validation reads."""
    tokenizer: Annotated[str | None, Trait.HUB_INPUT, Trait.OR_ROLE, Trait.BY_RESULT] = None
    """`teacher`, `student` or a path. Default: the teacher's for chat data, else the student's."""
    chat_template: Annotated[str | None, Trait.HUB_INPUT, Trait.OR_ROLE, Trait.BY_RESULT] = None
    """A Jinja file or text, `teacher`, `student`, a tokenizer's path, or `none`. Default: the tokenizer's own."""
    chat_template_kwargs: Annotated[dict[str, Any], Trait.BY_RESULT, Trait.INHERITED] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`. A row's column of this name overrides them."""
    reasoning: Annotated[Reasoning, _READS_ROWS] = "auto"
    """`auto` puts reasoning where the template shows it. Also `inline` (in the answer), `drop` and `as_given`."""
    split_turns: Annotated[bool, Trait.BY_RESULT, Trait.INHERITED, UsedBy.ALL_BUT_GENERATE] = False
    """Train each answer after the history that the model would see then, so that every turn keeps its reasoning."""
    accept_lost: Annotated[list[Vital], ONE_OR_MORE, _READS_ROWS] = Field(default_factory=list)
    """Go on though many rows lose `reasoning`, `system`, `prompt`, `answer`, `tools`, `media`, `marks` or `length`."""
    rename: Annotated[dict[str, str | None], _READS_ROWS] = Field(default_factory=dict)
    """New names for columns and turns' fields, as in `data.rename.passage=context`. `null` leaves one out."""
    text_column: Annotated[str | None, _READS_ROWS] = None
    """The column of plain text. Default: detected."""
    messages_column: Annotated[str | None, _READS_ROWS] = None
    """The column of conversations. Here and in the keys beside it, `body.messages` is nested. Default: detected."""
    prompt_column: Annotated[str | None, _READS_ROWS] = None
    """The column of prompts. Without `completion_column`, each row is a prompt alone. Default: detected."""
    completion_column: Annotated[str | None, _READS_ROWS] = None
    """The column of answers, with `prompt_column`. Default: detected."""
    pack: Annotated[bool, Trait.BY_RESULT, Trait.INHERITED, UsedBy.ALL_BUT_GENERATE] = False
    """Sequence packing, with no attention between examples."""
    skip_sequences: Annotated[list[NonNegativeInt], Trait.MAY_CHANGE, UsedBy.ALL_BUT_GENERATE] = Field(
        default_factory=list
    )
    """Sequences to leave out, by the numbers that a run reports with a non-finite loss."""
    length: Annotated[Size | None, Trait.INHERITED] = Field(default=None, alias="seq_length")
    """Tokens in a sequence. Default: 2048, or the models' positions if they have fewer."""
    micro_batch_size: Annotated[Size, Trait.MAY_CHANGE, UsedBy.ALL_BUT_GENERATE] = 1
    """Sequences in one forward pass on one rank."""
    global_batch_size: Annotated[Size, UsedBy.TRAIN] = 32
    """Sequences in one optimizer step."""

    _reads_as_0_1: bool = False

    @field_validator("rename", mode="before")
    @classmethod
    def _by_dotted_paths(cls, value: Any) -> Any:
        return flattened(value) if isinstance(value, dict) else value

    def problems(self) -> Iterator[Problem]:
        for key, paths in self.named_paths().items():
            try:
                weighted_paths(key, paths)
            except UserError as error:
                yield from error.problems
        if self.val_path is not None and self.val_fraction not in (0, _VAL_FRACTION):
            yield self.unused("data.val_fraction", "has no effect beside data.val_path. Set it to 0.")
        for name in sorted(self.chat_template_kwargs.keys() & RESERVED_SETTINGS):
            yield unused(f"data.chat_template_kwargs.{name}", "as the rows decide that. Remove it.")
        if self.prompt_column is None and self.completion_column is not None:
            yield Problem("data.prompt_column", "invalid", "data.completion_column needs data.prompt_column. Set it.")

    @property
    def seq_length(self) -> int:
        """A job's plan fills in the default, from its models."""
        return self.length or USUAL_LENGTH

    @property
    def held_out_share(self) -> float:
        return self.val_fraction if self.val_path is None else 0

    def accepting_all_losses(self) -> "DataConfig":
        return self.model_copy(update={"accept_lost": [*get_args(Vital), UNDECIDED]})

    def as_in_0_1(self) -> "DataConfig":
        """What release 0.1.0 began belongs to the tokens that it made of the rows."""
        copy = self.model_copy()
        copy._reads_as_0_1 = True
        return copy

    @property
    def reads_as_0_1(self) -> bool:
        return self._reads_as_0_1

    @property
    def accepted_losses(self) -> list[str]:
        return [*self.accept_lost, *["reasoning"] * (self.reasoning == "drop")]

    def named_paths(self) -> dict[str, Paths]:
        """The keys that name data and are set, with their values."""
        keys = {"data.path": self.path, "data.val_path": self.val_path}
        return {key: paths for key, paths in keys.items() if paths is not None}


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """The name of a column or a field, as it is compared: `System Prompt` is `system_prompt`."""
    return re.sub(r"[\s.-]+", "_", name.strip("\ufeff \t").lower())


def weighted_paths(key: str, paths: Paths) -> list[tuple[float | None, str]]:
    """Each path with its weight, or with None in a list that has no weights."""
    items = [paths] if isinstance(paths, str) else paths
    if not items or any(not str(item).strip() for item in items):
        raise UserError(f"{key}={paths!r} has an empty path. Name a file, a folder or a dataset.")
    numbers = [_number(item) for item in items]
    if len(items) == 1 or all(number is None for number in numbers):
        return [(None, str(item)) for item in items]
    weights = [number for number in numbers[::2] if number is not None]
    if 2 * len(weights) != len(items) or not all(isinstance(item, str) for item in items[1::2]):
        raise UserError(f"{key}={paths!r} must put a weight before every path, as in [0.7, a, 0.3, b], or before none.")
    if min(weights) <= 0:
        raise UserError(f"{key} has the weight {min(weights):g}. Make it positive, or remove it with its path.")
    return [(weight, str(path)) for weight, path in zip(weights, items[1::2], strict=True)]


def _number(item: str | float) -> float | None:
    # Megatron's own lists hold their weights as strings.
    try:
        number = float(item)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
