"""Which matrices each of Megatron's fused and split weights holds, so that FP8 scales them as `transformers` would."""

import re
from collections.abc import Iterator
from typing import Any

from megatron.core import parallel_state
from torch import nn

from nemo_kd.architecture.tensors import split_axis
from nemo_kd.backends.fp8 import MatrixLayout


def linear_weights(layer: Any) -> Iterator[tuple[nn.Parameter, MatrixLayout]]:
    """A router is split along no axis, and so stays as it is."""
    config = layer.config
    for own_name, weight in layer.named_parameters():
        name = re.sub(r"\.weight\d+$", ".weight", own_name)  # the engine numbers those of grouped experts
        if weight.ndim != 2 or (axis := split_axis(name)) is None:
            continue
        sections, repeats = [len(weight)], 1
        if name.endswith("linear_qkv.weight"):
            head = config.kv_channels
            sections = [config.num_attention_heads // config.num_query_groups * head, head, head]
            repeats = len(weight) // sum(sections)
        elif name.endswith("linear_fc1.weight") and config.gated_linear_unit:
            sections = [len(weight) // 2] * 2
        elif name.endswith("mixer.in_proj.weight"):
            mixer = layer.mixer
            inner, state = mixer.d_inner_local_tp, mixer.ngroups_local_tp * mixer.d_state
            sections = [inner, inner, state, state, mixer.nheads_local_tp]
        yield weight, MatrixLayout(sections, repeats, axis, parallel_state.get_tensor_model_parallel_group())
