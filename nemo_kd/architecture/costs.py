"""A model's size, and the arithmetic that it can't avoid."""

import functools
import math

from nemo_kd.architecture.description import ATTENTION, Architecture
from nemo_kd.architecture.tensors import tensor_shapes


@functools.singledispatch
def parameter_count(arch: Architecture) -> int:
    return sum(map(math.prod, tensor_shapes(arch).values()))


def forward_flops(arch: Architecture, seq_length: int) -> float:
    """For one token: its matrix products, the output layer's among them, and the causal half of attention."""
    attending = (layer for layer in range(arch.num_layers) if ATTENTION in arch.blocks(layer))
    windows = (min(arch.window(layer) or seq_length, seq_length) for layer in attending)
    keys = sum(window * (1 - window / (2 * seq_length)) for window in windows)  # on average
    return 2 * multiplied_parameters(arch) + 4 * keys * arch.num_attention_heads * arch.kv_channels


@functools.singledispatch
def multiplied_parameters(arch: Architecture) -> float:
    """Those that a token is multiplied with: not the embedding's, nor idle experts'."""
    weights = float(arch.vocab_size * arch.hidden_size)
    for name, shape in tensor_shapes(arch).items():
        if name.startswith("decoder.") and len(shape) == 2:
            share = arch.moe_router_topk / (arch.num_moe_experts or 1) if ".experts." in name else 1
            weights += share * math.prod(shape)
    return weights


def step_flops(student: Architecture, teacher: Architecture | None, seq_length: int, frozen: bool = False) -> float:
    """For one token: the student forward and backward, and the teacher forward. `frozen` weights get no gradient."""
    ours = 3 * forward_flops(student, seq_length) - 2 * multiplied_parameters(student) * frozen
    return ours + (forward_flops(teacher, seq_length) if teacher else 0)
