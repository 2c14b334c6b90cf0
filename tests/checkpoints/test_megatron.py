import json
import re
from dataclasses import replace

import pytest
import torch

from nemo_kd.architecture import Llama3RopeScaling
from nemo_kd.checkpoints import Layout, open_model, write_megatron
from nemo_kd.checkpoints.names import flatten
from nemo_kd.checkpoints.storage.stored import Span, Stored
from nemo_kd.checkpoints.storage.torch_file import read_torch_file
from nemo_kd.errors import UserError
from tests.checkpoints.helpers import (
    REWARD_MODELS,
    assert_same,
    edit_ranks,
    load_rank,
    random_model,
    run_convert,
    small_architecture,
)
from tests.tiny import tiny_hf


@pytest.fixture
def saved(tmp_path):
    model = random_model()
    write_megatron(model, tmp_path / "saved", Layout(tp=2, pp=2, names="local", iteration=5))
    return model, tmp_path / "saved"


@pytest.mark.parametrize("name", [*REWARD_MODELS, "megatron_core_llama_tp2_pp2", "megatron_legacy_gpt2_tp2_pp2"])
def test_resharding_there_and_back_gives_upstreams_own_files(upstream, tmp_path, name):
    layout = open_model(upstream / name).layout
    assert run_convert(upstream / name, tmp_path / "there", "--tp", 1, "--pp", 4) == 0
    assert run_convert(tmp_path / "there", tmp_path / "back", "--tp", layout.tp, "--pp", layout.pp) == 0
    for file in (upstream / name).rglob("*.pt"):
        theirs, ours = read_torch_file(Span.of(file)), load_rank(tmp_path / "back" / file.relative_to(upstream / name))
        tensors = dict(flatten(ours["model"]))
        assert ours["model"].keys() == theirs["model"].keys()
        assert tensors.keys() == dict(flatten(theirs["model"])).keys()
        for key, stored in flatten(theirs["model"]):
            if isinstance(stored, Stored):
                real = (
                    max(0, 100 - stored.shape[0] * int(file.parent.name[8:10]))
                    if re.search("word|output", key)
                    else None
                )
                assert tensors[key].shape == stored.shape
                assert torch.equal(tensors[key][:real], stored.load()[:real]), key
        changed = {key for key, value in vars(ours["args"]).items() if theirs["args"].state.get(key, value) != value}
        without_effect = {"num_query_groups", "add_qkv_bias"} if "gpt2" in name else set()
        assert changed == {"seq_length", "encoder_seq_length", "no_save_optim", "no_save_rng"} | without_effect
        assert ours["args"].seq_length == ours["args"].max_position_embeddings == 32


def test_extra_state_is_optional_and_optimizer_state_is_announced(saved, tmp_path, capsys):
    model, folder = saved

    def edit(content):
        content["model"] = {key: value for key, value in content["model"].items() if "_extra_state" not in key}
        content["optimizer"] = {"state": {0: {"exp_avg": torch.ones(3)}}}

    edit_ranks(folder, edit)
    assert run_convert(folder, tmp_path / "out") == 0
    assert "optimizer state is not converted" in capsys.readouterr().err
    assert_same(open_model(tmp_path / "out"), model)
    assert open_model(tmp_path / "out").layout == Layout(tp=2, pp=2, names="local", iteration=5)


@pytest.mark.parametrize(
    ("ranks", "edit", "message"),
    [
        ("*_001", {"decoder.layers.1.mlp.linear_fc2.weight": None}, "lacks decoder.layers.3.mlp.linear_fc2.weight"),
        ("01_001", {"decoder.layers.0.mlp.linear_fc2.weight": None}, "rank 1 of stage 1 lacks decoder.layers.2.mlp"),
        ("*_000", {"decoder.layers.0.self_attention.linear_qkv.bias": torch.ones(16)}, "holds .*0.*linear_qkv.bias"),
        ("01_000", {"decoder.layers.0.mlp.linear_fc1.weight": torch.ones(3, 16)}, "ranks disagree on the shape"),
    ],
)
def test_a_missing_or_extra_tensor_is_named(saved, ranks, edit, message):
    def apply(content):
        content["model"] = {key: value for key, value in (content["model"] | edit).items() if value is not None}

    edit_ranks(saved[1], apply, ranks)
    with pytest.raises(UserError, match=message):
        open_model(saved[1])


@pytest.mark.parametrize("key", ["pooler_head.dense2.bias", "decoder.final_layernorm.weight"])
def test_copies_that_differ_are_refused(upstream, tmp_path, capsys, key):
    assert run_convert(upstream / "megatron_core_reward_tp2_pp1", tmp_path / "source") == 0
    edit_ranks(tmp_path / "source", lambda content: content["model"][key].add_(1e-3), "01")
    assert run_convert(tmp_path / "source", tmp_path / "out", "--tp", 1) == 2
    assert f"copies of {key} differ" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_older_spellings_load(tmp_path):
    model = random_model()
    write_megatron(model, tmp_path / "old", Layout(names="legacy"))

    def respell(content):
        body = content["model"]["language_model"]
        body["transformer"] = {
            key.replace("_norm.", "_layernorm.").replace("self_attention", "attention"): value
            for key, value in body.pop("encoder").items()
        }

    edit_ranks(tmp_path / "old", respell)
    assert_same(open_model(tmp_path / "old"), model)


