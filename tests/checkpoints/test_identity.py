"""Models are known by their content."""

import os
import shutil

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_kd.checkpoints import open_model, sharded_weights
from nemo_kd.files import hashing
from tests.tiny import tiny_hf


def fingerprint(folder):
    return open_model(folder).identity.fingerprint


def edited(source, folder, name, change):
    file = shutil.copytree(source, folder) / "model.safetensors"
    weights = load_file(file)
    change(weights[name])
    save_file(weights, file, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_hf(tmp_path_factory.mktemp("model"), num_hidden_layers=1, hidden_size=512, intermediate_size=8192)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(hashing, "SAMPLE_BYTES", 2**21)
    return request.param


def test_a_copy_is_the_same_model_in_any_number_of_files(model, size, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    transformers.AutoModelForCausalLM.from_pretrained(model).save_pretrained(tmp_path / "shards", max_shard_size="20MB")
    assert fingerprint(copy) == fingerprint(tmp_path / "shards") == fingerprint(model)


def test_a_change_to_any_one_tensor_makes_another_model(model, size, tmp_path):
    names = list(load_file(model / "model.safetensors"))
    others = {fingerprint(edited(model, tmp_path / name, name, lambda weight: weight.mul_(1.001))) for name in names}
    assert len(others - {fingerprint(model)}) == len(names) == 12


@pytest.mark.parametrize("size", ["large"], indirect=True)
def test_a_large_model_is_not_read_whole(model, size):
    identity, process = open_model(model).identity, psutil.Process()
    before = process.io_counters().read_chars
    assert identity.fingerprint
    assert process.io_counters().read_chars - before < (model / "model.safetensors").stat().st_size / 10


def test_one_edited_weight_is_never_served_from_the_cache(model, size, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    other = edited(model, tmp_path / "other", name, lambda weight: weight[200, 7].fill_(9))
    assert (fingerprint(other) == fingerprint(model)) == (size == "large")  # the sample misses it
    sharded_weights(open_model(model), tmp_path / "cache")
    converted = open_model(sharded_weights(open_model(other), tmp_path / "cache"))
    assert converted.tensors["decoder.layers.0.mlp.linear_fc2.weight"][200, 7] == torch.tensor(9)


def test_a_model_that_is_downloaded_again_is_not_converted_again(model, size, tmp_path):
    keys = set()
    for home in (tmp_path / "one", tmp_path / "two"):  # as the Hub's cache lays it out
        snapshot = shutil.copytree(model, home / "snapshots/commit")
        os.renames(snapshot / "model.safetensors", home / "blobs/sha256")
        (snapshot / "model.safetensors").symlink_to("../../blobs/sha256")
        (home / "blobs/sha256").touch()
        keys.add(open_model(snapshot).identity.cache_key)
    assert len(keys) == 1
