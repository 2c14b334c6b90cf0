"""LoRA on a `transformers` model with Llama's names, for the reference."""

from functools import partial
from typing import Any

from torch import Tensor, tensor

from nemo_kd.checkpoints.scratch import first_matrix
from nemo_kd.config.models import LoraConfig

_MODULES = {
    "linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "linear_proj": ("self_attn.o_proj",),
    "linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "linear_fc2": ("mlp.down_proj",),
}


class Adapters:
    """The layers that Megatron fuses share their first matrix."""

    def __init__(self, model: Any, lora: LoraConfig, seed: int) -> None:
        self._model, self._scale, self._pairs = model.requires_grad_(False), lora.scale, {}
        for layer in range(model.config.num_hidden_layers):
            for target in lora.targets_in(has_experts=hasattr(model.config, "num_experts_per_tok")):
                names = [f"model.layers.{layer}.{module}" for module in _MODULES[target]]
                inputs = model.get_submodule(names[0]).in_features
                first = first_matrix(lora.rank or 0, inputs, seed, layer, target).to(model.dtype).requires_grad_()
                for name in names:
                    linear = model.get_submodule(name)
                    self._pairs[name] = first, first.new_zeros(linear.out_features, len(first), requires_grad=True)
                    linear.register_forward_hook(partial(self._add, name))
        self._tokens, self._rows = tensor(sorted(map(int, lora.tokens or ()))), dict[str, Tensor]()
        for name in ("model.embed_tokens", "lm_head") if lora.tokens else ():
            layer, is_tied = model.get_submodule(name), name == "lm_head" and model.config.tie_word_embeddings
            if not is_tied:
                self._rows[name] = layer.weight[self._tokens].requires_grad_()
            layer.register_forward_hook(partial(self._with_rows, "model.embed_tokens" if is_tied else name))

    def trained(self) -> list[Tensor]:
        return [*dict.fromkeys(matrix for pair in self._pairs.values() for matrix in pair), *self._rows.values()]

    def exported(self) -> dict[str, Tensor]:
        """The merged weights under their names in `hf/`, and the matrices under theirs in `adapter/`."""
        weights = {}
        for name, (first, second) in self._pairs.items():
            weights[f"{name}.weight"] = self._model.get_submodule(name).weight + self._scale * second @ first
            weights[f"base_model.model.{name}.lora_A.weight"] = first
            weights[f"base_model.model.{name}.lora_B.weight"] = second
        for name, rows in self._rows.items():
            weights[f"{name}.weight"] = self._merged(name)
            weights[f"base_model.model.{name}.token_adapter.trainable_tokens_delta"] = rows
        return weights

    def _merged(self, name: str) -> Tensor:
        return self._model.get_submodule(name).weight.index_copy(0, self._tokens, self._rows[name])

    def _with_rows(self, name: str, module: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        (given,), weight = inputs, self._merged(name)
        return given @ weight.T if given.is_floating_point() else weight[given]

    def _add(self, name: str, module: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        first, second = self._pairs[name]
        return output + self._scale * inputs[0] @ first.T @ second.T
