"""What a model is asked and answers, and choosing each token in a way that no layout changes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from nemo_kd.errors import LastingError
from nemo_kd.losses.chunk import cut_depth
from nemo_kd.losses.passes import Runner, Softmax, run_plain
from nemo_kd.losses.vocabulary import ABSENT, Shard
from nemo_kd.portable.transfers import gathered

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed numbers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
PAGE = 32  # tokens of one row, in the cache
TOKENS_PER_PASS = 2048  # of prompts. Enough for matrix products to run at full speed; more would only take memory.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0

    def choose(self, logits: Tensor, seeds: Tensor, shard: Shard, run: Runner = run_plain) -> Tensor:
        """One id for each row of `logits`, which this overwrites. `seeds` [rows, 1] decide the random numbers.

        The largest sum of a logit and Gumbel noise is a draw from the softmax, and each rank can make its own share
        of that noise.
        """
        logits[:, shard.real :] = ABSENT
        if not self.temperature:
            return shard.argmax(logits)
        peak = shard.reduce(logits.amax(-1, keepdim=True), ReduceOp.MAX)
        logits.sub_(peak).div_(self.temperature)
        if self.top_p < 1:
            log_sum = shard.reduce(logits.exp().sum(-1, keepdim=True)).log()
            depth = cut_depth(Softmax(logits, torch.zeros_like(peak), log_sum, 1.0), None, self.top_p, shard, run_plain)
            logits.masked_fill_(logits < -depth, ABSENT)
        # Not within the pass: the compiler would multiply its loop's counter, whose overflow C++ leaves undefined.
        strides = _STRIDE * torch.arange(shard.start, shard.start + logits.size(1), device=logits.device)
        run(_add_gumbel_noise, logits, seeds, strides.expand_as(logits))
        return shard.argmax(logits)


GREEDY = Sampling(temperature=0)


def seed_of(*key: int) -> int:
    """Of a request's key, followed by the position of the token to choose."""
    digest = hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def require_chosen(tokens: Tensor, vocab_size: int) -> list[int]:
    """On the host. An id is beyond the vocabulary where no logit was the largest."""
    if max(ids := tokens.tolist()) >= vocab_size:
        raise LastingError("The model's predictions are not finite, so it can't write. Check its weights.")
    return ids


def _add_gumbel_noise(logits: Tensor, seeds: Tensor, strides: Tensor) -> None:
    """The token with the id n takes the n-th number of its row's stream."""
    bits = seeds + strides
    for shift, factor in _ROUNDS:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    # An unlikely token wins only with a uniform number near 0, which is where floats are finest.
    uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    logits.sub_(uniform.neg_().log1p_().neg_().log_())


class Request(NamedTuple):
    prompt: list[int]
    limit: int  # the most tokens that the answer may have; at least 1
    key: tuple[int, ...] = ()  # with a token's position, it decides the random numbers that choose the token
    teacher: str = ""  # of several, the one that answers it


class Answer(NamedTuple):
    tokens: list[int]  # with the stop token, unless it is `truncated`
    truncated: bool

    @property
    def content(self) -> list[int]:
        """Without the stop token."""
        return self.tokens if self.truncated else self.tokens[:-1]


class Generator(Protocol):
    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        """All ranks call this together. Each data-parallel replica has its own requests, and may have none."""


def answer_together(generator: Generator, requests: Sequence[Request], sampling: Sampling, group: Any) -> list[Answer]:
    """All the group's ranks give the same requests, share the work, and get all the answers."""
    shares = gathered(generator.answer(requests[group.rank() :: group.size()], sampling), group)
    return [shares[index % len(shares)][index // len(shares)] for index in range(len(requests))]
