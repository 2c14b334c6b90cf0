"""Answers from a model that `transformers` runs: with our cache where that serves, and otherwise with its own."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from megatron.core import parallel_state

from nemo_kd.backends.decoding.engine import Engine
from nemo_kd.backends.sampling import Answer, Request, Sampling
from nemo_kd.backends.transformers.decoder import TransformersDecoder
from nemo_kd.backends.transformers.padded import PaddedGenerator
from nemo_kd.portable.transfers import gathered

if TYPE_CHECKING:
    from nemo_kd.backends.transformers.running import TransformersModel


class TransformersGenerator:
    def __init__(
        self,
        model: "TransformersModel | None",
        vocab_size: int,
        stop_tokens: Collection[int],
        batch_size: int,
        *,
        holds_its_weights: bool = True,
    ) -> None:
        """Only the last pipeline stage has the `model`."""
        self._model, self._vocab_size = model, vocab_size
        if model:
            self._decoder = TransformersDecoder(model, holds_its_weights)
            self._engine = Engine(self._decoder, vocab_size, stop_tokens, batch_size)
            self.padded = PaddedGenerator(model, vocab_size, stop_tokens, batch_size)

    @cached_property
    def longest_paged_row(self) -> int:
        return self._decoder.longest_row(self._vocab_size)

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        answers = self._answer(requests, sampling) if self._model else []
        return gathered(answers, parallel_state.get_pipeline_model_parallel_group())[-1]

    def _answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        assert self._model
        ways = [
            self._engine if len(each.prompt) + each.limit <= self.longest_paged_row else self.padded
            for each in requests
        ]
        answers = {
            way: iter(way.answer([each for each, own in zip(requests, ways, strict=True) if own is way], sampling))
            for way in dict.fromkeys(ways)
        }
        self._model.shards.finish()
        return [next(answers[way]) for way in ways]
