"""Checkpoints that upstream code wrote, held to the outputs that upstream code computed."""

import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file

from nemo_kd.checkpoints import open_model, sharded_weights, write_hf
from nemo_kd.checkpoints.heads import without_head
from tests.checkpoints.helpers import LANGUAGE_MODELS, REWARD_MODELS, assert_same, run_convert, writable_copy

ROUTES = {
    "as_it_is": None,
    "nemo": ["--to", "nemo"],
    "tp1_pp4_engine": ["--tp", 1, "--pp", 4, "--saver", "mcore", "--saver-transformer-impl", "transformer_engine"],
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", LANGUAGE_MODELS + REWARD_MODELS)
def test_expected_outputs(upstream, tmp_path, name, route):
    source = upstream / name
    if flags := ROUTES[route]:
        source = tmp_path / "converted"
        assert run_convert(upstream / name, source, *flags) == 0
    model, expected = open_model(source), load_file(upstream / f"{name}.expected.safetensors")
    write_hf(without_head(model) if name in REWARD_MODELS else model, tmp_path / "hf")
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    with torch.no_grad():
        output = reference(expected["input_ids"], output_hidden_states=True)
    if name in LANGUAGE_MODELS:
        torch.testing.assert_close(output.logits, expected["logits"], atol=1e-4, rtol=0)
    else:
        head = {key.removeprefix("pooler_head."): model.tensors[key] for key in model.head}
        inner = (output.hidden_states[-1] @ head["dense1.weight"].T + head["dense1.bias"]).relu()
        scores = inner @ head["dense2.weight"].T + head["dense2.bias"]
        torch.testing.assert_close(scores[..., 0], expected["scores"], atol=1e-4, rtol=0)


def test_nemos_import_equals_its_source(upstream):
    nemo, hf = open_model(upstream / "nemo2_llama"), open_model(upstream / "hf_llama")
    assert_same(nemo, hf)
    assert nemo.generation_config == hf.generation_config
    assert nemo.tokenizer_dir == upstream / "nemo2_llama/context/nemo_tokenizer"


def test_io_json_alone_describes_the_model(upstream, tmp_path):
    copy = writable_copy(upstream / "nemo2_llama", tmp_path / "copy")
    (copy / "context/model.yaml").unlink()
    assert_same(open_model(copy), open_model(upstream / "hf_llama"))


@pytest.mark.parametrize(
    "inner",
    [
        "hf_llama/model.safetensors",
        "hf_llama/config.json",
        "nemo2_llama/weights",
        "nemo2_llama/weights/common.pt",
        "nemo2_llama/context/io.json",
        "megatron_dist_llama/iter_0000010",
        "megatron_dist_llama/latest_checkpointed_iteration.txt",
        "megatron_core_llama_tp2_pp2/iter_0000010/mp_rank_01_000/model_optim_rng.pt",
    ],
)
def test_any_level_names_the_model(upstream, inner):
    assert open_model(upstream / inner).identity == open_model(upstream / inner.split("/")[0]).identity


def test_prefixes(upstream, monkeypatch):
    monkeypatch.setenv("NEMO_MODELS_CACHE", str(upstream))
    assert open_model("nemo://nemo2_llama").path == upstream / "nemo2_llama"
    assert open_model(f"hf://{upstream}/hf_llama").format == "hf"


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_model_can_be_sent_to_another_process(upstream, name):
    model = open_model(upstream / name)
    assert_same(pickle.loads(pickle.dumps(model)), model)


def test_only_other_formats_are_converted_for_training_and_only_once(upstream, tmp_path):
    assert sharded_weights(open_model(upstream / "nemo2_llama"), tmp_path) == upstream / "nemo2_llama"
    model = open_model(upstream / "megatron_dist_llama")
    folder = sharded_weights(model, tmp_path)
    written = (folder / "weights/.metadata").stat().st_mtime_ns
    assert sharded_weights(open_model(upstream / "megatron_dist_llama"), tmp_path) == folder
    assert (folder / "weights/.metadata").stat().st_mtime_ns == written
    assert_same(open_model(folder), model)
