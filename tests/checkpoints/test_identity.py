"""Models are known by their content."""

import os
import shutil
from dataclasses import replace

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_kd.checkpoints import migrate, open_model, sharded_weights
from nemo_kd.files import hashing
from tests.checkpoints.helpers import random_model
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


def test_a_copy_is_the_same_model_in_any_number_of_files(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    transformers.AutoModelForCausalLM.from_pretrained(model).save_pretrained(tmp_path / "shards", max_shard_size="20MB")
    assert fingerprint(copy) == fingerprint(tmp_path / "shards") == fingerprint(model)


def test_a_change_to_any_one_tensor_makes_another_model(model, tmp_path):
    names = list(load_file(model / "model.safetensors"))
    others = {fingerprint(edited(model, tmp_path / name, name, lambda weight: weight.mul_(1.001))) for name in names}
    assert len(others - {fingerprint(model)}) == len(names) == 12


def bytes_read_by(call):
    before = psutil.Process().io_counters().read_chars
    call()
    return psutil.Process().io_counters().read_chars - before


def test_a_model_is_read_whole_once_and_again_only_after_a_write(model, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_SETTLED_SECONDS", 0)
    file = shutil.copytree(model, tmp_path / "copy") / "model.safetensors"
    first, before = [], file.stat()
    assert bytes_read_by(lambda: first.append(fingerprint(file.parent))) == pytest.approx(before.st_size, rel=0.02)
    assert bytes_read_by(lambda: first.append(fingerprint(file.parent))) < before.st_size / 50
    with file.open("r+b") as weights:
        weights.seek(before.st_size // 2)
        weights.write(b"other")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first[0] == first[1] != fingerprint(file.parent)


def test_one_weight_between_the_blocks_that_release_0_1_0_sampled_makes_another_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr(migrate, "_SAMPLE_BYTES", 2**21)
    name = "model.layers.0.mlp.down_proj.weight"
    one, other = open_model(model), open_model(edited(model, tmp_path / "other", name, lambda w: w[200, 7].fill_(9)))
    assert migrate.sampled_fingerprint(other.identity) == migrate.sampled_fingerprint(one.identity)
    assert migrate.matches(one.identity, migrate.sampled_fingerprint(one.identity))
    assert not migrate.matches(other.identity, one.identity.fingerprint)
    sharded_weights(one, tmp_path / "cache")
    converted = open_model(sharded_weights(other, tmp_path / "cache"))
    assert converted.tensors["decoder.layers.0.mlp.linear_fc2.weight"][200, 7] == torch.tensor(9)


def test_architectures_that_the_first_release_hashed_alike_share_no_entry_of_the_cache(tmp_path):
    one = random_model()
    other = replace(one, architecture=replace(one.architecture, final_logit_softcapping=2.0))
    assert migrate.copy_by_stamp(one, "stamp", tmp_path) == migrate.copy_by_stamp(other, "stamp", tmp_path)
    assert sharded_weights(one, tmp_path) != sharded_weights(other, tmp_path)


def test_a_model_that_is_downloaded_again_is_not_converted_again(model, tmp_path):
    entries = set()
    for home in (tmp_path / "one", tmp_path / "two"):  # as the Hub's cache lays it out
        snapshot = shutil.copytree(model, home / "snapshots/commit")
        os.renames(snapshot / "model.safetensors", home / "blobs/sha256")
        (snapshot / "model.safetensors").symlink_to("../../blobs/sha256")
        (home / "blobs/sha256").touch()
        entries.add(sharded_weights(open_model(snapshot), tmp_path / "cache"))
    assert len(entries) == 1
