"""NeMo's description of a model, made from ours."""

import dataclasses
from typing import Any

import torch
from megatron.core.transformer.enums import AttnBackend
from nemo.collections import llm
from nemo.collections.llm.fn.activation import openai_gelu, squared_relu
from nemo.collections.llm.gpt.model.llama import Llama31Config
from nemo.collections.llm.gpt.model.ssm import SSMConfig

from nemo_kd.architecture import Architecture
from nemo_kd.errors import UserError

_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": openai_gelu,
    "relu": torch.nn.functional.relu,
    "squared_relu": squared_relu,
}
# Fusions belong to the run, and NeMo's classes turn on some that raise without Transformer Engine.
UNFUSED = dict.fromkeys(
    (
        "apply_rope_fusion",
        "bias_activation_fusion",
        "bias_dropout_fusion",
        "cross_entropy_loss_fusion",
        "gradient_accumulation_fusion",
        "masked_softmax_fusion",
        "persist_layer_norm",
    ),
    False,
)


def gpt_config(architecture: Architecture, **run_settings: Any) -> llm.GPTConfig:
    """Made of NeMo's own classes and functions, so that a context saved from it opens in stock NeMo."""
    known = {
        field.name for field in dataclasses.fields(SSMConfig if architecture.hybrid_override_pattern else llm.GPTConfig)
    }
    settings = {name: value for name, value in vars(architecture).items() if name in known}
    settings |= UNFUSED | {
        "activation_func": _ACTIVATIONS[architecture.activation],
        "seq_length": architecture.max_positions,
        "window_size": (architecture.sliding_window - 1, 0) if architecture.sliding_window else None,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    if architecture.num_moe_experts:
        settings |= {"moe_aux_loss_coeff": 0.01, "moe_token_dispatcher_type": "alltoall"}
    if architecture.hybrid_override_pattern:
        if architecture.rope_scaling:
            raise UserError("Megatron's Mamba stack has no rope_scaling. Set student.architecture.rope_scaling=null.")
        precision = {"params_dtype": torch.float32, "bf16": False, "attention_backend": AttnBackend.auto}
        config = SSMConfig(is_hybrid_model=True, **settings | precision | run_settings)
        config.vocab_size = architecture.vocab_size
        return config
    if scaling := architecture.rope_scaling:
        return Llama31Config(
            scale_factor=scaling.factor,
            low_freq_factor=scaling.low_freq_factor,
            high_freq_factor=scaling.high_freq_factor,
            old_context_len=scaling.original_length,
            **settings | run_settings,
        )
    return llm.GPTConfig(**settings | run_settings)
