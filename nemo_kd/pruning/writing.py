"""Calibration text that the source writes itself. It reaches the domains that the corpus lacks."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from nemo_kd.architecture import tensor_shapes
from nemo_kd.checkpoints import Model
from nemo_kd.data import Sample
from nemo_kd.pruning.calibration import Documents
from nemo_kd.pruning.forward import Piece, capped, require_finite

_LENGTH = 128
_ROWS = 256  # passages written together
_HOST_BYTES = 2 * 2**30  # of weights that stay in a CPU's memory from one token to the next


def written_samples(model: Model, tokens: int, device: str) -> list[Sample]:
    """The starts of documents, sampled at temperature 1."""
    length, generator = min(_LENGTH, model.architecture.short_length), torch.Generator().manual_seed(0)
    count = math.ceil(tokens / length)
    draws = torch.rand(count, length, generator=generator).to(device)
    passages = torch.cat([_write(model, some, device) for some in draws.split(_ROWS)]).cpu().numpy()
    return [{"tokens": ids, "position_ids": np.arange(length), "loss_mask": np.ones(length)} for ids in passages]


def _write(model: Model, draws: Tensor, device: str) -> Tensor:
    arch, (rows, length) = model.architecture, draws.shape
    ends, layers = Piece(model, device), [_Remembering(model, device, rows, length) for _ in range(arch.num_layers)]
    resident = _layers_that_fit(model, device)
    written = [_first_tokens(model, draws[:, 0])]
    for position in tqdm(range(1, length), desc="Writing calibration text", unit="token", disable=None, leave=False):
        positions = torch.full_like(written[-1], position - 1)
        batch = Documents(written[-1], positions, counted=positions >= 0, lengths=[1] * rows)
        state = ends.embed(batch)
        for index, layer in enumerate(layers):
            state = layer.layer(index, state, batch)
            if index >= resident:
                layer.loaded.clear()
        logits = capped(
            F.linear(require_finite(ends.final_norm(state)), ends.output_weight()), arch.final_logit_softcapping
        )
        below = logits.softmax(-1).cumsum(-1)
        written.append(torch.searchsorted(below, draws[:, position, None] * below[:, -1:])[:, 0])
    return torch.stack(written, 1)


def _first_tokens(model: Model, draws: Tensor) -> Tensor:
    """The token that precedes a document. Random ones, for a model that names none, give a narrower range of text."""
    rows = model.architecture.vocab_size
    named = [model.generation_config.get("bos_token_id"), model.hf_settings.get("bos_token_id"), *model.stop_tokens]
    start = next((token for token in named if token in range(rows)), None)
    return (draws * rows).long() if start is None else torch.full_like(draws, start, dtype=torch.long)


def _layers_that_fit(model: Model, device: str) -> int:
    """The others are read again for each token."""
    room = _HOST_BYTES if device == "cpu" else torch.cuda.mem_get_info(device)[0] // 2
    shapes = tensor_shapes(model.architecture)
    return room // (4 * sum(math.prod(shape) for name, shape in shapes.items() if ".layers.0." in name))


class _Remembering(Piece):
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
