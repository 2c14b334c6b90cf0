"""The settings that all three dialects take from Megatron-Core, under its names."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.settings import ArchFields, Settings, given

POSITION_TYPES = {name: name for name in ("rope", "learned_absolute", "none")}
NORMALIZATIONS = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}
# Megatron-LM and NeMo 1 have a setting only for the factor.
LLAMA31_SCALING: ArchFields = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_length": 8192}

# Each changes what a model computes unless it has this value.
_NEUTRAL = {
    "apply_residual_connection_post_layernorm": False,
    "multi_latent_attention": False,
    "qk_l2_norm": False,
    "softmax_type": "vanilla",
    "activation_func_clamp_value": None,
    "glu_linear_offset": 0.0,
    "mtp_num_layers": 0,
    "heterogeneous_layers_config_path": None,
}
_SHARED = "moe_shared_expert_intermediate_size"
_NEUTRAL_IN_MIXTURES: dict[str, object] = {
    "moe_layer_freq": 1,
    "moe_router_score_function": "softmax",
    "moe_router_enable_expert_bias": False,
    "moe_router_group_topk": None,
    "moe_router_topk_scaling_factor": 1.0,
    "moe_apply_probs_on_input": False,
}


def read_core(
    settings: Settings, experts_key: str = "num_moe_experts", *, gates_shared_expert: bool = False
) -> ArchFields:
    settings.allow_only(_NEUTRAL)
    fields = given(
        num_layers=settings.integer("num_layers"),
        hidden_size=settings.integer("hidden_size"),
        ffn_hidden_size=settings.integer("ffn_hidden_size"),
        num_attention_heads=settings.integer("num_attention_heads"),
        kv_channels=settings.integer("kv_channels"),
        qk_layernorm=settings.flag("qk_layernorm"),
        softmax_scale=settings.number("softmax_scale"),
        layers_without_rope=_read_layers(settings, "no_rope_freq", flag=1),
        full_attention_layers=_read_layers(settings, "window_attn_skip_freq", flag=0),
        rotary_base=settings.number("rotary_base"),
        rotary_interleaved=settings.flag("rotary_interleaved"),
        hybrid_override_pattern=str(settings.get("hybrid_override_pattern", "")) or None,
        mamba_state_dim=settings.integer("mamba_state_dim"),
        mamba_head_dim=settings.integer("mamba_head_dim"),
        mamba_num_groups=settings.integer("mamba_num_groups", settings.integer("mamba_ssm_ngroups")),
        mamba_num_heads=settings.integer("mamba_num_heads"),
    )
    if "window_size" in settings.values:
        fields["sliding_window"] = _read_window(settings)
    if experts := settings.integer(experts_key):
        settings.allow_only(_NEUTRAL_IN_MIXTURES | ({} if gates_shared_expert else {_SHARED: None}))
        if settings.get("moe_router_load_balancing_type") == "sinkhorn":
            raise settings.error("moe_router_load_balancing_type", "Only top-k routing with a softmax is supported.")
        fields |= given(
            num_moe_experts=experts,
            ffn_hidden_size=settings.integer("moe_ffn_hidden_size"),
            moe_shared_expert_intermediate_size=settings.integer(_SHARED),
            moe_router_topk=settings.integer("moe_router_topk"),
            moe_router_pre_softmax=settings.flag("moe_router_pre_softmax"),
        )
    return fields


def write_core(arch: Architecture, experts_key: str = "num_moe_experts") -> ArchFields:
    names = ["num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"]
    names += ["normalization", "add_bias_linear", "add_qkv_bias", "qk_layernorm", "position_embedding_type"]
    names += ["rotary_base", "rotary_percent", "rotary_interleaved"]
    if arch.hybrid_override_pattern:
        names += ["hybrid_override_pattern", "mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads"]
    if arch.num_moe_experts:
        names += ["moe_router_topk", "moe_router_pre_softmax"]
    settings, layers = {name: getattr(arch, name) for name in names}, range(arch.num_layers)
    if arch.layers_without_rope:
        settings["no_rope_freq"] = [int(each in arch.layers_without_rope) for each in layers]
    if arch.full_attention_layers:
        settings["window_attn_skip_freq"] = [int(each not in arch.full_attention_layers) for each in layers]
    return settings | {
        "window_size": (arch.sliding_window - 1, 0) if arch.sliding_window else None,
        experts_key: arch.num_moe_experts,
        "moe_ffn_hidden_size": arch.ffn_hidden_size if arch.num_moe_experts else None,
    }


def _read_layers(settings: Settings, key: str, flag: int) -> tuple[int, ...] | None:
    """Megatron names them by a period, as every n-th layer, or by this `flag` in a list."""
    count = settings.integer("num_layers", 0)
    match settings.get(key):
        case None:
            return None
        case int(period) if period > 0:
            return tuple(range(period - 1, count, period))
        case [*flags] if len(flags) == count and all(each in (0, 1) for each in flags):
            return tuple(layer for layer, each in enumerate(flags) if each == flag)
    raise settings.error(key, f"It must be a period, or a 0 or a 1 for each of the {count} layers.")


def _read_window(settings: Settings) -> int | None:
    """Megatron counts the keys before and after a query, without the query itself."""
    match settings.get("window_size"):
        case None | [-1, _]:
            return None
        case [int(before), 0]:
            return before + 1
    raise settings.error("window_size", "A causal window is [keys before the query, 0].")
