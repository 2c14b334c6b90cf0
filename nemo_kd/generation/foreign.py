"""Answers from a model that `transformers` runs. Its loop knows each family's cache, and we choose the tokens."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import torch
import transformers
from megatron.core import parallel_state
from torch import Tensor

from nemo_kd.errors import LastingError
from nemo_kd.generation.answers import NOT_FINITE, Answer, Request
from nemo_kd.generation.sampling import Sampling
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.processes.watchdog import made_progress


class ForeignGenerator:
    def __init__(self, model: Any | None, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> None:
        """Only the last pipeline stage has the `model`."""
        self._model, self._vocab_size = model, vocab_size
        self._stop_tokens, self._batch_size = sorted(stop_tokens), batch_size

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        answers: dict[int, Answer] = {}
        for numbers in self._batches(requests) if self._model else ():
            answers |= zip(numbers, self._answer([requests[number] for number in numbers], sampling), strict=True)
        group = parallel_state.get_pipeline_model_parallel_group()
        stages: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(stages, answers, group)
        return [stages[-1][number] for number in range(len(requests))]

    def _batches(self, requests: Sequence[Request]) -> list[list[int]]:
        """A batch runs to one limit. A recurrent state may take in padding, so such a model's prompts get none."""
        alike, is_recurrent = collections.defaultdict(list), getattr(self._model, "_is_stateful", False)
        for number, request in sorted(enumerate(requests), key=lambda each: len(each[1].prompt)):
            alike[request.limit, is_recurrent and len(request.prompt)].append(number)
        size = self._batch_size
        return [numbers[at : at + size] for numbers in alike.values() for at in range(0, len(numbers), size)]

    def _answer(self, requests: list[Request], sampling: Sampling) -> list[Answer]:
        assert self._model
        longest = max(len(request.prompt) for request in requests)
        padded = [[-1] * (longest - len(request.prompt)) + request.prompt for request in requests]
        tokens = torch.tensor(padded, device=self._model.device)

        def choose(so_far: Tensor, logits: Tensor) -> Tensor:
            """Leaves one token possible in each row."""
            made_progress()
            keys = [(*each.key, len(each.prompt) + so_far.size(1) - longest) for each in requests]
            chosen = sampling.choose(logits, keys, Shard(logits.size(1), self._vocab_size, None))
            if chosen.max() >= self._vocab_size:
                raise LastingError(NOT_FINITE)
            return logits.fill_(-torch.inf).scatter_(1, chosen[:, None], 0)

        written = self._model.generate(
            input_ids=tokens.clamp(min=0),
            attention_mask=(tokens >= 0).long(),
            logits_processor=transformers.LogitsProcessorList([choose]),
            max_new_tokens=requests[0].limit,
            eos_token_id=self._stop_tokens or None,
            pad_token_id=0,
        )
        return [self._up_to_its_stop(row) for row in written[:, longest:].tolist()]

    def _up_to_its_stop(self, tokens: list[int]) -> Answer:
        end = next((index + 1 for index, token in enumerate(tokens) if token in self._stop_tokens), None)
        return Answer(tokens[:end], truncated=end is None)
