"""How the reading of rows has changed. A run, a recording or a `generate` job keeps the one that it began with."""

from typing import NamedTuple

from nemo_kd.config.data import DataConfig

READING = 7
"""Part of the cache's key: raise it when the same rows would give other tokens or other notices."""


class Reading(NamedTuple):
    """What is read today, and was not by release 0.1.0. That release also held out by position; see `Split`."""

    api_logs: bool = True
    """Nested columns, an API's requests and replies, and its turns with their own flags."""
    turns_as_json: bool = True
    """JSON text in a prompt's or an answer's column may be turns, even outside a table."""
    prefills: bool = True
    """A prompt may end with the first words of the answer."""
    endings: bool = True
    """A row may say how its answer ended, by more than a `truncated` flag."""
    generated_columns: bool = True
    """The text, the vocabulary and the special tokens that `generate` stores beside an answer."""
    teacher_columns: bool = True
    """Other names than `teacher_context` for text that only the teacher sees."""
    stop_tokens: bool = True
    """Every answer ends with a stop token, even if the template has none there."""


TODAY, FIRST = Reading(), Reading._make(False for _ in Reading._fields)


def reading_of(config: DataConfig) -> Reading:
    return FIRST if config.reads_as_0_1 else TODAY


def for_resuming(config: DataConfig, *, is_split_by_content: bool) -> DataConfig:
    """What the data lost stops nothing that has begun. Its split tells which reading it began with."""
    config = config.accepting_all_losses()
    return config if is_split_by_content else config.as_in_0_1()
