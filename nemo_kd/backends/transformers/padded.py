"""Answers in padded batches, by the loop of `transformers`, which knows each family's cache. We choose the tokens."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal
from unittest import mock

import torch
import transformers
from torch import Tensor

from nemo_kd.backends.sampling import TOKENS_PER_PASS, Answer, Request, Sampling, require_chosen, seed_of
from nemo_kd.backends.transformers.architecture import blaming
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.portable.transfers import to_device
from nemo_kd.processes.watchdog import made_progress

if TYPE_CHECKING:
    from nemo_kd.backends.transformers.running import TransformersModel

log = logging.getLogger(__name__)
_TRIAL_STEPS = 4
_PADDING_SHARE = 0.25  # of a batch's tokens. A pass's worth of padding is always allowed.
Choose = Callable[[list[int], Tensor], list[int | None]]
"""From rows and their logits to each one's next token, or `None` where its answer has ended."""


class PaddedGenerator:
    def __init__(
        self, model: "TransformersModel", vocab_size: int, stop_tokens: Collection[int], batch_size: int
    ) -> None:
        self._model, self._vocab_size = model, vocab_size
        self._stop_tokens, self._batch_size = frozenset(stop_tokens), batch_size

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        batches: list[dict[int, Request]] = []
        for number, request in sorted(enumerate(requests), key=lambda each: (len(each[1].prompt), each[1].limit)):
            if not (batches and self._may_share([*batches[-1].values(), request])):
                batches.append({})
            batches[-1][number] = request
        answers: dict[int, Answer] = {}
        for batch in batches:
            answers |= zip(batch, self._answer(list(batch.values()), sampling), strict=True)
        return [answers[number] for number in range(len(requests))]

    def _may_share(self, requests: list[Request]) -> bool:
        """They are in the order of their prompts' lengths."""
        lengths, limits = [len(each.prompt) for each in requests], [each.limit for each in requests]
        if len(requests) > self._batch_size or self.batching == "alone":
            return False
        columns, padding = lengths[-1] + max(limits), len(lengths) * lengths[-1] - sum(lengths)
        if columns > self._model.steady_length:
            return not padding and min(limits) == max(limits)
        if not padding:
            return True
        is_cheap = padding <= max(TOKENS_PER_PASS, _PADDING_SHARE * (sum(lengths) + sum(limits)))
        return (
            is_cheap and self.batching == "padded" and (columns <= self._model.window or self._pads_beyond_its_window)
        )

    @functools.cached_property
    def batching(self) -> Literal["padded", "by length", "alone"]:
        """The freest way to batch prompts in which a trial gives each the logits that it gets alone.

        Padding reaches the state of many convolutions and recurrences, and some families count it as positions.
        """
        with blaming(self._model.name):
            if self._is_as_alone([2, 5, 13]):
                return "padded"
            is_apart = self._is_as_alone([5, 5])
        way = "only prompts of equal length share a batch" if is_apart else "each prompt is answered alone"
        log.info("Padding would change the answers of %s, so %s. That is slower.", self._model.name, way)
        return "by length" if is_apart else "alone"

    @functools.cached_property
    def drops_rows(self) -> bool:
        """Whether an answer that has ended can leave its batch. A few families keep a state outside their cache."""
        try:
            return self._is_as_alone([5, 5, 5], dropping=True)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, KeyError):
            return False

    @functools.cached_property
    def _pads_beyond_its_window(self) -> bool:
        """Some families misplace the padding's mask once their cache drops its oldest tokens."""
        with blaming(self._model.name):
            return self._is_as_alone([2, self._model.window])

    def _is_as_alone(self, lengths: list[int], *, dropping: bool = False) -> bool:
        tokens = torch.randint(self._vocab_size, (sum(lengths),), generator=torch.Generator().manual_seed(0))
        prompts = [prompt.tolist() for prompt in tokens.split(lengths)]
        steps = [_TRIAL_STEPS - 2 * dropping] + [_TRIAL_STEPS] * len(prompts[1:])
        alone = [self._trial([prompt], [count], dropping) for prompt, count in zip(prompts, steps, strict=True)]
        return self._model.agrees(self._trial(prompts, steps, dropping), torch.cat(alone))

    def _trial(self, prompts: list[list[int]], steps: list[int], dropping: bool) -> Tensor:
        """The logits of a few steps, in which each row repeats its prompt's last token."""
        seen: list[list[Tensor]] = [[] for _ in prompts]

        def repeat(rows: list[int], logits: Tensor) -> list[int | None]:
            for row, own in zip(rows, logits, strict=True):
                seen[row].append(own[: self._vocab_size].clone())
            return [prompts[row][-1] if len(seen[row]) < steps[row] else None for row in rows]

        self._generate(prompts, repeat, max(steps), dropping)
        return torch.stack([each for own in seen for each in own])

    def _answer(self, requests: list[Request], sampling: Sampling) -> list[Answer]:
        answers: list[list[int]] = [[] for _ in requests]

        def choose(rows: list[int], logits: Tensor) -> list[int | None]:
            seeds = [[seed_of(*requests[row].key, len(requests[row].prompt) + len(answers[row]))] for row in rows]
            chosen = sampling.choose(
                logits, to_device(torch.tensor(seeds)), Shard(logits.size(1), self._vocab_size, None)
            )
            for row, token in zip(rows, require_chosen(chosen, self._vocab_size), strict=True):
                answers[row].append(token)
            ended = {
                row for row in rows if answers[row][-1] in self._stop_tokens or len(answers[row]) == requests[row].limit
            }
            return [None if row in ended else answers[row][-1] for row in rows]

        prompts, limit = [each.prompt for each in requests], max(each.limit for each in requests)
        self._generate(prompts, choose, limit, len(requests) > 1 and self.drops_rows)
        return [Answer(each, truncated=each[-1] not in self._stop_tokens) for each in answers]

    def _generate(self, prompts: list[list[int]], choose: Choose, limit: int, dropping: bool) -> None:
        module, longest = self._model.module, max(map(len, prompts))
        tokens = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=module.device)
        batch = _LiveRows(module.forward, len(prompts), choose, dropping)
        generate = functools.partial(
            module.generate,
            input_ids=tokens.clamp(min=0),
            attention_mask=(tokens >= 0).long(),
            stopping_criteria=transformers.StoppingCriteriaList([batch.has_ended]),
            max_new_tokens=limit,
            eos_token_id=None,
            pad_token_id=0,
        )
        self._model.forget()
        # `generate` reads the signature.
        with mock.patch.object(module, "forward", functools.wraps(module.forward)(functools.partial(batch.forward))):
            try:
                generate()
            except TypeError:  # a recurrence may take a prompt of one token for a later step, and find no state
                if longest > 1:
                    raise
                generate(use_cache=False)


