"""One rank of `generate`. The first rank alone reads the prompts, and hands each block's answers to the supervisor."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state

from nemo_kd.backends import ModelFiles, frozen_model
from nemo_kd.backends.sampling import Request, Sampling, answer_together
from nemo_kd.config.schema import RunConfig
from nemo_kd.data.prompts import Prompts
from nemo_kd.modeling.payload import STUDENT
from nemo_kd.processes.children import Rank
from nemo_kd.training.trainer import load_frozen

_BATCHES_IN_A_BLOCK = 8  # the batch runs empty at each block's end, which wastes less in a long block


def answer(
    rank: Rank,
    files: ModelFiles,
    config: RunConfig,
    vocab_size: int,
    prompts: Prompts,
    first: int,
    stop_tokens: list[int],
) -> None:
    settings, model = config.on_policy, frozen_model(files, config, STUDENT)
    load_frozen(rank, config, files, model)
    generator = model.generator(vocab_size, stop_tokens, settings.batch_size)
    sampling, replicas = Sampling(settings.temperature, settings.top_p), parallel_state.get_data_parallel_group()

    def request(number: int) -> Request:
        prompt = prompts[number]
        room = config.data.seq_length - len(prompt)
        return Request(prompt, min(settings.max_new_tokens, room), (config.seed, number))

    for block in _blocks(range(first, len(prompts)), settings.batch_size * replicas.size() * config.parallel.cp):
        sent: list[Any] = [list(map(request, block)) if rank.index == 0 else None]
        torch.distributed.broadcast_object_list(sent, 0)
        answers = answer_together(generator, sent[0], sampling, parallel_state.get_data_parallel_group())
        if rank.index == 0:  # as plain tuples, which the journal stores
            rank.report(list(map(tuple, answers)))


def _blocks(numbers: range, batch: int) -> Iterator[range]:
    """The first ones are short, so that progress shows early."""
    size = batch
    while numbers:
        yield numbers[:size]
        numbers, size = numbers[size:], min(2 * size, _BATCHES_IN_A_BLOCK * batch)
