"""A frozen model that `transformers` runs, on the ranks of the last pipeline stage."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad

from nemo_kd.backends.base import FrozenModel, ModelFiles
from nemo_kd.backends.sampling import Generator
from nemo_kd.backends.transformers.generator import TransformersGenerator
from nemo_kd.backends.transformers.running import Tap, TransformersModel, pair_taps
from nemo_kd.backends.transformers.sharding import WeightShards
from nemo_kd.config.layout import shard_count
from nemo_kd.config.schema import RunConfig
from nemo_kd.losses.targets import Head
from nemo_kd.modeling.attention import context_slice
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import TEACHER, Slot, States
from nemo_kd.modeling.spec import ModelSpec


class LastStageModel(FrozenModel):
    def __init__(self, files: ModelFiles, config: RunConfig, slot: Slot) -> None:
        self._files, self._config, self._slot = files, config, slot
        self.hidden_size = files.architecture.hidden_size
        self._model: TransformersModel | None = None
        self._taps: dict[Slot, Tap] = {}

    def load(self, like: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        everyone = list(range(torch.distributed.get_world_size()))
        last_stage = everyone[-len(everyone) // parallel_state.get_pipeline_model_parallel_world_size() :]
        # `generate` would gather all of a model's weights for each token, so it shards only on request.
        count = shard_count(self._config, len(everyone)) if self._slot == TEACHER else self._config.teacher.shards or 1
        shards, self._sequence_parallel = WeightShards.over(last_stage, count), like.config.sequence_parallel
        self.spans_replicas = count > 1
        if parallel_state.is_pipeline_last_stage(ignore_virtual=True):
            assert self._files.weights and torch.distributed.get_rank() in last_stage
            self._model = TransformersModel.load(
                self._files.architecture, self._files.weights, self._files.dtype, shards, fp8=self._files.fp8
            )
            self._weight = _share(self._model.weight(), like.config.vocab_size)
            self._taps = taps_for(self._model, self._slot, paired)

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        """The ranks that hold parts of the same sequences share out the examples."""
        if not self._model or not _is_last(chunk):
            return {}
        group, context = (
            parallel_state.get_tensor_and_context_parallel_group(),
            parallel_state.get_context_parallel_group(),
        )
        tokens = batch.columns["tokens"].cpu()[:, : len(batch.loss_mask) * context.size()]
        found = self._model.states(tokens, list(examples_of(batch))[group.rank() :: group.size()], self._taps)
        for slot, state in found.items() if group.size() > 1 else ():
            torch.distributed.all_reduce(state, group=group)
            found[slot] = state = context_slice(state.movedim(0, -1), context.rank(), context.size()).movedim(-1, 0)
            if slot.layer and self._sequence_parallel:
                ranks = parallel_state.get_tensor_model_parallel_group()
                found[slot] = state.chunk(ranks.size())[ranks.rank()]
        return found

    def head(self, states: States, batch: Batch) -> Head:
        assert self._model
        return self._model.head(states[self._slot].flatten(0, 1).index_select(0, batch.counted), self._weight)

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return TransformersGenerator(self._model, vocab_size, stop_tokens, batch_size)

    def paired_layers(self, chunk: int) -> list[str]:
        return [slot.layer for slot in self._taps if slot.layer and _is_last(chunk)]


def taps_for(model: TransformersModel, slot: Slot, paired: Sequence[str]) -> dict[Slot, Tap]:
    """For the final state, and for each of the `paired` layers."""
    known = pair_taps(model.module)
    return {slot: Tap(model.output_layer, True)} | {Slot(slot.model, name): known[name] for name in paired}


def examples_of(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Each one's sequence, and its places up to its last loss token."""
    columns = (batch.columns[name].cpu() for name in ("position_ids", "loss_mask"))
    for sequence, (positions, mask) in enumerate(zip(*columns, strict=True)):
        counted = mask.nonzero()[:, 0]
        starts = counted - positions[counted]
        for start, last in dict(zip(starts.tolist(), counted.tolist(), strict=True)).items():
            yield sequence, slice(start, last + 1)


def _is_last(chunk: int) -> bool:
    return chunk + 1 == (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1)


def _share(weight: Tensor, rows: int) -> Tensor:
    """The output layer's rows for the ids that this rank has of the student's `rows`."""
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1:
        return weight
    each = rows // group.size()
    mine = weight[group.rank() * each :][:each]
    return mine if len(mine) == each else pad(mine, (0, 0, 0, each - len(mine)))