def test_grouped_experts_load(tmp_path):
    model = random_model(small_architecture(num_moe_experts=4))
    write_megatron(model, tmp_path / "moe", Layout(tp=2, ep=2))

    def group(content):
        pattern = r"local_experts\.(\d)\.(linear_fc\d)\.weight"
        content["model"] = {re.sub(pattern, r"\2.weight\1", key): value for key, value in content["model"].items()}

    edit_ranks(tmp_path / "moe", group)
    assert_same(open_model(tmp_path / "moe"), model)


def test_an_uneven_pipeline_loads(saved):
    model, folder = saved
    for rank in ("00", "01"):
        files = [folder / f"iter_0000005/mp_rank_{rank}_00{stage}/model_optim_rng.pt" for stage in (0, 1)]
        first, last = map(load_rank, files)
        for key in sorted(key for key in last["model"] if ".layers." in key):
            receiver, index = (first, "2") if ".0." in key else (last, "0")
            receiver["model"][re.sub(r"(?<=layers\.)\d", index, key)] = last["model"].pop(key)
        for content, file in zip((first, last), files, strict=True):
            torch.save(content, file)
    assert_same(open_model(folder), model)


def test_the_true_vocabulary_comes_from_a_flag_or_a_tokenizer(saved, llama, tmp_path, capsys):
    model, folder = saved
    (folder / "iter_0000005/nemo_kd.json").unlink()
    edit_ranks(folder, lambda content: vars(content["args"]).update(tokenizer_type="GPT2BPETokenizer"))
    assert open_model(folder).architecture.vocab_size == 256
    assert_same(open_model(folder, vocab_size=50), model)
    assert run_convert(folder, tmp_path / "hf", "--to", "hf", "--tokenizer-model", llama / "tokenizer.json") == 0
    assert_same(open_model(tmp_path / "hf"), model)
    assert open_model(tmp_path / "hf").tokenizer_dir == tmp_path / "hf"
    assert run_convert(folder, tmp_path / "big", "--true-vocab-size", 300) == 2
    assert "only 256 rows" in capsys.readouterr().err


OTHER_SCALING = Llama3RopeScaling(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_length=64)


@pytest.mark.parametrize(
    ("changes", "layout", "message"),
    [
        ({"rotary_base": 5e5}, Layout(names="legacy"), "legacy model would ignore rotary_base=500000.0.*--saver mcore"),
        ({"sliding_window": 4}, Layout(names="legacy"), "would ignore sliding_window=4"),
        ({"num_moe_experts": 2}, Layout(names="legacy"), "would ignore num_moe_experts=2"),
        ({"rope_scaling": OTHER_SCALING}, Layout(), "would ignore rope_scaling=.*nemo instead"),
        ({"activation": "gelu"}, Layout(), "would ignore gated_linear_unit=True"),
        ({}, Layout(tp=4), r"--tp 4 doesn't divide num_query_groups \(2\)"),
        ({}, Layout(pp=3), "--pp 3 doesn't divide the 4 layers"),
        ({}, Layout(vpp=2), "--vpp 2 needs --pp 2"),
        ({}, Layout(ep=2), "--ep 2 .*has none"),
    ],
)
def test_what_the_target_cannot_hold_is_refused(tmp_path, changes, layout, message):
    with pytest.raises(UserError, match=message):
        write_megatron(random_model(small_architecture(**changes)), tmp_path / "out", layout)
    assert not any(tmp_path.iterdir())


def test_a_legacy_model_ignores_the_rope_base_in_its_args(tmp_path):
    write_megatron(random_model(), tmp_path / "legacy", Layout(names="legacy"))
    edit_ranks(tmp_path / "legacy", lambda content: vars(content["args"]).update(rotary_base=500000))
    assert open_model(tmp_path / "legacy").architecture.rotary_base == 10000


def test_the_keys_that_the_error_names_describe_a_nemotron(tmp_path):
    model = open_model(tiny_hf(tmp_path / "hf", "nemotron"))
    write_megatron(model, folder := tmp_path / "ranks", Layout())
    edit_ranks(folder, lambda content: content.pop("args"))
    stated = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
    (folder / "model_config.yaml").write_text(json.dumps(stated := stated | {"max_position_embeddings": 128}))
    with pytest.raises(UserError) as error:
        open_model(folder)
    values = {"layernorm_epsilon": 1e-5, "normalization": "layernorm1p", "activation": "squared-relu"}
    values |= {"rotary_base": 10000, "rotary_percent": 0.5}
    assert re.findall(r"(\w+) \(such as", str(error.value)) == list(values)
    (folder / "model_config.yaml").write_text(json.dumps(stated | values))
    assert open_model(folder).architecture == model.architecture


def test_model_config_stands_in_for_args_and_nothing_is_guessed(saved):
    model, folder = saved
    edit_ranks(folder, lambda content: content.pop("args"))
    with pytest.raises(UserError, match=r"Put a model_config\.yaml"):
        open_model(folder)
    sizes = {"num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4}
    (folder / "model_config.yaml").write_text(json.dumps(sizes))
    with pytest.raises(
        UserError, match=r"Add to its model_config\.yaml.*layernorm_epsilon .*activation .*rotary_base "
    ):
        open_model(folder)
    stated = {"layernorm_epsilon": 1e-6, "rotary_base": 123.0}
    more = {"activation": "swiglu", "max_position_embeddings": 32}
    (folder / "model_config.yaml").write_text(json.dumps(sizes | stated | more))
    assert open_model(folder).architecture == replace(model.architecture, **stated)  # the tensors give the rest
