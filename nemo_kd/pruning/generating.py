"""Calibration text that the source generates itself: in the domains that the corpus lacks, and for prompts alone."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nemo_kd.architecture import tensor_shapes
from nemo_kd.checkpoints import Model
from nemo_kd.data import PreparedData, Sample
from nemo_kd.pruning.calibration import Documents, with_progress
from nemo_kd.pruning.forward import LazyModules, capped, logits, require_finite

_LENGTH = 128
_ROWS = 256  # passages generated together
_LONGEST_PROMPT, _FIRST_PROMPTS = 384, 8
_HOST_BYTES = 2 * 2**30  # of weights that stay in a CPU's memory from one token to the next


def generated_samples(model: Model, tokens: int, device: str) -> list[Sample]:
    """The starts of documents, sampled at temperature 1."""
    length, generator = min(_LENGTH, model.architecture.short_length), torch.Generator().manual_seed(0)
    count = math.ceil(tokens / length)
    draws = torch.rand(count, length, generator=generator).to(device)
    given = torch.full(draws.shape, -1, device=device)
    given[:, 0] = _first_tokens(model, draws[:, 0])
    batches = zip(given.split(_ROWS), draws.split(_ROWS), strict=True)
    passages = torch.cat([_generate(model, *batch, device) for batch in batches]).cpu().numpy()
    return [{"tokens": ids, "position_ids": np.arange(length), "loss_mask": np.ones(length)} for ids in passages]


class AnsweredPrompts:
    """Prompts with the source's answers, sampled at temperature 1. It generates only as many as are read."""

    def __init__(self, model: Model, data: PreparedData, device: str) -> None:
        self._model, self._device, self._stops = model, device, [*model.stop_tokens, *data.stop_token_ids]
        self._room = min(_LENGTH, model.architecture.short_length // 2)
        longest, train = min(_LONGEST_PROMPT, model.architecture.short_length - self._room), data.train
        in_order = (train.by_id.prompts(train.sample_id(position)) for position in range(len(train.by_id)))
        self._prompts = (prompt.tokens[-longest:] for prompts in in_order for prompt in prompts)
        self._samples, self._generator = list[Sample](), torch.Generator().manual_seed(0)

    def __iter__(self) -> Iterator[Sample]:
        for index in itertools.count():
            if index == len(self._samples) and not self._answer_more():
                return
            yield self._samples[index]

    __reversed__ = __iter__  # training reads none of these answers, so no end of them is better

    def _answer_more(self) -> bool:
        most = _ROWS * _LENGTH // (_LONGEST_PROMPT + _LENGTH)
        if not (prompts := list(itertools.islice(self._prompts, min(len(self._samples) + _FIRST_PROMPTS, most)))):
            return False
        given = torch.full((len(prompts), max(map(len, prompts)) + self._room), -1)
        for row, prompt in zip(given, prompts, strict=True):
            row[: len(prompt)] = torch.from_numpy(prompt)
        draws = torch.rand(given.shape, generator=self._generator).to(self._device)
        generated = _generate(self._model, given.to(self._device), draws, self._device).cpu().numpy()
        for ids, start in zip(generated, map(len, prompts), strict=True):
            end = start + min(np.flatnonzero(np.isin(ids[start:], self._stops)), default=self._room - 1)
            positions = np.arange(min(end, start + self._room - 1))
            self._samples.append(
                {"tokens": ids[positions], "position_ids": positions, "loss_mask": positions >= start - 1}
            )
        return True


def _generate(model: Model, given: Tensor, draws: Tensor, device: str) -> Tensor:
    """Fills in the tokens that are `given` as -1."""
    arch, (rows, length) = model.architecture, draws.shape
    ends = LazyModules(model, device)
    layers = [_CachedLayer(model, device, rows, length) for _ in range(arch.num_layers)]
    resident = _layers_that_fit(model, device)
    generated = [given[:, 0]]
    for position in with_progress(range(1, length), "Generating calibration text", "token"):
        positions = torch.full_like(generated[-1], position - 1)
        batch = Documents(generated[-1], positions, loss_mask=positions >= 0, lengths=[1] * rows)
        state = ends.embed(batch)
        for index, layer in enumerate(layers):
            state = layer.layer(index, state, batch)
            if index >= resident:
                layer.loaded.clear()
        below = logits(arch, require_finite(ends.final_norm(state)), ends.output_weight()).softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(below, draws[:, position, None] * below[:, -1:])[:, 0]
        generated.append(drawn.where(given[:, position] < 0, given[:, position]))
    return torch.stack(generated, 1)


def _first_tokens(model: Model, draws: Tensor) -> Tensor:
    """The token that precedes a document. Random ones, for a model that names none, give a narrower range of text."""
    rows = model.architecture.vocab_size
    named = [model.generation_config.get("bos_token_id"), model.hf_settings.get("bos_token_id"), *model.stop_tokens]
    start = next((token for token in named if token in range(rows)), None)
    return (draws * rows).long() if start is None else torch.full_like(draws, start, dtype=torch.long)


def _layers_that_fit(model: Model, device: str) -> int:
    """The others are read again for each token."""
    room = _HOST_BYTES
    if device != "cpu":
        torch.cuda.empty_cache()  # what torch keeps of earlier tensors would count as taken
        room = torch.cuda.mem_get_info()[0] // 2
    shapes = tensor_shapes(model.architecture)
    return room // (4 * sum(math.prod(shape) for name, shape in shapes.items() if ".layers.0." in name))


class _CachedLayer(LazyModules):
    """One layer, which is given the next token of each passage and keeps the keys and values of those before."""

    def __init__(self, model: Model, device: str, rows: int, length: int) -> None:
        super().__init__(model, device)
        shape = (2, rows, self.arch.num_query_groups, length, self.arch.kv_channels)
        (self._keys, self._values), self._seen = torch.empty(shape, device=device), 0

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, batch: Documents) -> Tensor:
        arch = self.arch
        self._keys[:, :, self._seen], self._values[:, :, self._seen] = key, value
        self._seen += 1
        visible = slice(max(self._seen - (arch.window(layer) or self._seen), 0), self._seen)
        scores = query.unflatten(1, (arch.num_query_groups, -1)) @ self._keys[:, :, visible].mT
        scores = capped(scores * (arch.softmax_scale or arch.kv_channels**-0.5), arch.attn_logit_softcapping)
        return (scores.softmax(-1) @ self._values[:, :, visible]).flatten(1, 2)
