"""Qwen3-MoE: a Qwen3 whose MLPs are mixtures of experts."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, mistral, qwen2, qwen3, rope
from nemo_kd.architecture.families.family import ConfigJson, Family
from nemo_kd.architecture.settings import ArchFields, Settings

_EXPERT = "mlp.experts.{}."
MODULES = qwen3.MODULES | llama.in_each_layer(
    {
        "mlp.router": ("mlp.gate",),
        "mlp.experts.local_experts.{}.linear_fc1": (_EXPERT + "gate_proj", _EXPERT + "up_proj"),
        "mlp.experts.local_experts.{}.linear_fc2": (_EXPERT + "down_proj",),
    }
)


def read_config(config: Settings) -> ArchFields:
    config.allow_only({"attention_bias": False, "decoder_sparse_step": 1, "mlp_only_layers": []})
    own = {
        "qk_layernorm": True,
        "ffn_hidden_size": config.integer("moe_intermediate_size", 768),
        "num_moe_experts": config.integer(config.spelling("num_local_experts", "num_experts"), 128),
        "moe_router_topk": config.integer("num_experts_per_tok", 8),
        "moe_router_pre_softmax": not config.flag("norm_topk_prob", False),
    }
    window = mistral.read_window(config, ["sliding_attention"] if config.flag("use_sliding_window") else [])
    return llama.read_decoder(config) | rope.read_rope(config) | window | own


def write_config(arch: Architecture) -> ConfigJson:
    return qwen2.write_config(arch) | write_experts(arch)


def write_experts(arch: Architecture) -> ConfigJson:
    return {
        "moe_intermediate_size": arch.ffn_hidden_size,
        "num_experts": arch.num_moe_experts,
        "num_experts_per_tok": arch.moe_router_topk,
        "norm_topk_prob": not arch.moe_router_pre_softmax,
    }


FAMILY = Family("qwen3_moe", "Qwen3Moe", read_config, write_config, MODULES)
