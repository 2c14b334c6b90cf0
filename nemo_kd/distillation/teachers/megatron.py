"""A frozen model in Megatron's layers, spread over the ranks as the student is."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
from megatron.core import parallel_state
from nemo.collections import llm
from torch import nn

from nemo_kd.backends.megatron.generator import MegatronGenerator
from nemo_kd.backends.sampling import Generator
from nemo_kd.distillation.hooks import ActivationHooks, advance
from nemo_kd.distillation.payload import TEACHER, Slot, States
from nemo_kd.distillation.teachers.base import Teacher
from nemo_kd.losses import Head
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import UNEVEN_SPLITS, build
from nemo_kd.modeling.forward import run_output_layer
from nemo_kd.modeling.spec import ModelSpec, PathLike

# All that the teacher takes from the student. Its architecture is its own.
_SHARED_SETTINGS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("context_parallel_size", "expert_tensor_parallel_size", "sequence_parallel"),
    *("params_dtype", "pipeline_dtype", "bf16"),
    "attention_backend",  # Megatron keeps it in the environment, which both share
    "vocab_size",  # so that both vocabularies split at the same ids; the rows that this adds or drops are padding
)


class MegatronTeacher(Teacher):
    def __init__(self, config: llm.GPTConfig, weights: PathLike | None, slot: Slot = TEACHER) -> None:
        """`evaluate` runs the model that it measures in this way too, in the student's slot."""
        self._config, self._weights, self._slot = config, weights, slot
        self.width = config.hidden_size

    def load(self, student: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        role, config = self._slot.model, copy.copy(self._config)
        vars(config).update({name: getattr(student.config, name) for name in _SHARED_SETTINGS})
        vars(config).update({name: getattr(llm.GPTConfig, name) for name in UNEVEN_SPLITS})
        expert_ranks = parallel_state.get_expert_model_parallel_world_size()
        config.expert_model_parallel_size = expert_ranks if config.num_moe_experts else 1
        config.perform_initialization = False
        spec = replace(student, role=role, config=config, weights=self._weights, transforms=(), paired=paired)
        self._chunks = nn.ModuleList(build(spec, strategy)).requires_grad_(False).eval().cuda().to(config.params_dtype)
        self._hooks = [ActivationHooks(chunk, paired) for chunk in self._chunks]

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        return advance(self._chunks[chunk], self._hooks[chunk], self._slot, states, batch)

    def targets(self, states: States, batch: Batch) -> Head:
        return run_output_layer(self._chunks[-1], states[self._slot], batch)

    def writer(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return MegatronGenerator(list(self._chunks), vocab_size, stop_tokens, batch_size)

    def paired_layers(self, chunk: int) -> list[str]:
        return self._hooks[chunk].names

    def module(self, chunk: int) -> nn.Module:
        return self._chunks[chunk]


def teacher_provider(config: llm.GPTConfig, ckpt_path: PathLike, tokenizer: Any, trainer: pl.Trainer) -> nn.Module:
    """The frozen teacher's share of this rank: a Megatron model, or under interleaving a `ModuleList` of its chunks.

    `ckpt_path` names a model in any format. Every tensor must match, whatever the strategy's `ckpt_load_strictness`.
    """
    chunks = build(ModelSpec(role="teacher", config=config, weights=ckpt_path, tokenizer=tokenizer), trainer.strategy)
    return (chunks[0] if len(chunks) == 1 else nn.ModuleList(chunks)).requires_grad_(False).eval()
