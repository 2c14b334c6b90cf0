"""The largest sizes that a model may state. A slip in a config is refused before anything of that size is built."""

EXPERTS_IN_ALL_LAYERS = 100_000
LEARNED_POSITIONS = 2**24

# Under the name of a field of `Architecture`, then as other configs spell it.
_SIZES = {
    ("num_layers", "num_hidden_layers", "n_layer"): 2**12,
    ("hidden_size", "n_embd"): 2**18,
    ("ffn_hidden_size", "moe_ffn_hidden_size", "intermediate_size", "moe_intermediate_size", "n_inner"): 2**21,
    ("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"): 2**21,
    ("num_attention_heads", "n_head", "mamba_num_heads", "num_heads"): 2**13,
    ("num_query_groups", "num_key_value_heads", "mamba_num_groups", "n_groups"): 2**13,
    ("kv_channels", "mamba_head_dim", "head_dim", "mamba_state_dim", "state_size"): 2**14,
    ("num_moe_experts", "num_experts", "num_local_experts"): 2**13,
    ("vocab_size", "override_vocab_size"): 2**24,
    ("sliding_window",): 2**31,
    tuple(f"{axis}model_parallel_size" for axis in ("", "tensor_", "pipeline_", "expert_")): 2**13,
}
_LIMITS = {key: limit for keys, limit in _SIZES.items() for key in keys}


def over_limit(key: str, value: object) -> str | None:
    """A sentence for the user, if the value is too large."""
    if key in _LIMITS and isinstance(value, int) and value > _LIMITS[key]:
        return f"That is over the limit of {_LIMITS[key]:,}. Correct it."
    return None
