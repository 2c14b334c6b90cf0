"""A model of `transformers` with no weights."""

import json
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nemo_kd.backends import anatomy
from nemo_kd.backends.hollow import Experts, HollowModel, without_weights
from nemo_kd.backends.sampling import Generator
from nemo_kd.backends.transformers.architecture import TransformersArchitecture
from nemo_kd.backends.transformers.generator import TransformersGenerator
from nemo_kd.backends.transformers.opening import without_quantization
from nemo_kd.backends.transformers.running import TransformersModel
from nemo_kd.losses import Head


class HollowTransformers(HollowModel):
    is_sequence_first = False

    def __init__(self, arch: TransformersArchitecture) -> None:
        kind, config = arch.class_and_config(without_quantization(json.loads(arch.config_json)))
        with without_weights():
            self.module = kind._from_config(config, dtype=torch.float32)
        self.module.generation_config = type(self.module.generation_config)()
        self.width, self._name = arch.state_width, f"the {arch.model_type} to prune"

    @cached_property
    def _model(self) -> TransformersModel:
        """Its trials need the weights."""
        return TransformersModel(self.module, torch.float32, self._name)

    def final_states(self, tokens: Tensor) -> Tensor:
        return self._model.final_states(tokens)

    def head(self, final: Tensor) -> Head:
        return self._model.head(final, self._model.weight())

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return TransformersGenerator(self._model, vocab_size, stop_tokens, batch_size, holds_its_weights=False)

    def experts(self, layer: Any) -> Experts | None:
        experts = layer.get_submodule(name) if (name := anatomy.experts_name(layer)) else None
        return _StackedExperts(experts) if anatomy.are_stacked(experts) else None


class _StackedExperts(Experts):
    def __init__(self, experts: Any) -> None:
        self._experts, self.count = experts, len(experts.down_proj)

    def watching(self, seen: dict[str, Tensor]) -> AbstractContextManager[object]:
        def keep(_: object, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            inputs, picks, gates = (*args, *kwargs.values())
            seen.update(inputs=inputs, gates=gates.new_zeros(len(gates), self.count).scatter_(1, picks, gates))

        return self._experts.register_forward_pre_hook(keep, with_kwargs=True)

    def activations(self, expert: int, inputs: Tensor) -> Tensor:
        experts = self._experts
        _, matrix, bias = self._parts("gate_up_proj" if experts.has_gate else "up_proj", expert)
        read = torch.nn.functional.linear(inputs, matrix, bias)
        return experts._apply_gate(read) if experts.has_gate else experts.act_fn(read)

    def writer(self, expert: int) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._parts("down_proj", expert)

    def _parts(self, name: str, expert: int) -> tuple[Tensor, Tensor, Tensor | None]:
        experts = self._experts
        weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias")[expert] if experts.has_bias else None
        return weight, weight[expert].T if experts.is_transposed else weight[expert], bias
