"""Mixtral: a Mistral whose MLPs are mixtures of experts."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, mistral, rope
from nemo_kd.architecture.families.family import ConfigJson, Family
from nemo_kd.architecture.settings import ArchFields, Settings

_EXPERT = "block_sparse_moe.experts.{}."
MODULES = llama.MODULES | llama.in_each_layer(
    {
        "mlp.router": ("block_sparse_moe.gate",),
        "mlp.experts.local_experts.{}.linear_fc1": (_EXPERT + "w1", _EXPERT + "w3"),
        "mlp.experts.local_experts.{}.linear_fc2": (_EXPERT + "w2",),
    }
)


def read_config(config: Settings) -> ArchFields:
    own = {
        "layernorm_epsilon": config.number("rms_norm_eps", 1e-5),
        "sliding_window": config.integer("sliding_window"),
        "num_moe_experts": config.integer(config.spelling("num_local_experts", "num_experts"), 8),
        "moe_router_topk": config.integer("num_experts_per_tok", 2),
    }
    return llama.read_decoder(config) | rope.read_rope(config, default_base=1e6) | own


def write_config(arch: Architecture) -> ConfigJson:
    experts = {"num_local_experts": arch.num_moe_experts, "num_experts_per_tok": arch.moe_router_topk}
    return mistral.write_config(arch) | experts


FAMILY = Family("mixtral", "Mixtral", read_config, write_config, MODULES)
