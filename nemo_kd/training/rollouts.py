"""The student's own answers to the data's prompts, made into samples like any others, and answers to score."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state

from nemo_kd.backends.sampling import GREEDY, Answer, Generator, Request, Sampling, answer_together
from nemo_kd.data import Prompt, Sample
from nemo_kd.data.batching.examples import best_fit
from nemo_kd.data.batching.samples import IGNORE_INDEX, make_sample
from nemo_kd.data.scored import ScoredPrompt
from nemo_kd.planning.inputs import Inputs
from nemo_kd.portable.transfers import over_ranks
from nemo_kd.scoring.scores import Generated
from nemo_kd.training.speed import clock_without_compiling
from nemo_kd.training.trainer import PreparedDataModule

_VALIDATION = 0  # in the place of a step's number, so that every validation draws the same random numbers


class Rollouts(NamedTuple):
    batches: Iterator[Any]  # this data-parallel rank's micro-batches
    micro_batches: int  # their count, which is the same on every rank
    metrics: dict[str, float]


def generator_settings(inputs: Inputs) -> tuple[int, tuple[int, ...], int]:
    """What any model's generator is made with."""
    return inputs.vocab_size, inputs.stop_tokens, inputs.config.on_policy.batch_size


def request_for(prompt: Prompt, inputs: Inputs, key: tuple[int, ...] = ()) -> Request:
    """As in any example, the last token of the answer is only a label, and needs no place in the sequence."""
    room = inputs.config.data.seq_length + 1 - len(prompt.tokens)
    return Request(prompt.tokens.tolist(), min(inputs.config.on_policy.max_new_tokens, room), key)


def scored_requests(inputs: Inputs, *, of_the_teacher: bool = False) -> list[Request]:
    """These answers are not trained on, so they may go beyond `data.seq_length`, as far as the model's positions do."""

    def request(prompt: ScoredPrompt) -> Request:
        teacher = inputs.by_teacher[prompt.teacher_name].teacher if of_the_teacher else None
        positions = max((teacher or inputs.student).architecture.short_length, inputs.config.data.seq_length)
        ids = prompt.teachers if of_the_teacher else prompt.tokens
        limit = max(min(inputs.config.longest_scored_answer, positions + 1 - len(ids)), 1)
        return Request(ids, limit, teacher=prompt.teacher_name)

    return list(map(request, inputs.data.scored))


def teachers_answers(generator: Generator, inputs: Inputs) -> Generated:
    """A server's speed is that of other devices, and so is left out."""
    generated = answer_scored(generator, scored_requests(inputs, of_the_teacher=True))
    is_served = any(own.server for own in inputs.by_teacher.values())
    return generated._replace(tokens_per_second=None) if is_served else generated


def answer_scored(generator: Generator, requests: Sequence[Request]) -> Generated:
    """A teacher answers once, and with its compiling would seem slow beside a student that has answered before."""
    started = clock_without_compiling()
    answers = answer_together(generator, requests, GREEDY, parallel_state.get_data_parallel_group())
    speed = sum(len(each.tokens) for each in answers) / (clock_without_compiling() - started)
    return Generated([(each.tokens, each.truncated) for each in answers], speed)


class Policy:
    """All ranks call each method together."""

    def __init__(self, generator: Generator, data: PreparedDataModule, inputs: Inputs) -> None:
        self._generator, self._data, self._inputs = generator, data, inputs
        self._sampling = Sampling(inputs.config.on_policy.temperature, inputs.config.on_policy.top_p)

    def for_step(self, step: int, batches: Iterator[Any]) -> Rollouts:
        """Takes one step's micro-batches from the loader's `batches`."""
        config, numbers = self._inputs.config.data, dict[int, int]()
        count = config.global_batch_size // (config.micro_batch_size * parallel_state.get_data_parallel_world_size())
        for batch, *_ in itertools.islice(batches, count):
            numbers |= dict(zip(batch["position"].tolist(), batch["sequence_number"].tolist(), strict=True))
        return self._rollouts(step, numbers)

    def for_validation(self, *, keeps_answers: bool) -> Rollouts:
        """The student answers every validation prompt, or if it `keeps_answers`, those that have none in the data."""
        return self._rollouts(_VALIDATION, self._data.validation_numbers(), keeps_answers)

    def _request(self, prompt: Prompt, step: int, position: int, index: int) -> Request:
        config = self._inputs.config
        request = request_for(prompt, self._inputs, (config.seed, step, position, index))
        if step == _VALIDATION:
            return request
        return request._replace(limit=min(request.limit, config.on_policy.longest_rollout(step)))

    def _rollouts(self, step: int, numbers: Mapping[int, int], keeps_answers: bool = False) -> Rollouts:
        """`numbers` has the number of the sequence at each of this rank's positions in the order of the data."""
        asked = [
            (position, prompt, self._request(prompt, step, position, index))
            for position, number in numbers.items()
            for index, prompt in enumerate(self._data.prompts(number))
            if prompt.alone or not keeps_answers
        ]
        answers = self._generator.answer([request for _, _, request in asked], self._sampling)
        examples = collections.defaultdict(list)
        for (position, prompt, _), answer in zip(asked, answers, strict=True):
            examples[position].append((prompt, answer.tokens))
        # Each sequence's examples are packed by themselves, so that no layout changes which ones meet.
        samples = [
            self._data.with_columns(sample, numbers[position], prompts)
            for position, own in examples.items()
            for sample, prompts in _packed(own, self._inputs.config.data.seq_length)
        ]
        if keeps_answers:
            samples += [sample for sample in map(self._data.sample, numbers.values()) if sample["loss_mask"].any()]
        samples.sort(key=lambda sample: sample["loss_mask"].nonzero()[0][-1])  # a micro-batch ends with its longest
        (most,) = over_ranks([max(len(samples), 1)], torch.distributed.ReduceOp.MAX)
        return Rollouts(*self._data.batched(samples, most), _metrics(answers))


def _packed(examples: list[tuple[Prompt, list[int]]], seq_length: int) -> Iterator[tuple[Sample, list[Prompt]]]:
    """Of prompts with their answers. Only the answers count."""
    tokens = [np.append(prompt.tokens, answer)[:-1] for prompt, answer in examples]
    labels = [np.array([IGNORE_INDEX] * (len(prompt.tokens) - 1) + answer) for prompt, answer in examples]
    sizes = np.array([len(each) for each in tokens])
    sequences = best_fit(sizes, seq_length)
    for together in (np.flatnonzero(sequences == sequence) for sequence in np.unique(sequences)):
        joined = (np.concatenate([column[index] for index in together]) for column in (tokens, labels))
        sample = make_sample(seq_length, next(joined), next(joined), sizes[together].cumsum()[:-1])
        yield sample, [examples[index][0] for index in together]


def _metrics(answers: list[Answer]) -> dict[str, float]:
    mine = [len(answers), sum(len(each.tokens) for each in answers), sum(each.truncated for each in answers)]
    count, tokens, truncated = over_ranks(mine, group=parallel_state.get_data_parallel_group())
    return {"answer_length": tokens / count, "truncated_share": truncated / count} if count else {}
