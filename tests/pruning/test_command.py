import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_kd.checkpoints import open_model
from nemo_kd.config.data import DataConfig
from nemo_kd.data import prepare_data
from nemo_kd.files.owned import incoming
from nemo_kd.prune import main
from nemo_kd.pruning.generating import AnsweredPrompts
from nemo_kd.pruning.stack import Stack
from tests.data.helpers import jsonl
from tests.pruning.helpers import hf_logits, on_a_rank
from tests.tiny import tiny_hf

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return str(tiny_hf(tmp_path_factory.mktemp("source")))


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "données (1), a.txt"
    path.write_text("the quick brown fox jumps over the lazy dog.\n" * 20)
    return str(path)


def test_every_format_holds_the_same_student(source, text, tmp_path):
    sizes = ["--num-layers", "2", "--hidden-size", "24", "--ffn-hidden-size", "20", "--num-query-groups", "1"]
    for name in ("hf", "nemo", "megatron"):
        assert main([source, str(tmp_path / name), *sizes, "--data", text, "--to", name]) == 0
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "hf").config
    assert (config.num_hidden_layers, config.hidden_size, config.intermediate_size) == (2, 24, 20)
    assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim) == (2, 1, 8)
    assert len(json.loads((tmp_path / "hf" / "pruning.json").read_text())["layers"]) == 2
    expected = open_model(tmp_path / "hf")
    for name in ("nemo", "megatron"):
        model = open_model(tmp_path / name)
        assert (model.format, model.architecture) == (name, expected.architecture)
        assert all(torch.equal(model.tensors[key], tensor) for key, tensor in expected.tensors.items())


def test_without_data_it_says_what_it_calibrates_on(source, tmp_path, capsys):
    assert main([source, str(tmp_path), "--num-layers", "3"]) == 0
    output = capsys.readouterr()
    assert "No --data" in output.err and "num_layers: 4 -> 3" in output.out
    assert len(AutoTokenizer.from_pretrained(tmp_path)) == 50


def test_a_result_that_no_hugging_face_class_holds(text, tmp_path, capsys):
    arguments = [str(tiny_hf(tmp_path / "gpt2", "gpt2")), str(tmp_path / "out"), "--num-attention-heads", "2"]
    assert main([*arguments, "--data", text, "--to", "hf"]) == 2
    assert "--hidden-size 8 times --num-attention-heads" in capsys.readouterr().err
    assert main([*arguments, "--data", text]) == 0
    assert open_model(tmp_path / "out").format == "nemo"


def test_a_checkpoint_that_megatron_wrote(shared_data, tmp_path):
    checkpoint = shared_data / "checkpoints" / "megatron_core_llama_tp2_pp2"
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"input_ids": list(range(30)), "labels": list(range(30))}))
    arguments = ["--num-layers", "1", "--ffn-hidden-size", "7", "--data", str(rows), "--to", "megatron"]
    assert main([str(checkpoint), str(tmp_path / "out"), *arguments]) == 0
    arch = open_model(tmp_path / "out").architecture
    assert (arch.num_layers, arch.ffn_hidden_size) == (1, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Set any of --num-layers, --hidden-size"),
        (["--num-layers", "5"], "--num-layers=5 is more than the source has. Choose at most 4."),
        (["--num-attention-heads", "3"], "Choose from 2, 4, or change --num-query-groups"),
        (["--num-layers", "2", "--width-tokens", "8"], "--width-tokens=8 has no effect"),
        (["--num-layers", "2", "--data", "./absent.txt"], "absent.txt"),
    ],
)
def test_mistakes_name_the_flag(source, tmp_path, capsys, arguments, message):
    assert main([source, str(tmp_path / "out"), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(source, capsys):
    assert main([source, source, "--num-layers", "2"]) == 2
    assert "already exists" in capsys.readouterr().err
    assert open_model(source).architecture.num_layers == 4


def test_a_second_command_is_refused_the_destination_and_a_file_put_there_stays(source, tmp_path, capsys):
    out = tmp_path / "out"
    with incoming(out) as first:
        assert main([source, str(out), "--num-layers", "2"]) == 2
        assert "Another command is writing" in capsys.readouterr().err
        out.mkdir()
        (out / "notes").write_text("mine")
        assert main([source, str(out), "--num-layers", "2"]) == 2
        (first.folder / "result").write_text("first")
    assert {file.name: file.read_text() for file in out.iterdir()} == {"notes": "mine", "result": "first"}


def _answered(source, data):
    return list(AnsweredPrompts(Stack(open_model(source)), data))


def test_prompts_alone_are_answered_by_the_source(source, tmp_path):
    prompts = jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"what is {number}"} for number in range(20)])
    sizes = ["--num-layers", "2", "--hidden-size", "24", "--depth-tokens", "256", "--width-tokens", "256"]
    assert main([source, str(tmp_path / "out"), *sizes, "--refit-tokens", "512", "--data", str(prompts)]) == 0
    assert open_model(tmp_path / "out").architecture.num_layers == 2

    tokenizers = dict.fromkeys(("teacher_tokenizer", "student_tokenizer"), Path(source))
    inputs = {"vocab_size": 50, "cache_dir": tmp_path, "seed": 0, "answer_room": 1} | tokenizers
    data = prepare_data(DataConfig(path=str(prompts), val_fraction=0), **inputs)
    samples, log_likelihoods = on_a_rank(_answered, source, data), []
    asked = {tuple(sample["tokens"][: sample["loss_mask"].argmax() + 1]) for sample in samples}
    assert asked == {tuple(prompt.tokens) for at in range(20) for prompt in data.sequences.prompts(at)}
    for sample in samples:
        ids = torch.from_numpy(sample["tokens"])
        losses = torch.nn.functional.cross_entropy(hf_logits(source, ids[None])[:-1], ids[1:], reduction="none")
        log_likelihoods.append(-losses[sample["loss_mask"][:-1]])
    assert torch.cat(log_likelihoods).mean() > -math.log(50)  # above that of random tokens


def test_a_log_gets_a_line_at_each_interval(source, text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("nemo_kd.pruning.progress.SECONDS_BETWEEN_LINES", 0.001)
    assert main([source, str(tmp_path / "out"), "--num-layers", "1", "--data", text]) == 0
    printed = capsys.readouterr().err
    assert re.search(r"^Pruning: .* \d+ of \d+ \(00:\d\d\)$", printed, re.M) and "\r" not in printed


def test_a_bad_size_is_refused_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "nemo_kd.prune", "a", "b", "--num-layers", "0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "'0' is not a positive whole number" in result.stderr
    assert " torch\n" not in result.stderr


@pytest.mark.exhaustive
def test_pruning_imports_no_megatron(source, text, tmp_path):
    """Importing it unguarded compiles a CUDA extension, which fails on a login node. Its rank guards that."""
    script = "import sys, nemo_kd.prune as p; assert p.main(sys.argv[1:]) == 0 and 'megatron.core' not in sys.modules"
    arguments = [source, str(tmp_path / "out"), "--num-layers", "2", "--data", text]
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == 0
