"""A frozen model in Megatron's layers, spread over the ranks as the student is."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from megatron.core import parallel_state
from nemo.collections import llm
from torch import nn

from nemo_kd.backends.base import FrozenModel, ModelFiles, RankModel
from nemo_kd.backends.fp8 import hold_in_fp8
from nemo_kd.backends.megatron.decoder import MegatronGenerator
from nemo_kd.backends.megatron.fp8 import linear_weights
from nemo_kd.backends.sampling import Generator
from nemo_kd.config.schema import ParallelConfig
from nemo_kd.config.teachers import Fp8Format
from nemo_kd.losses import Head
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import UNEVEN_SPLITS, build
from nemo_kd.modeling.forward import ActivationHooks, advance, run_output_layer
from nemo_kd.modeling.loading import Checked
from nemo_kd.modeling.payload import TEACHER, Slot, States
from nemo_kd.modeling.spec import ModelChunk, ModelSpec, PathLike, config_in_layout

# All that it takes from the student. Its architecture is its own.
_SHARED_SETTINGS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("context_parallel_size", "expert_tensor_parallel_size", "sequence_parallel"),
    *("params_dtype", "pipeline_dtype", "bf16"),
    "attention_backend",  # Megatron keeps it in the environment, which both share
    "vocab_size",  # so that both vocabularies split at the same ids; the rows that this adds or drops are padding
)


class InMegatron(RankModel):
    _slot: Slot
    _chunks: Sequence[ModelChunk]
    _hooks: list[ActivationHooks]

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        return advance(self._chunks[chunk], self._hooks[chunk], self._slot, states, batch)

    def head(self, states: States, batch: Batch) -> Head:
        return run_output_layer(self._chunks[-1], states[self._slot], batch)

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return MegatronGenerator(self._chunks, vocab_size, stop_tokens, batch_size)

    def paired_layers(self, chunk: int) -> list[str]:
        return self._hooks[chunk].names


class MegatronModel(InMegatron, FrozenModel):
    def __init__(
        self, config: llm.GPTConfig, weights: PathLike | None, slot: Slot = TEACHER, fp8: Fp8Format | None = None
    ) -> None:
        self._config, self._weights, self._slot, self._fp8 = config, weights, slot, fp8
        self.width = self.hidden_size = config.hidden_size

    @classmethod
    def of(cls, files: ModelFiles, parallel: ParallelConfig, length: int, slot: Slot) -> "MegatronModel":
        assert files.weights
        return cls(
            config_in_layout(files.architecture, parallel, files.dtype, length), Checked(files.weights), slot, files.fp8
        )

    def load(self, like: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        role, config = self._slot.model, copy.copy(self._config)
        vars(config).update({name: getattr(like.config, name) for name in _SHARED_SETTINGS})
        vars(config).update({name: getattr(llm.GPTConfig, name) for name in UNEVEN_SPLITS})
        expert_ranks = parallel_state.get_expert_model_parallel_world_size()
        config.expert_model_parallel_size = expert_ranks if config.num_moe_experts else 1
        self.spans_replicas, config.perform_initialization = config.expert_model_parallel_size > 1, False
        config.use_cpu_initialization |= bool(self._fp8)  # so that the device never holds it unrounded
        spec = replace(like, role=role, config=config, weights=self._weights, transforms=(), paired=paired)
        chunks: Any = nn.ModuleList(build(spec, strategy)).requires_grad_(False).eval().to(config.params_dtype)
        if self._fp8:
            for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
                hold_in_fp8(layer, dict(linear_weights(layer)), self._fp8)
        self._chunks = [*chunks.cuda()]
        self._hooks = [ActivationHooks(chunk, paired) for chunk in self._chunks]

    def module(self, chunk: int) -> nn.Module:
        return self._chunks[chunk]
