"""Qwen2-MoE: a Qwen2 whose MLPs are mixtures of experts, each beside a shared expert with a gate."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, qwen3_moe, rope
from nemo_kd.architecture.families.family import ConfigJson, Family
from nemo_kd.architecture.settings import ArchFields, Settings

_OURS, _THEIRS = "mlp.shared_experts.", "mlp.shared_expert."
MODULES = qwen3_moe.MODULES | llama.in_each_layer(
    {
        _OURS + "linear_fc1": (_THEIRS + "gate_proj", _THEIRS + "up_proj"),
        _OURS + "linear_fc2": (_THEIRS + "down_proj",),
        _OURS + "gate": ("mlp.shared_expert_gate",),
    }
)


def read_config(config: Settings) -> ArchFields:
    # Which of its layers would have the window differs between the kernels and releases of transformers.
    config.allow_only({"use_sliding_window": False, "decoder_sparse_step": 1, "mlp_only_layers": []})
    config.get("sliding_window")
    own = {
        "add_qkv_bias": config.flag("qkv_bias", True),
        "ffn_hidden_size": config.integer("moe_intermediate_size", 1408),
        "moe_shared_expert_intermediate_size": config.integer("shared_expert_intermediate_size", 5632),
        "num_moe_experts": config.integer("num_experts", 60),
        "moe_router_topk": config.integer("num_experts_per_tok", 4),
        "moe_router_pre_softmax": not config.flag("norm_topk_prob", False),
    }
    return llama.read_decoder(config) | rope.read_rope(config) | own


def write_config(arch: Architecture) -> ConfigJson:
    own = {"qkv_bias": arch.add_qkv_bias, "shared_expert_intermediate_size": arch.moe_shared_expert_intermediate_size}
    return llama.write_decoder(arch) | rope.write_rope(arch) | qwen3_moe.write_experts(arch) | own


FAMILY = Family("qwen2_moe", "Qwen2Moe", read_config, write_config, MODULES)
