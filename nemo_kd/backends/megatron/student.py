"""A student in Megatron's layers."""

from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.router import TopKRouter
from nemo.collections import llm
from torch import Tensor

from nemo_kd.backends.base import ModelFiles, TrainedModel
from nemo_kd.backends.megatron.model import InMegatron
from nemo_kd.config.schema import RunConfig
from nemo_kd.losses.head import TrainedRows
from nemo_kd.modeling.balancing import with_router_loss
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import build
from nemo_kd.modeling.forward import ActivationHooks
from nemo_kd.modeling.lora import output_rows
from nemo_kd.modeling.payload import ROUTER_LOSS, STUDENT, States
from nemo_kd.modeling.spec import ModelChunk, ModelSpec, config_in_layout

_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


class MegatronStudent(InMegatron, TrainedModel):
    def __init__(self, config: llm.GPTConfig) -> None:
        self.config, self._slot, self.balances_experts = config, STUDENT, bool(config.num_moe_experts)

    @classmethod
    def of(cls, files: ModelFiles, run: RunConfig) -> "MegatronStudent":
        settings = run.student.model_dump(include={"hidden_dropout", "attention_dropout"})
        settings |= _RECOMPUTE[run.parallel.recompute] | {"gradient_accumulation_fusion": True}
        settings |= {"moe_aux_loss_coeff": run.student.router_weight} if files.architecture.num_moe_experts else {}
        return cls(config_in_layout(files.architecture, run.parallel, files.dtype, run.data.seq_length, **settings))

    def build(self, spec: ModelSpec, strategy: Any) -> list[ModelChunk]:
        self._chunks = build(spec, strategy)
        self._routers = list(map(_hook_routers, self._chunks))
        self._hooks = [ActivationHooks(chunk, spec.paired) for chunk in self._chunks]
        return list(self._chunks)

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        with self._routers[chunk].recording() as logits:
            found = super().advance(chunk, states, batch)
        if logits and self._chunks[chunk].training:
            config = self._chunks[chunk].config
            hidden, logits = self._routers[chunk].connect(found[STUDENT], logits)
            settings = (config.moe_router_topk, config.moe_aux_loss_coeff)
            found[STUDENT], loss = with_router_loss(hidden, list(logits.values()), batch, *settings)
            found[ROUTER_LOSS] = loss / config.num_layers
        return found

    def trained_rows(self) -> TrainedRows | None:
        return output_rows(self._chunks[-1])


class _Router(TopKRouter):
    """Shows its logits, and leaves the balancing to `with_router_loss`."""

    def __init__(self, router: TopKRouter) -> None:
        super().__init__(router.config, get_default_pg_collection())
        self.weight, self.bias, self.layer_number = router.weight, router.bias, router.layer_number
        self.expert_bias = router.expert_bias
        self.logits = torch.nn.Identity()  # for a hook

    def gating(self, hidden: Tensor) -> Tensor:
        return self.logits(super().gating(hidden))

    def is_aux_loss_enabled(self) -> bool:
        return False


def _hook_routers(chunk: ModelChunk) -> ActivationHooks:
    names = []
    for layer in chunk.decoder.layers:
        if isinstance(getattr(layer, "mlp", None), MoELayer):
            layer.mlp.router = _Router(layer.mlp.router)
            names.append(f"decoder.layers.{layer.layer_number - 1}.mlp.router.logits")
    return ActivationHooks(chunk, names)
