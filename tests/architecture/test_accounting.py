"""A key of `config.json` is honoured, refused by name, known to have no effect, or named in a warning."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from nemo_kd.architecture.families import FAMILIES
from nemo_kd.architecture.families.family import INERT, read_architecture, unknown_keys
from nemo_kd.architecture.settings import Settings
from tests.checkpoints.helpers import edit_json, hf_logits, run_convert
from tests.environments import ENVIRONMENTS, RELEASE
from tests.tiny import tiny_hf

SOURCES = {
    4: next(ENVIRONMENTS[4].glob("lib/*/site-packages/transformers"), None),
    5: Path(transformers.__file__).parent,
}
FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}


class Asked(dict):
    """A config that notes which keys are looked for."""

    def __init__(self, values):
        super().__init__(values)
        self.keys_asked = set()

    def __contains__(self, key):
        self.keys_asked.add(key)
        return super().__contains__(key)


@pytest.mark.parametrize("release", SOURCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_in_the_source_of_transformers_is_accounted_for(family, release):
    if not SOURCES[release]:
        pytest.skip("needs `make .venv-25.11/installed`")
    name = family.removesuffix("_text")
    files = (SOURCES[release] / f"models/{name}/{kind}_{name}.py" for kind in ("modeling", "configuration"))
    model, config = (re.split("class Gemma3(MultiModalProjector|Config)", file.read_text())[0] for file in files)
    used = {*re.findall(r"\bconfig\.(\w+)", model), *re.findall(r'attr\((?:self\.)?config, "(\w+)"', model)}
    used |= set(re.findall(r"^    (\w+): .* = " if release == 5 else r"^        (\w+)=.*,$", config, re.M))
    used -= {"text_config", "get_text_config"}  # by which a wrapper finds these settings
    assert len(used) > 15
    values = Asked(transformers.AutoConfig.for_model(family).to_dict() | {"time_step_limit": None})
    if release == 4:
        values.pop("rope_parameters", None)
    read_architecture(FAMILIES[family], Settings(values, family))
    assert unknown_keys(Settings(dict.fromkeys(used - values.keys_asked, 1), family)) == []


@pytest.mark.container
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:`output_attentions=True`")
def test_no_key_that_counts_as_inert_changes_the_logits(tmp_path, family):
    source = tiny_hf(tmp_path, family)
    expected, config = hf_logits(source), transformers.AutoConfig.from_pretrained(source).to_dict()
    asked = Asked(config)
    read_architecture(FAMILIES[family], Settings(asked, family))
    other = {bool: lambda value: not value, int: lambda value: value + 1, float: lambda value: value / 2 + 0.01}
    inert = (
        INERT - asked.keys_asked - {"expand", "return_dict", "torchscript", "chunk_size_feed_forward"}
    )  # or it fails
    if RELEASE == 5:  # which applies this step of initializing to loaded weights too. Exports leave the key out.
        inert -= {"rescale_prenorm_residual"}
    changes = {key: other[type(config[key])](config[key]) for key in inert if type(config.get(key)) in other}
    assert len(changes) > {4: 20, 5: 4}[RELEASE]  # the configs of 5 have no settings for generating
    edit_json(source / "config.json", **changes)
    torch.testing.assert_close(hf_logits(source), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"layer_types": [FULL] * 4, "head_dim": 8}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "layer_types": [SLIDING] * 4}),
        ("qwen3", {"layer_types": [FULL, SLIDING] * 2, "sliding_window": 4, "use_sliding_window": True}),
        ("qwen2", {"layer_types": None, "max_window_layers": 3, "sliding_window": 4, "use_sliding_window": True}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("gpt2", {"num_attention_heads": 2}),
        ("llama", {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    ],
)
def test_a_setting_is_honoured(tmp_path, family, changes):
    source = tiny_hf(tmp_path / "source", family)
    before = hf_logits(source)
    edit_json(source / "config.json", **changes)
    assert run_convert(source, tmp_path / "out") == 0
    assert not torch.allclose(hf_logits(source), before, atol=1e-3)
    torch.testing.assert_close(hf_logits(tmp_path / "out"), hf_logits(source))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_window_that_is_switched_on_without_a_size_has_the_default_one(family):
    stated = {"use_sliding_window": True, "max_window_layers": 0}
    config = transformers.AutoConfig.for_model(family, **stated)
    values = {key: value for key, value in config.to_dict().items() if key not in ("sliding_window", "layer_types")}
    assert read_architecture(FAMILIES[family], Settings(values, family)).sliding_window == config.sliding_window == 4096


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("mistral", {"layer_types": [FULL, SLIDING] * 2}, "layer_types"),
        ("mixtral", {"layer_types": [FULL, SLIDING] * 2, "sliding_window": 4}, "layer_types"),
        ("qwen3", {"layer_types": [FULL, SLIDING], "sliding_window": 4, "use_sliding_window": True}, "layer_types"),
        ("llama", {"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen3", {"rope_parameters": {FULL: LINEAR}}, "rope_parameters"),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e4}, "rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_theta": 7.0}, "rope_scaling": LINEAR}, "rope_parameters"),
        ("llama", {"rope_scaling": LINEAR | {"type": "dynamic"}}, "type='dynamic'"),
        ("llama", {"rope_scaling": LLAMA3, "original_max_position_embeddings": 8}, "original_max_position_embeddings"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}, "scale_emb": 12}, "scale_emb"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("mamba2", {"time_step_limit": [0.1, {"__float__": "Infinity"}]}, "time_step_limit"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, capsys, family, changes, named):
    edit_json(tiny_hf(tmp_path / "source", family) / "config.json", **changes)
    assert run_convert(tmp_path / "source", tmp_path / "out") == 2
    assert named in capsys.readouterr().err


def test_an_unknown_key_is_named_and_the_usual_extras_are_not(tmp_path, capsys):
    source = tiny_hf(tmp_path / "source")
    extras = {"_name_or_path": "a/b", "is_llama_config": True, "unsloth_version": "1", "unk_token_id": 0, "odd": None}
    edit_json(source / "config.json", **extras)
    capsys.readouterr()
    assert run_convert(source, tmp_path / "quiet") == 0
    assert capsys.readouterr().err == ""
    edit_json(source / "config.json", logit_scale=3, rope_scaling=LINEAR | {"finetuned": True})
    assert run_convert(source, tmp_path / "named") == 0
    assert "leave them out: logit_scale, rope_scaling.finetuned." in capsys.readouterr().err
    torch.testing.assert_close(hf_logits(tmp_path / "named"), hf_logits(source))
