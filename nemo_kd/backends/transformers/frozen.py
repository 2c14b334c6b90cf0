"""A frozen model that `transformers` runs. Each rank of the last pipeline stage holds it whole."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.backends.base import FrozenModel
from nemo_kd.backends.sampling import Generator
from nemo_kd.backends.transformers.generator import TransformersGenerator
from nemo_kd.backends.transformers.model import TransformersModel
from nemo_kd.losses import Head
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import States
from nemo_kd.modeling.spec import ModelSpec


class LastStageModel(FrozenModel):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._model: TransformersModel | None = None

    def load(self, like: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        if parallel_state.is_pipeline_last_stage(ignore_virtual=True):
            self._model = TransformersModel(self._folder, like.config.params_dtype)
            self._weight = _share(self._model.weight, like.config.vocab_size)

    def head(self, states: States, batch: Batch) -> Head:
        """The ranks that hold parts of the same sequences share out the examples."""
        assert self._model
        group, tokens = parallel_state.get_tensor_and_context_parallel_group(), batch.columns["tokens"].cpu()
        mine = list(_examples(batch))[group.rank() :: group.size()]
        length = len(batch.loss_mask) * parallel_state.get_context_parallel_world_size()
        hidden = self._weight.new_zeros(len(tokens), length, self._weight.size(1))
        for place, final in zip(mine, self._model.final_states([tokens[place] for place in mine]), strict=True):
            hidden[place] = final
        if group.size() > 1:
            torch.distributed.all_reduce(hidden, group=group)
        return self._model.head(batch.counted_of(hidden), self._weight)

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return TransformersGenerator(self._model, vocab_size, stop_tokens, batch_size)


def _share(weight: Tensor, rows: int) -> Tensor:
    """The output layer's rows for the ids that this rank has of the student's `rows`."""
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1:
        return weight
    each = rows // group.size()
    mine = weight[group.rank() * each :][:each]
    return mine if len(mine) == each else pad(mine, (0, 0, 0, each - len(mine)))


def _examples(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Each one's sequence, and its places up to its last counted token."""
    columns = (batch.columns[name].cpu() for name in ("position_ids", "loss_mask"))
    for sequence, (positions, mask) in enumerate(zip(*columns, strict=True)):
        counted = mask.nonzero()[:, 0]
        starts = counted - positions[counted]
        for start, last in dict(zip(starts.tolist(), counted.tolist(), strict=True)).items():
            yield sequence, slice(start, last + 1)
