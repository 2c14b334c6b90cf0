"""A frozen model in Megatron's layers, spread over the ranks as the student is."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from megatron.core import parallel_state
from nemo.collections import llm
from torch import nn

from nemo_kd.backends.base import FrozenModel, ModelFiles
from nemo_kd.backends.megatron.generator import MegatronGenerator
from nemo_kd.backends.sampling import Generator
from nemo_kd.config.schema import ParallelConfig
from nemo_kd.losses import Head
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import UNEVEN_SPLITS, build
from nemo_kd.modeling.forward import run_output_layer
from nemo_kd.modeling.hooks import ActivationHooks, advance
from nemo_kd.modeling.loading import Checked
from nemo_kd.modeling.nemo_config import config_in_layout
from nemo_kd.modeling.payload import TEACHER, Slot, States
from nemo_kd.modeling.spec import ModelSpec, PathLike

# All that it takes from the student. Its architecture is its own.
_SHARED_SETTINGS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("context_parallel_size", "expert_tensor_parallel_size", "sequence_parallel"),
    *("params_dtype", "pipeline_dtype", "bf16"),
    "attention_backend",  # Megatron keeps it in the environment, which both share
    "vocab_size",  # so that both vocabularies split at the same ids; the rows that this adds or drops are padding
)


class MegatronModel(FrozenModel):
    def __init__(self, config: llm.GPTConfig, weights: PathLike | None, slot: Slot = TEACHER) -> None:
        self._config, self._weights, self._slot = config, weights, slot
        self.width = config.hidden_size

    @classmethod
    def of(cls, files: ModelFiles, parallel: ParallelConfig, length: int, slot: Slot) -> "MegatronModel":
        assert files.weights
        return cls(config_in_layout(files.architecture, parallel, files.dtype, length), Checked(files.weights), slot)

    def load(self, like: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        role, config = self._slot.model, copy.copy(self._config)
        vars(config).update({name: getattr(like.config, name) for name in _SHARED_SETTINGS})
        vars(config).update({name: getattr(llm.GPTConfig, name) for name in UNEVEN_SPLITS})
        expert_ranks = parallel_state.get_expert_model_parallel_world_size()
        config.expert_model_parallel_size = expert_ranks if config.num_moe_experts else 1
        config.perform_initialization = False
        spec = replace(like, role=role, config=config, weights=self._weights, transforms=(), paired=paired)
        self._chunks = nn.ModuleList(build(spec, strategy)).requires_grad_(False).eval().cuda().to(config.params_dtype)
        self._hooks = [ActivationHooks(chunk, paired) for chunk in self._chunks]

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        return advance(self._chunks[chunk], self._hooks[chunk], self._slot, states, batch)

    def head(self, states: States, batch: Batch) -> Head:
        return run_output_layer(self._chunks[-1], states[self._slot], batch)

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return MegatronGenerator(list(self._chunks), vocab_size, stop_tokens, batch_size)

    def paired_layers(self, chunk: int) -> list[str]:
        return self._hooks[chunk].names

    def module(self, chunk: int) -> nn.Module:
        return self._chunks[chunk]
