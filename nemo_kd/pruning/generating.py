"""Calibration text that the source generates itself: in the domains that the corpus lacks, and for prompts alone."""

import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from nemo_kd.backends.sampling import Answer, Request, Sampling, seed_of
from nemo_kd.data import PreparedData, Sample
from nemo_kd.losses.passes import Runner, run_plain
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.pruning.progress import with_progress
from nemo_kd.pruning.stack import Stack, require_finite

_PASSAGE = 32  # tokens. Many short passages cover more domains than a few long ones, and take fewer decode steps.
_ROWS = 256  # passages generated together
_LONGEST_PROMPT, _LONGEST_ANSWER, _FIRST_PROMPTS, _MOST_PROMPTS = 384, 128, 8, 64


class _ByQuantile(Sampling):
    """With one random number for each token. The ranks' noise takes one for each logit, which one rank can spare."""

    def choose(self, logits: Tensor, seeds: Tensor, shard: Shard, run: Runner = run_plain) -> Tensor:
        below = require_finite(logits[:, : shard.real]).softmax(-1).cumsum(-1)
        return torch.searchsorted(below, (seeds % 2**24) / 2**24 * below[:, -1:])[:, 0]


def generated_samples(source: Stack, tokens: int) -> list[Sample]:
    """The starts of documents, sampled at temperature 1."""
    model, length = source.model, min(_PASSAGE, source.arch.short_length)
    rows, count = source.arch.vocab_size, math.ceil(tokens / length)
    named = [model.generation_config.get("bos_token_id"), model.hf_settings.get("bos_token_id"), *model.stop_tokens]
    # Random tokens, for a model that names none to precede a document, give a narrower range of text.
    start = next((token for token in named if token in range(rows)), None)
    firsts = [seed_of(number) % rows if start is None else start for number in range(count)]
    requests = [Request([token], length - 1, (number,)) for number, token in enumerate(firsts)]
    answers = _answers(source, requests, (), _ROWS)
    return [_sample(request.prompt + answer.tokens, 0) for request, answer in zip(requests, answers, strict=True)]


class AnsweredPrompts:
    """Prompts with the source's answers, sampled at temperature 1. It generates only as many as are read."""

    def __init__(self, source: Stack, data: PreparedData) -> None:
        self._source, self._stops = source, [*source.model.stop_tokens, *data.stop_token_ids]
        self._room = min(_LONGEST_ANSWER, source.arch.short_length // 2)
        longest, train = min(_LONGEST_PROMPT, source.arch.short_length - self._room), data.train
        in_order = (train.by_id.prompts(train.sample_id(position)) for position in range(len(train.by_id)))
        self._prompts = (prompt.tokens[-longest:].tolist() for prompts in in_order for prompt in prompts)
        self._samples = list[Sample]()

    def __iter__(self) -> Iterator[Sample]:
        for index in itertools.count():
            if index == len(self._samples) and not self._answer_more():
                return
            yield self._samples[index]

    __reversed__ = __iter__  # training reads none of these answers, so no end of them is better

    def _answer_more(self) -> bool:
        done = len(self._samples)
        prompts = itertools.islice(self._prompts, min(done + _FIRST_PROMPTS, _MOST_PROMPTS))
        requests = [Request(prompt, self._room, (number,)) for number, prompt in enumerate(prompts, done)]
        answers = _answers(self._source, requests, self._stops, _MOST_PROMPTS)
        for request, answer in zip(requests, answers, strict=True):
            self._samples.append(_sample(request.prompt + answer.tokens[:-1], len(request.prompt) - 1))
        return bool(requests)


def _answers(source: Stack, requests: list[Request], stops: Collection[int], rows: int) -> list[Answer]:
    generator, sampling = source.hollow.generator(source.arch.vocab_size, stops, rows), _ByQuantile()
    with source.keeping_what_fits():
        starts = with_progress(range(0, len(requests), rows), "Generating calibration text", "batch")
        return [answer for start in starts for answer in generator.answer(requests[start : start + rows], sampling)]


def _sample(ids: list[int], first_loss: int) -> Sample:
    positions = np.arange(len(ids))
    return {"tokens": np.array(ids), "position_ids": positions, "loss_mask": positions >= first_loss}
