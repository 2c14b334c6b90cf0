"""A user's mistake exits with status 2, names its cause, and writes nothing."""

import json
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from nemo_kd import train
from nemo_kd.portable import versions
from nemo_kd.verification.inputs import write_rows
from tests.training_runs import arguments


@pytest.fixture
def refused(job, tmp_path, capsys):
    def run(keys):
        assert train.main(arguments(job, {"out_dir": tmp_path / "run"}, keys)) == 2
        assert not (tmp_path / "run").exists()
        message = capsys.readouterr().err
        assert "Traceback" not in message
        return message

    return run


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"trainer.max_stepz": 3}, ["trainer.max_stepz is not a key", "trainer.max_steps?"]),
        ({"lr": 3}, ["optim.lr?"]),
        ({"data.path": "/no/such.jsonl"}, ["data.path", "/no/such.jsonl"]),
        ({"teacher.path": "/no/such"}, ["teacher.path", "/no/such"]),
        ({"data.global_batch_size": 5}, ["data.global_batch_size=5", "multiple of 2"]),
        ({"parallel.tp": 4}, ["parallel.tp=4", "2 query groups", "It allows 1, 2"]),
        ({"parallel.pp": 2, "trainer.devices": 3}, ["3 rank(s)", "multiple of 2"]),
        ({"loss.beta": 0.3}, ["loss.beta=0.3", "forward_kl"]),
        ({"loss": "jsd", "loss._target_": "a.B"}, ["loss=jsd and loss._target_=a.B"]),
        ({"loss": "jds"}, ["jds", "jsd?"]),
        ({"pairs.layers": "[[decoder.layer.1,embedding]]"}, ["no layer decoder.layer.1", "decoder.layers.1"]),
        ({"pairs.layers": "[[embedding,decoder.layers.3]]"}, ["teacher has no layer decoder.layers.3"]),
        ({"trainer.max_steps": None, "data.path": None}, ["trainer.max_steps is not set", "data.path is not set"]),
        ({"optim.lr": "fast", "sed": 1, "data.path": "/no/such.txt"}, ["3 problems", "fast", "seed?", "/no/such.txt"]),
    ],
)
def test_keys(refused, keys, words):
    message = refused(keys)
    assert [word for word in words if word not in message] == [], message


def test_a_cut_off_weights_file(refused, job, tmp_path):
    weights = shutil.copytree(job["teacher.path"], tmp_path / "teacher") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert str(weights) in refused({"teacher.path": weights.parent})


def test_tokenizers_with_two_ids_swapped(refused, job, tmp_path):
    file = shutil.copytree(job["teacher.path"], tmp_path / "teacher") / "tokenizer.json"
    content = json.loads(file.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["q"], vocabulary["z"] = vocabulary["z"], vocabulary["q"]
    file.write_text(json.dumps(content))
    assert "'q'" in refused({"teacher.path": file.parent})


def test_an_unsupported_release(refused, monkeypatch):
    monkeypatch.setitem(versions.SUPPORTED, "megatron-core", ">=9.1,<9.2")
    message = refused({})
    assert f"megatron-core {metadata.version('megatron-core')}" in message
    assert "megatron-core>=9.1,<9.2" in message


def test_the_default_length_is_within_the_models_positions_and_cuts_few_rows(job, tmp_path, capsys):
    assert train.main(arguments(job, {"data.seq_length": None, "dry_run": True, "out_dir": tmp_path / "run"})) == 0
    assert " sequences of 128 " in capsys.readouterr().out
    write_rows(tmp_path / "long.jsonl", [140] * 2 + [9] * 98, seed=0)
    keys = {"data.seq_length": None, "data.path": tmp_path / "long.jsonl", "out_dir": tmp_path / "run"}
    assert train.main(arguments(job, keys)) == 2
    message = capsys.readouterr().err
    assert (
        "the default data.seq_length=128 cuts tokens off 2 of 100" in message and "data.seq_length=144 fits" in message
    )


def test_a_folder_with_other_files_is_left_alone(job, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("mine")
    assert train.main(arguments(job, {"out_dir": tmp_path})) == 2
    assert "config.yaml" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("argv", [["--help"], ["--cfg", "job"], ["optim.lrr=1"]])
def test_quick_answers_import_nothing_slow(argv):
    script = f"import sys; from nemo_kd import train; train.main({argv}); print(sorted(sys.modules))"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert [name for name in ("torch", "transformers", "nemo") if repr(name) in imported.splitlines()[-1]] == []
