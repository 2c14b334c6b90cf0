"""The `teacher.*` keys, and the same under `teachers.NAME.*`."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import PositiveFloat, field_validator
from pydantic_core import PydanticCustomError

from nemo_kd.config.keys import ONE_OR_MORE, Section, Size, Trait, UsedBy
from nemo_kd.errors import Problem, UserError, unused

Fp8Format = Literal["fp8_real_quant", "fp8_blockwise_real_quant"]
KEY_VARIABLE = "NEMO_KD_TEACHER_KEY"
_ONLY_WITH = {"path": ("backend", "shards", "real_quant_cfg"), "url": ("model", "top_k", "wait_minutes")}


@dataclass(frozen=True)
class Chooses:
    """On a key that names a teacher: the module of `distillation.teachers` whose `make` makes it."""

    module: str


def is_url(name: str | None) -> bool:
    return bool(re.match(r"\s*https?://", name or "", re.IGNORECASE))


class TeacherConfig(Section):
    path: Annotated[str | None, Trait.MODEL, Trait.HUB_INPUT, UsedBy.TRAIN_AND_RECORD, Chooses("live")] = None
    """A Hugging Face id, or a checkpoint in any format."""
    url: Annotated[str | None, Trait.MODEL, Trait.BY_RESULT, UsedBy.ALL_BUT_GENERATE, Chooses("served")] = None
    """In its place, the API of a vLLM or SGLang server, as in `http://host:8000/v1`."""
    model: Annotated[str | None, Trait.BY_RESULT] = None
    """The model's name there. Default: the only one served."""
    top_k: Annotated[Size | None, UsedBy.ALL_BUT_GENERATE] = None
    """Entries to ask the server for at each position. Default: `loss.top_k`, or else 20."""
    wait_minutes: Annotated[PositiveFloat, Trait.MAY_CHANGE] = 15.0
    """How long the server may stay away before the job saves and stops."""
    tokenizer: Annotated[str | None, Trait.HUB_INPUT, Trait.BY_RESULT, UsedBy.ALL_BUT_GENERATE] = None
    """A tokenizer, if the checkpoint has none, or for a served teacher's chat template."""
    backend: Annotated[Literal["auto", "megatron", "transformers"], Trait.MAY_CHANGE] = "auto"
    """What runs the teacher. `auto` takes Megatron-Core if a native family computes the model, else `transformers`."""
    shards: Annotated[Size | None, Trait.MAY_CHANGE] = None
    """Ranks that share one copy of a teacher that `transformers` runs. Default: a node's, or in `generate` 1."""
    system_prompt: Annotated[str | None, Trait.INHERITED] = None
    """Context distillation: text before each example that only the teacher sees, like a row's `teacher_context`."""
    cross_tokenizer: Annotated[bool, Trait.INHERITED, UsedBy.ALL_BUT_GENERATE] = False
    """Allow a teacher with another tokenizer. Each model then reads the data in its own tokens and chat template."""
    seq_length: Annotated[Size | None, Trait.INHERITED, UsedBy.ALL_BUT_GENERATE] = None
    """Across tokenizers, the most tokens in its sequence. Default: twice `data.seq_length`, plus its own prompts."""
    logits: Annotated[str | None, Trait.MODEL, Trait.OUTPUT, UsedBy.TRAIN_AND_RECORD, Chooses("recorded")] = None
    """The folder that `record` fills with the teacher's logits. `train` reads them, and loads no teacher."""
    real_quant_cfg: Fp8Format | None = None
    """FP8 weights, with a scale for each matrix (`fp8_real_quant`) or 128 × 128 block (`fp8_blockwise_real_quant`)."""

    @field_validator("url")
    @classmethod
    def _is_plain_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url := url.strip().rstrip("/"))
        if parts.username is not None or parts.query:
            text = f"it would be stored with the run, so it may hold no password or query. Put a key in {KEY_VARIABLE}"
            raise PydanticCustomError("secret", text)
        if not (is_url(url) and parts.hostname and parts.port != 0):  # which raises for a port that is no number
            raise PydanticCustomError("url", "write it as http://host:8000/v1")
        return re.sub(r"(/chat)?/completions$|/models$", "", url) if parts.path else f"{url}/v1"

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
        if is_url(self.path):
            yield Problem("teacher.path", "invalid", "teacher.path names a server. Give that as teacher.url.")
        elif self.path and self.url:
            yield Problem("teacher.url", "invalid", "teacher.url takes the place of teacher.path. Remove one.")
        for needed, names in _ONLY_WITH.items():
            changed = (name for name in names if getattr(self, name) != type(self).model_fields[name].default)
            for name in () if getattr(self, needed) else changed:
                yield unused(f"teacher.{name}", f"without teacher.{needed}. Remove it.")
        if self.tokenizer and not (self.path or self.url):
            yield unused("teacher.tokenizer", "without teacher.path. Remove it.")
        if self.system_prompt is not None and not self.system_prompt.strip():
            yield unused("teacher.system_prompt", "as it is empty. Write the text, or remove the key.")
        elif self.system_prompt and not self.chosen:
            yield unused("teacher.system_prompt", "without a teacher. Remove it.")
        if self.cross_tokenizer and self.logits:
            yield unused("teacher.cross_tokenizer", "with teacher.logits, which holds one vocabulary. Remove one.")
        elif self.cross_tokenizer and self.url:
            reason = "needs whole distributions, and a server gives its top entries. Have it write answers: `generate`."
            yield self.invalid("teacher.cross_tokenizer", reason)
        elif self.cross_tokenizer and not self.path:
            yield unused("teacher.cross_tokenizer", "without teacher.path. Remove it.")
        if self.seq_length and not self.cross_tokenizer:
            yield unused("teacher.seq_length", "without teacher.cross_tokenizer=true. Remove it.")


class NamedTeacherConfig(TeacherConfig):
    data: Annotated[list[str] | None, ONE_OR_MORE, Trait.INPUT, Trait.BY_RESULT] = None
    """Entries of `data.path` and `data.val_path` whose rows it teaches, where they have no `teacher_id`."""


_KEY = re.compile(rf"(?<![\w/])teacher\.(?=({'|'.join(NamedTeacherConfig.model_fields)})\b)")


def for_teacher(name: str, text: str) -> str:
    """Each of several teachers is checked as if it were the only one. This respells the keys in what is said of it."""
    return _KEY.sub(lambda _: f"teachers.{name}.", text) if name else text


def as_only_teacher(key: str) -> str:
    """The other way, for one key."""
    return re.sub(r"^teachers\.[^.]+\.", "teacher.", key)


def of_teacher(name: str, problem: Problem) -> Problem:
    return problem._replace(key=for_teacher(name, problem.key), text=for_teacher(name, problem.text))


@contextlib.contextmanager
def naming_teacher(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(*(of_teacher(name, each) for each in error.problems)) from error
