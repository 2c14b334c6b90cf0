"""Random architectures through random chains of formats and layouts."""

import random

import pytest
import torch

from nemo_kd.architecture import Llama3RopeScaling
from nemo_kd.architecture.dialects.megatron import ignored_settings
from nemo_kd.architecture.rotary import YarnScaling
from nemo_kd.checkpoints import Layout, has_hf_class, open_model, write_hf, write_megatron, write_nemo
from tests.checkpoints.helpers import assert_same, random_model, small_architecture

LLAMA3 = Llama3RopeScaling(factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_length=8192)
UNGATED = {"gated_linear_unit": False, "normalization": "LayerNorm"}
MAMBA = {"mamba_state_dim": 4, "mamba_head_dim": 4, "mamba_num_groups": 2}
STYLES = [
    {},
    {"rope_scaling": LLAMA3, "rotary_base": 500000.0},
    {"sliding_window": 7},
    {"add_qkv_bias": True},
    {"qk_layernorm": True},
    UNGATED | {"activation": "squared_relu", "layernorm_zero_centered_gamma": True, "rotary_percent": 0.5},
    UNGATED | {"activation": "gelu_tanh", "add_bias_linear": True, "position_embedding_type": "learned_absolute"},
    {"num_moe_experts": 4},
    {"num_moe_experts": 2, "qk_layernorm": True, "moe_router_pre_softmax": True, "moe_router_topk": 1},
    {"sliding_window": 7, "full_attention_layers": (0,), "layers_without_rope": (0,)},
    {"rope_scaling": YarnScaling(factor=4.0, original_length=8, attention_factor=1.3, truncate=False)},
    {"num_moe_experts": 2, "moe_shared_expert_intermediate_size": 20, "add_qkv_bias": True},
    MAMBA | {"hybrid_override_pattern": "M"},
    MAMBA | {"hybrid_override_pattern": "M*-M"},
]
ODDITIES = {
    "normalization": ["RMSNorm", "LayerNorm"],
    "activation": ["silu", "gelu", "gelu_tanh", "relu", "squared_relu"],
    "gated_linear_unit": [False, True],
    "add_bias_linear": [True],
    "position_embedding_type": ["rope", "learned_absolute", "none"],
    "rotary_interleaved": [True],
    "seq_len_interpolation_factor": [2.0],
    "layernorm_epsilon": [1e-6],
}


def draw_model(draw):
    layers, groups, channels = draw.choice([1, 2, 4]), draw.choice([1, 2, 4]), draw.choice([4, 8])
    heads = groups * draw.choice([1, 1, 3])
    fields = {
        "num_layers": layers,
        "hidden_size": draw.choice([16, heads * channels, heads * channels]),
        "ffn_hidden_size": draw.choice([8, 12, 18]),
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "kv_channels": channels,
        "vocab_size": draw.choice([7, 50, 128, 131]),
        "share_embeddings_and_output_weights": draw.random() < 0.5,
    } | draw.choice(STYLES)
    fields |= {name: draw.choice(ODDITIES[name]) for name in draw.sample(list(ODDITIES), draw.choice([0, 0, 1, 3]))}
    if "moe_shared_expert_intermediate_size" in fields:
        fields["add_bias_linear"] = False
    if pattern := fields.get("hybrid_override_pattern"):
        fields["hybrid_override_pattern"] = (pattern * layers)[:layers]
    arch, hidden = small_architecture(**fields), fields["hidden_size"]
    pooler = {"dense1.weight": (hidden, hidden), "dense1.bias": (hidden,), "dense2.weight": (3, hidden)}
    pooler = {f"pooler_head.{name}": shape for name, shape in (pooler | {"dense2.bias": (3,)}).items()}
    head = draw.choice([{}, {}, {}, pooler, {"rm_head.weight": (2, hidden), "rm_head.bias": (2,)}])
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
    return random_model(arch, dtype=dtype, kind="reward" if head else "lm", head=head, seed=draw.randrange(2**31))


def draw_writer(draw, model):
    arch = model.architecture
    writers = [write_nemo]
    if has_hf_class(arch) and model.kind == "lm":
        writers += 3 * [lambda model, folder: write_hf(model, folder, shard_bytes=draw.choice([2000, 10**9]))]
    for names in ("legacy", "local", "transformer_engine"):
        if not ignored_settings(arch, legacy=names == "legacy"):
            sizes = (arch.num_query_groups, arch.ffn_hidden_size, arch.mamba_num_groups, arch.hidden_size)
            tp = draw.choice([n for n in (1, 2, 4) if not any(size % n for size in sizes)])
            pp = draw.choice([n for n in (1, 2, 4) if arch.num_layers % n == 0])
            vpp = draw.choice([1, 2]) if (pp, arch.num_layers, arch.hybrid_override_pattern) == (2, 4, None) else 1
            ep = draw.choice([1, 2]) if arch.num_moe_experts else 1
            layout = Layout(tp=tp, pp=pp, vpp=vpp, ep=ep, names=names, iteration=draw.choice(["release", 7]))
            writers.append(lambda model, folder, layout=layout: write_megatron(model, folder, layout))
    return draw.choice(writers)


@pytest.mark.parametrize("seed", range(80))
def test_tensors_come_back_bit_for_bit(tmp_path, seed):
    draw = random.Random(seed)
    model = original = draw_model(draw)
    for step in range(3):
        draw_writer(draw, model)(model, tmp_path / str(step))
        model = open_model(tmp_path / str(step))
    assert_same(model, original)
