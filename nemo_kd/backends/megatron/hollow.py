"""A native model with no weights, in torch's own layers."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from nemo_kd.architecture import Architecture
from nemo_kd.backends.hollow import Experts, HollowModel, without_weights
from nemo_kd.backends.megatron.decoder import MegatronGenerator
from nemo_kd.backends.sampling import Generator
from nemo_kd.config.schema import ParallelConfig
from nemo_kd.losses.targets import CappedHead, Head
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import build
from nemo_kd.modeling.forward import output_weight, run_layers
from nemo_kd.modeling.spec import ModelSpec, config_in_layout


class HollowMegatron(HollowModel):
    is_sequence_first = True

    def __init__(self, arch: Architecture) -> None:
        config = config_in_layout(arch, ParallelConfig(), torch.float32, arch.short_length)
        config.perform_initialization = False
        with without_weights():
            (self.module,) = build(ModelSpec(role="teacher", config=config, local_layers=True), None)
        self.width, self._cap = arch.hidden_size, arch.final_logit_softcapping

    def final_states(self, tokens: Tensor) -> Tensor:
        columns = {"tokens": tokens, "labels": tokens, "loss_mask": torch.ones_like(tokens)}
        batch = Batch.from_loader(columns | {"position_ids": torch.arange(tokens.size(1)).expand_as(tokens)}, False)
        return run_layers(self.module, None, batch).flatten(0, 1)

    def head(self, final: Tensor) -> Head:
        tied = output_weight(self.module)
        head = Head(final, self.module.output_layer.weight if tied is None else tied)
        return CappedHead(*head, self._cap) if self._cap else head

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return MegatronGenerator([self.module], vocab_size, stop_tokens, batch_size, holds_its_weights=False)

    def experts(self, layer: Any) -> Experts | None:
        return _MegatronExperts(layer.mlp) if self.module.config.num_moe_experts else None


class _MegatronExperts(Experts):
    def __init__(self, mixture: Any) -> None:
        self._router, self._experts = mixture.router, mixture.experts.local_experts
        self.count = len(self._experts)

    def watching(self, seen: dict[str, Tensor]) -> AbstractContextManager[object]:
        return self._router.register_forward_hook(lambda _, given, out: seen.update(inputs=given[0], gates=out[0]))

    def activations(self, expert: int, inputs: Tensor) -> Tensor:
        kept: list[Tensor] = []

        def keep(_: object, given: tuple[Tensor]) -> tuple[Tensor]:
            kept.append(given[0])
            return (given[0][:0],)

        with self._experts[expert].linear_fc2.register_forward_pre_hook(keep):
            self._experts[expert](inputs)
        return kept[0]

    def writer(self, expert: int) -> tuple[Tensor, Tensor, Tensor | None]:
        linear = self._experts[expert].linear_fc2
        return linear.weight, linear.weight, linear.bias