class _LiveRows:
    """Stands between `generate`, to which all its rows seem to go on, and the model, which gets only those that do."""

    def __init__(self, forward: Callable[..., Any], size: int, choose: Choose, dropping: bool) -> None:
        self._forward, self._size, self._choose, self._dropping = forward, size, choose, dropping
        self._held = self._going_on = list(range(size))  # rows: those in the model's cache, and those with no end yet

    def forward(self, **inputs: Any) -> Any:
        if self._dropping and len(self._going_on) < len(self._held):
            kept = self._indices(self._going_on)
            for cache in (each for each in inputs.values() if hasattr(each, "reorder_cache")):
                cache.reorder_cache(kept)
            self._held = self._going_on
        if len(self._held) < self._size:
            held = to_device(torch.tensor(self._held))
            # Positions may have a first dimension for each of an image's axes.
            inputs |= {
                name: each.index_select(int(name == "position_ids" and each.ndim == 3), held)
                for name, each in inputs.items()
                if isinstance(each, Tensor) and each.ndim > 1
            }
        output = self._forward(**inputs)
        logits = output.logits[self._indices(self._going_on), -1].float()
        tokens = dict(zip(self._going_on, self._choose(self._going_on, logits), strict=True))
        self._going_on = [row for row, token in tokens.items() if token is not None]
        chosen = to_device(torch.tensor([[[tokens.get(row) or 0]] for row in range(self._size)]))
        output.logits = logits.new_zeros(self._size, 1, logits.size(1)).scatter_(2, chosen, 1)
        made_progress()
        return output

    def has_ended(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        return tokens.new_full((self._size,), not self._going_on, dtype=torch.bool)

    def _indices(self, rows: list[int]) -> Tensor:
        return to_device(torch.tensor(list(map(self._held.index, rows))))
