"""GPT-2: LayerNorm, biases and learned positions."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families.family import ACTIVATION_NAMES, ACTIVATIONS, ConfigJson, Family, ModuleNames
from nemo_kd.architecture.settings import ArchFields, Settings

MODULES: ModuleNames = {
    "embedding.word_embeddings": ("transformer.wte",),
    "embedding.position_embeddings": ("transformer.wpe",),
    "decoder.layers.{}.input_layernorm": ("transformer.h.{}.ln_1",),
    "decoder.layers.{}.self_attention.linear_qkv": ("transformer.h.{}.attn.c_attn",),
    "decoder.layers.{}.self_attention.linear_proj": ("transformer.h.{}.attn.c_proj",),
    "decoder.layers.{}.pre_mlp_layernorm": ("transformer.h.{}.ln_2",),
    "decoder.layers.{}.mlp.linear_fc1": ("transformer.h.{}.mlp.c_fc",),
    "decoder.layers.{}.mlp.linear_fc2": ("transformer.h.{}.mlp.c_proj",),
    "decoder.final_layernorm": ("transformer.ln_f",),
    "output_layer": ("lm_head",),
}


def read_config(config: Settings) -> ArchFields:
    # transformers takes the other families' names too, and prefers them.
    layers, heads = config.spelling("num_hidden_layers", "n_layer"), config.spelling("num_attention_heads", "n_head")
    width = config.spelling("hidden_size", "n_embd")
    config.require(layers, width, heads, "vocab_size")
    config.allow_only({"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False})
    return {
        "num_layers": config.integer(layers),
        "hidden_size": config.integer(width),
        "ffn_hidden_size": config.integer("n_inner", 4 * config.integer(width)),
        "num_attention_heads": config.integer(heads),
        "vocab_size": config.integer("vocab_size"),
        "max_positions": config.integer(config.spelling("max_position_embeddings", "n_positions"), 1024),
        "normalization": "LayerNorm",
        "layernorm_epsilon": config.number("layer_norm_epsilon", 1e-5),
        "activation": config.choice("activation_function", ACTIVATIONS, "gelu_new"),
        "gated_linear_unit": False,
        "add_bias_linear": True,
        "share_embeddings_and_output_weights": config.flag("tie_word_embeddings", True),
        "position_embedding_type": "learned_absolute",
    }


def write_config(arch: Architecture) -> ConfigJson:
    return {
        "n_layer": arch.num_layers,
        "n_embd": arch.hidden_size,
        "n_inner": arch.ffn_hidden_size,
        "n_head": arch.num_attention_heads,
        "vocab_size": arch.vocab_size,
        "n_positions": arch.max_positions,
        "layer_norm_epsilon": arch.layernorm_epsilon,
        "activation_function": ACTIVATION_NAMES[arch.activation],
        "tie_word_embeddings": arch.share_embeddings_and_output_weights,
    }


FAMILY = Family(
    "gpt2",
    "GPT2",
    read_config,
    write_config,
    MODULES,
    language_model_suffix="LMHeadModel",
    base_prefix="transformer.",
    transposed=True,
)
