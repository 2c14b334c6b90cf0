import pytest
import transformers

from nemo_kd.architecture.families import FAMILIES, nearest_family
from nemo_kd.architecture.settings import Settings, build
from nemo_kd.errors import UserError

SIZES = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
SIZES += ["n_layer", "n_embd", "n_head", "vocab_size", "max_position_embeddings"]


def read(family, config):
    return build(FAMILIES[family].read_config(Settings(config, "config.json")), "config.json")


def defaults(family):
    return transformers.AutoConfig.for_model(family).to_dict() | {"time_step_limit": [0.0, float("inf")]}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_absent_key_means_what_it_does_in_transformers(family):
    full = defaults(family)
    assert read(family, {key: full[key] for key in SIZES if key in full}) == read(family, full)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_holds_its_own_models(family):
    assert nearest_family(read(family, defaults(family)), "phi3" * (family == "phi3")).model_type == family


def test_rope_in_the_spelling_of_transformers_5():
    arch = read("llama", defaults("llama") | {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 7}})
    assert (arch.rotary_base, arch.seq_len_interpolation_factor) == (7, 2)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "rope_type='dynamic'"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": -4}}, "rope_scaling.factor is -4"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "needs 48 numbers"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen2_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "for each of the 36 layers"),
        ("llama", {"attention_bias": True}, "attention_bias=True"),
        ("llama", {"hidden_size": None, "vocab_size": None}, "lacks hidden_size, vocab_size"),
        ("llama", {"num_hidden_layers": 2.5}, "whole number"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, r"mlp_only_layers=\[0\]"),
        ("mamba2", {"conv_kernel": 3}, "conv_kernel=3"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(family, changes, message):
    with pytest.raises(UserError, match=message):
        read(family, defaults(family) | changes)
