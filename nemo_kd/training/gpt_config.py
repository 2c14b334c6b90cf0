"""NeMo's description of a model, made from ours."""

import dataclasses
from typing import Any

import torch
from nemo.collections import llm
from nemo.collections.llm.fn.activation import openai_gelu, squared_relu
from nemo.collections.llm.gpt.model.llama import Llama31Config

from nemo_kd.architecture import Architecture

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
    known = {field.name for field in dataclasses.fields(llm.GPTConfig)}
    settings = {name: value for name, value in vars(architecture).items() if name in known}
    settings |= UNFUSED | {
        "activation_func": _ACTIVATIONS[architecture.activation],
        "seq_length": architecture.max_positions,
        "window_size": (architecture.sliding_window - 1, 0) if architecture.sliding_window else None,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    if scaling := architecture.rope_scaling:
        return Llama31Config(
            scale_factor=scaling.factor,
            low_freq_factor=scaling.low_freq_factor,
            high_freq_factor=scaling.high_freq_factor,
            old_context_len=scaling.original_length,
            **settings | run_settings,
        )
    return llm.GPTConfig(**settings | run_settings)
