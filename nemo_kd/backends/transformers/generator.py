"""Answers from a model that `transformers` runs. Its loop knows each family's cache, and we choose the tokens."""

import collections
import logging
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from megatron.core import parallel_state
from torch import Tensor

from nemo_kd.backends.sampling import NOT_FINITE, Answer, Request, Sampling
from nemo_kd.backends.transformers.architecture import blaming
from nemo_kd.errors import LastingError
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.processes.watchdog import made_progress

if TYPE_CHECKING:
    from nemo_kd.backends.transformers.running import TransformersModel

log = logging.getLogger(__name__)
_TRIAL_STEPS = 4


class TransformersGenerator:
    def __init__(
        self, model: "TransformersModel | None", vocab_size: int, stop_tokens: Collection[int], batch_size: int
    ) -> None:
        """Only the last pipeline stage has the `model`."""
        self._model, self._vocab_size = model, vocab_size
        self._stop_tokens, self._batch_size = sorted(stop_tokens), batch_size

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        answers: dict[int, Answer] = {}
        for numbers in self._batches(requests) if self._model else ():
            answers |= zip(numbers, self._answer([requests[number] for number in numbers], sampling), strict=True)
        if self._model:
            self._model.shards.finish()
        if (group := parallel_state.get_pipeline_model_parallel_group()).size() == 1:
            return [answers[number] for number in range(len(requests))]
        stages: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(stages, answers, group)
        return [stages[-1][number] for number in range(len(requests))]

    def _batches(self, requests: Sequence[Request]) -> list[list[int]]:
        """A batch runs to one limit."""
        alike, size = collections.defaultdict(list), 1 if self.batching == "alone" else self._batch_size
        for number, (prompt, limit, *_) in sorted(enumerate(requests), key=lambda each: len(each[1].prompt)):
            alike[limit, None if self._may_pad(len(prompt) + limit) else len(prompt)].append(number)
        return [numbers[at : at + size] for numbers in alike.values() for at in range(0, len(numbers), size)]

    def _may_pad(self, length: int) -> bool:
        assert self._model
        is_safe = self.batching == "padded" and length <= self._model.steady_length
        return is_safe and (length <= self._model.window or self._pads_beyond_its_window)

    @cached_property
    def batching(self) -> Literal["padded", "by length", "alone"]:
        """The freest way to batch prompts in which a trial gives each the logits that it gets alone.

        Padding reaches the state of many convolutions and recurrences, and some families count it as positions.
        """
        assert self._model
        if self._is_as_alone([2, 5, 13]):
            return "padded"
        is_apart = self._is_as_alone([5, 5])
        way = "only prompts of equal length share a batch" if is_apart else "each prompt is answered alone"
        log.info("Padding would change the answers of %s, so %s. That is slower.", self._model.name, way)
        return "by length" if is_apart else "alone"

    @cached_property
    def _pads_beyond_its_window(self) -> bool:
        """Some families misplace the padding's mask once their cache drops its oldest tokens."""
        assert self._model
        return self._is_as_alone([2, self._model.window])

    def _is_as_alone(self, lengths: list[int]) -> bool:
        assert self._model
        tokens = torch.randint(self._vocab_size, (sum(lengths),), generator=torch.Generator().manual_seed(0))
        prompts = [prompt.tolist() for prompt in tokens.split(lengths)]
        with blaming(self._model.name):
            alone, together = torch.cat([self._trial([prompt]) for prompt in prompts]), self._trial(prompts)
        # The mean, since rounding alone sends a token to another expert now and then.
        return bool(((together - alone).std(-1) / alone.std(-1)).mean() <= self._model.rounding)

    def _trial(self, prompts: list[list[int]]) -> Tensor:
        """The logits of a few steps, in which each row repeats its prompt's last token."""
        seen: list[Tensor] = []

        def repeat(so_far: Tensor, logits: Tensor) -> Tensor:
            seen.append(logits[:, : self._vocab_size].clone())
            return so_far[:, -1]

        self._generate(prompts, repeat, _TRIAL_STEPS, [])
        return torch.stack(seen, 1)

    def _answer(self, requests: list[Request], sampling: Sampling) -> list[Answer]:
        longest = max(len(request.prompt) for request in requests)

        def choose(so_far: Tensor, logits: Tensor) -> Tensor:
            keys = [(*each.key, len(each.prompt) + so_far.size(1) - longest) for each in requests]
            chosen = sampling.choose(logits, keys, Shard(logits.size(1), self._vocab_size, None))
            if chosen.max() >= self._vocab_size:
                raise LastingError(NOT_FINITE)
            return chosen

        written = self._generate([each.prompt for each in requests], choose, requests[0].limit, self._stop_tokens)
        return [self._up_to_its_stop(row) for row in written]

    def _generate(
        self, prompts: list[list[int]], choose: Callable[[Tensor, Tensor], Tensor], limit: int, stop_tokens: list[int]
    ) -> list[list[int]]:
        """`choose` takes the tokens so far and the logits, and gives each row's next token."""
        assert self._model
        module, longest = self._model.module, max(map(len, prompts))
        tokens = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=module.device)

        def leave_one(so_far: Tensor, logits: Tensor) -> Tensor:
            made_progress()
            chosen = choose(so_far, logits)
            return logits.fill_(-torch.inf).scatter_(1, chosen[:, None], 0)

        generate = partial(
            module.generate,
            input_ids=tokens.clamp(min=0),
            attention_mask=(tokens >= 0).long(),
            logits_processor=transformers.LogitsProcessorList([leave_one]),
            max_new_tokens=limit,
            eos_token_id=stop_tokens or None,
            pad_token_id=0,
        )
        self._model.forget()
        try:
            return generate()[:, longest:].tolist()
        except TypeError:  # a recurrence may take a prompt of one token for a later step, and find no state
            if longest > 1:
                raise
            return generate(use_cache=False)[:, longest:].tolist()

    def _up_to_its_stop(self, tokens: list[int]) -> Answer:
        end = next((index + 1 for index, token in enumerate(tokens) if token in self._stop_tokens), None)
        return Answer(tokens[:end], truncated=end is None)
