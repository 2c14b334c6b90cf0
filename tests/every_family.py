"""A tiny model of each causal family that `transformers` has. It imports nothing of `nemo_kd`."""

import collections
import contextlib
import re
import shutil

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.tiny import tiny_tokenizer

CAUSAL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOKENS, SPAN = 64, 24
# Each value, and the names that families have for it.
_SIZES = [
    (TOKENS, "vocab_size vocab_size_per_layer_input"),
    (32, "hidden_size n_embd d_model emb_dim embedding_size embedding_dim word_embed_proj_dim input_embedding_size"),
    (32, "output_embedding_size attention_hidden_size lru_width"),
    (48, "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff"),
    (48, "intermediate_size_mlp feed_forward_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    (4, "num_key_value_heads num_decoder_attention_heads num_encoder_attention_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups n_shared_experts bos_token_id"),
    (8, "head_dim dim_head d_head kv_channels kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    (8, "state_size mamba_d_state mamba_n_heads mamba_d_head linear_key_head_dim linear_value_head_dim rotary_dim"),
    (8, "hidden_size_per_layer_input laurel_rank attention_head_size"),
    (128, "max_position_embeddings n_positions max_seq_len max_target_positions context_length"),
    # Lengths at which something changes, which a test's prompts should cross.
    (SPAN, "sliding_window window_size attention_window_size attention_chunk_size chunk_size mamba_chunk_size"),
    (SPAN, "floor_scale block_size"),
    (True, "is_decoder causal"),
    (False, "is_encoder_decoder"),
    (0, "pad_token_id"),
    (2, "eos_token_id"),
]
_USUAL = {name: value for value, names in _SIZES for name in names.split()}
_PLAIN_MAMBA = {"use_mamba_kernels": False, "attn_layer_period": 2, "attn_layer_offset": 1}
_GEMMA_3N = {"num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_3N |= {"activation_sparsity_pattern": [0.0] * 4}
_GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
}
# What the sizes above don't settle. Hybrids get layers of each kind, and `...` leaves a setting at its default.
_OWN = {
    **{key: {"layer_types": ["linear_attention", "full_attention"] * 2} for key in ("bailing_hybrid", "kimi_linear")},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "is_decoder"), ...)
    | {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}, "ffn_config": {"ffn_hidden_size": 16}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": _GEMMA_3N,
    "gemma4_text": _GEMMA_4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": _PLAIN_MAMBA,
    "jetmoe": {"num_key_value_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "mega": {"bidirectional": False},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_blocks": 2, "num_hidden_layers": 2},
    "modernbert-decoder": {"sliding_window": ..., "local_attention": 2 * SPAN},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": SPAN},
    "roc_bert": {"pronunciation_vocab_size": 8, "shape_vocab_size": 8},
    "transfo-xl": {"cutoffs": [16], "d_embed": 32, "div_val": 1},
    "xmod": {"default_language": "en_XX"},
    # Loading zeroes its padding's row, and an example that starts with that token then has a gradient of 1e24.
    "youtu": {"pad_token_id": None},
    "zamba": _PLAIN_MAMBA | {"num_hidden_layers": 6, "attention_hidden_size": 64},
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid", "mamba", "mamba"],
        "attention_hidden_size": ...,
        "kv_channels": ...,
    },
    "mllama_text_model": {"rope_scaling": {"rope_type": "default"}, "cross_attention_layers": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 16},
    "blt_local_encoder": {"hidden_size_global": 32},
    "blt_local_decoder": {"hidden_size_global": 32},
    "phi4_multimodal": {
        "vision_config": {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4}
    },
    "phi4_multimodal_audio": {"depthwise_separable_out_channel": 32, "ext_pw_out_channel": 32, "nemo_conv_channels": 8},
}


def _shrunk(config):
    """Changes to the defaults in `config`. Lists by layer are left for the class to work out."""
    stated = config.to_dict()
    changes = {key: value for key, value in _USUAL.items() if key in stated}
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), transformers.PretrainedConfig):
            changes[key] = _shrunk(inner) | _OWN.get(inner.model_type, {})
            changes[key] |= {"model_type": inner.model_type} if inner.model_type else {}
    return changes


def tiny_config(family, **changes):
    defaults = {}
    with contextlib.suppress(ValueError):  # a few have no whole set of defaults
        defaults = _shrunk(transformers.AutoConfig.for_model(family))
    settings = defaults | _OWN.get(family, {}) | changes
    return transformers.AutoConfig.for_model(family, **{k: v for k, v in settings.items() if v is not ...})


def _build(config):
    """Some classes are of the text model alone, and take only its part of the config."""
    is_part = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].config_class is type(config.get_text_config())
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._from_config(
        config.get_text_config() if is_part else config
    )


def save_all(folder):
    """The folder of each family that builds at this size."""
    for family in CAUSAL:
        try:
            save_tiny(folder / family, tiny_config(family))
        except Exception:
            shutil.rmtree(folder / family, ignore_errors=True)
    return {each.name: each for each in sorted(folder.iterdir())}


def show(outcomes, folder):
    """Prints the families of each outcome, and returns them."""
    families = collections.defaultdict(list)
    for family in CAUSAL:
        outcome = outcomes.get(family, "doesn't build").replace(f"{folder}/{family}", "it")
        families[re.sub(r"\w+For(CausalLM|ConditionalGeneration)|\w+LMHeadModel", "model", outcome)].append(family)
    for outcome, names in sorted(families.items()):
        print(f"{len(names)} {outcome}: {' '.join(names)}")
    return families


@torch.no_grad()
def save_tiny(folder, config):
    with torch.device("meta"), contextlib.suppress(NotImplementedError):
        if (size := _build(config).num_parameters()) > 2e7:
            raise ValueError(f"It has {size:,} parameters.")
    torch.manual_seed(0)
    model = _build(config).eval()
    for weight in model.parameters():
        weight.add_(0.15 * torch.randn_like(weight))
    model(
        input_ids=torch.arange(3, 3 + 2 * SPAN)[None], use_cache=False
    )  # some classes fail only beyond their first chunk
    model.save_pretrained(folder)
    config.save_pretrained(folder)
    tiny_tokenizer(TOKENS).save_pretrained(folder)
    return model
