"""Tiny random models, written by `transformers` itself."""

import copy
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

_DECODER = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}
GEMMA = {"head_dim": 16, "sliding_window": 4, "query_pre_attn_scalar": 4, "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONG_ROPE = {"type": "longrope", "short_factor": [1.5, 2.0], "long_factor": [3.0, 8.0]}
FAMILIES = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 5},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 16},
    "nemotron": _DECODER,
    "gpt2": {"n_layer": 4, "n_embd": 32, "n_head": 4, "n_positions": 128},
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _DECODER
    | {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True},
    # Without the CUDA kernels, `transformers` is a reference only at n_groups=1.
    "mamba2": {
        "num_hidden_layers": 4,
        "hidden_size": 32,
        "num_heads": 8,
        "head_dim": 8,
        "state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "gemma2": _DECODER | GEMMA | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": _DECODER
    | GEMMA
    | {
        "sliding_window_pattern": 3,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "phi3": _DECODER
    | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 64, "rope_scaling": LONG_ROPE},
    "smollm3": _DECODER | {"no_rope_layer_interval": 3, "use_sliding_window": True, "sliding_window": 5},
    "qwen2_moe": _DECODER
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40},
}
# Megatron-LM has no flags for what these tiny models compute, and converting them to its format is refused.
BEYOND_MEGATRON_LM = ("gemma2", "gemma3_text", "phi3", "qwen2_moe")
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
# Changes to a decoder's sizes that make a model of no native family.
FOREIGN = {
    "vaultgemma": {"model_type": "vaultgemma", "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0} | GEMMA,
    "granite": {"model_type": "granite", "logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "cohere": {"model_type": "cohere", "logit_scale": 0.3},
    "olmo2": {"model_type": "olmo2"},
    "gpt_oss": {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 4, "num_local_experts": 4} | _EXPERTS,
    "deepseek_v3": {"model_type": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1}
    | _EXPERTS,
    "phi": {"model_type": "phi", "partial_rotary_factor": 0.4},  # its output layer has a bias
    "mamba": {"model_type": "mamba", "state_size": 4, "tie_word_embeddings": True},
    "dynamic": {"model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
}
_SPECIAL = ["<unk>", "<s>", "</s>"]
_CHARACTERS = " " + string.ascii_lowercase + "\n.," + string.digits + "<|>:?!'" + string.ascii_uppercase


def tiny_tokenizer(tokens=50):
    """One token a character, after <unk>, <s> and </s>."""
    entries = [*_SPECIAL, *_CHARACTERS, *(chr(0x4E00 + index) for index in range(tokens))][:tokens]
    tokenizer = Tokenizer(models.BPE({entry: index for index, entry in enumerate(entries)}, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )


def tiny_hf(folder, family="llama", *, seed=0, tokens=50, auto_class=None, **hf_config_overrides):
    """Save a model and its tokenizer. No gain is 1 and no bias is 0, so a tensor that fails to load shows."""
    token_ids = {"vocab_size": tokens, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    settings = _DECODER | FOREIGN[family] if family in FOREIGN else FAMILIES.get(family, _DECODER)
    settings = copy.deepcopy({"model_type": family} | settings | token_ids | hf_config_overrides)
    config = transformers.AutoConfig.for_model(**settings)
    with torch.random.fork_rng(devices=[]):
        model = (auto_class or transformers.AutoModelForCausalLM).from_config(config)
    stores_less_one = family == "nemotron" or "gemma" in family
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight") and not stores_less_one
            parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator) + is_gain)
    model.save_pretrained(folder)
    tiny_tokenizer(tokens).save_pretrained(folder)
    return Path(folder)
