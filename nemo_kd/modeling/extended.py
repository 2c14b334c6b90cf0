"""What NeMo's `GPTConfig` has no setting for. It is added to the built layers, and so works with any layer spec.

The checkpoints of such models name `ExtendedGPTConfig` by this path, which therefore has to stay.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.utils import is_layer_window_attention
from nemo.collections import llm
from torch import Tensor, nn

from nemo_kd.architecture.rotary import RopeScaling, frequencies
from nemo_kd.modeling.attention import Attention
from nemo_kd.portable.layers import Norm


@dataclass
class ExtendedGPTConfig(llm.GPTConfig):
    """The fields are those of `Architecture`. A shared expert has a gate."""

    rope_scaling: RopeScaling | None = None
    local_rotary_base: float | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    scales_embedding: bool = False
    post_norms: bool = False
    longest_sequence: int = 0  # LongRoPE takes its long factors if this is beyond the original length

    def configure_model(self, tokenizer: Any, *args: Any, **options: Any) -> Any:
        model = super().configure_model(tokenizer, *args, **options)
        if model.pre_process and self.scales_embedding:
            # Gemma was trained with the scale rounded to its weights' type.
            scale = torch.tensor(self.hidden_size**0.5, dtype=self.params_dtype, device="cpu").item()
            model.embedding.register_forward_hook(partial(_scaled, scale))
        if model.post_process and self.final_logit_softcapping:
            model.output_layer.register_forward_hook(partial(_capped, self.final_logit_softcapping))
        if self.position_embedding_type == "rope":
            self._stretch_positions(model)
        for layer in model.decoder.layers:
            attention = layer.self_attention
            if self.attn_logit_softcapping and type(attention.core_attention) is not Attention:
                attention.core_attention = Attention(
                    self, layer.layer_number, self.softmax_scale, attention.pg_collection
                )
            for linear in (attention.linear_proj, layer.mlp.linear_fc2) if self.post_norms else ():
                linear.post_layernorm = Norm(self, self.hidden_size)
                linear.register_forward_hook(_normalized)
            if self.moe_shared_expert_intermediate_size:
                self._add_gate(layer.mlp.shared_experts)
        return model

    def _stretch_positions(self, model: Any) -> None:
        rotary, channels = model.rotary_pos_emb, int(self.kv_channels * self.rotary_percent)
        rates = frequencies(channels, self.rotary_base, self.rope_scaling, self.longest_sequence)
        rotary.inv_freq = rotary.inv_freq.new_tensor(rates)
        # The factor belongs to queries and keys alike, and gives the same scores if the queries take both.
        gains = torch.ones(self.kv_channels, device=torch.cuda.current_device())
        gains[:channels] = factor = self.rope_scaling.attention_factor**2 if self.rope_scaling else 1
        for layer in model.decoder.layers:
            attention, number = layer.self_attention, layer.layer_number
            if self.local_rotary_base and is_layer_window_attention(
                self.window_size, self.window_attn_skip_freq, number
            ):
                local, stretch = frequencies(channels, self.local_rotary_base), self.seq_len_interpolation_factor or 1
                ratios = gains.new_tensor([stretch * own / usual for own, usual in zip(local, rates, strict=True)])
                ratios = ratios.repeat_interleave(2) if self.rotary_interleaved else ratios.repeat(2)
                attention.register_forward_pre_hook(partial(_with_own_angles, ratios), with_kwargs=True)
            elif factor != 1 and not (self.no_rope_freq and self.no_rope_freq[number - 1]):
                attention.q_layernorm = attention.q_layernorm or nn.Identity()
                attention.q_layernorm.register_forward_hook(partial(_scaled, gains))

    def _add_gate(self, expert: Any) -> None:
        """Megatron's class knows the gate, and its specs never ask for it."""
        weight = torch.zeros(1, self.hidden_size, dtype=self.params_dtype, device=torch.cuda.current_device())
        expert.use_shared_expert_gate, expert.gate_weight = True, nn.Parameter(weight)
        expert.gate_weight.sequence_parallel = self.sequence_parallel


def _scaled(scale: Tensor | float, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return (output * scale).to(output.dtype)


def _capped(cap: float, module: nn.Module, inputs: object, output: tuple[Tensor, None]) -> tuple[Tensor, None]:
    return (output[0] / cap).tanh() * cap, None


def _normalized(linear: Any, inputs: object, output: tuple[Tensor, Tensor | None]) -> tuple[Tensor, None]:
    hidden, bias = output
    return linear.post_layernorm(hidden if bias is None else hidden + bias), None


def _with_own_angles(ratios: Tensor, module: nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """An angle is a position times a rate, so another rate is a factor on it."""
    angles = options["rotary_pos_emb"]
    return args, options | {"rotary_pos_emb": angles * ratios}
