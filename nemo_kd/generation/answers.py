"""What a model is asked, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nemo_kd.generation.sampling import Sampling

NOT_FINITE = "The model's predictions are not finite, so it can't write. Check its weights."


class Request(NamedTuple):
    prompt: list[int]
    limit: int  # the most tokens that the answer may have; at least 1
    key: tuple[int, ...] = ()  # with a token's position, it decides the random numbers that choose the token


class Answer(NamedTuple):
    tokens: list[int]  # with the stop token, unless it is `truncated`
    truncated: bool

    @property
    def content(self) -> list[int]:
        """Without the stop token."""
        return self.tokens if self.truncated else self.tokens[:-1]


class Writer(Protocol):
    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        """All ranks call this together. Each data-parallel replica has its own requests, and may have none."""
