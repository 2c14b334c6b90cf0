"""Oversized settings are refused at once, and `cache_dir` receives all that is unpacked."""

import re
import shutil
import time

import pytest
import yaml

from nemo_kd import describe, train
from nemo_kd.checkpoints import Layout, open_model, write_megatron, write_nemo
from tests.checkpoints.helpers import edit_json, edit_ranks, writable_copy
from tests.checkpoints.test_nemo1 import CONFIG, packed, unpacked
from tests.tiny import tiny_hf

HUGE = 10**9
SIZES = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}


@pytest.fixture
def refused(capsys):
    def check(command, *arguments):
        start = time.process_time()
        assert command.main([str(argument) for argument in arguments]) == 2
        assert time.process_time() - start < 5
        return capsys.readouterr().err

    return check


def dry_run(folder, *keys):
    (folder / "rows.txt").write_text("a few words of text " * 20)
    usual = [f"data.path={folder / 'rows.txt'}", "data.seq_length=16", "data.val_fraction=0", "trainer.max_steps=1"]
    return [*usual, f"out_dir={folder / 'run'}", "dry_run=true", *keys]


@pytest.mark.parametrize(
    ("family", "key"),
    [
        *((family, "num_hidden_layers") for family in ("llama", "qwen2", "mamba2")),
        *(("llama", key) for key in ("num_attention_heads", "hidden_size", "intermediate_size", "vocab_size")),
        ("gpt2", "n_layer"),
        ("mixtral", "num_local_experts"),
        *(("qwen3_moe", key) for key in ("num_experts", "num_local_experts")),  # as 4.57 and 5 spell it
    ],
)
def test_a_size_in_config_json(tmp_path, refused, family, key):
    edit_json(tiny_hf(tmp_path, family) / "config.json", **{"num_local_experts": ..., key: HUGE})
    assert f"{key}={HUGE}. That is over the limit of" in refused(describe, tmp_path)


def test_experts_are_counted_over_all_layers(tmp_path, refused):
    edit_json(tiny_hf(tmp_path, "mixtral") / "config.json", num_hidden_layers=4000, num_local_experts=4000)
    assert "16,000,000 experts in all" in refused(describe, tmp_path)


def test_so_are_those_of_a_family_that_transformers_runs(tmp_path, refused):
    (tmp_path / "config.json").write_text('{"model_type": "olmoe", "num_hidden_layers": 4000, "num_experts": 4000}')
    assert "16,000,000 experts in all" in refused(
        train, *dry_run(tmp_path, f"student.path={tmp_path}", "balancer.alpha=0")
    )


@pytest.mark.parametrize("key", ["num_layers", "pipeline_model_parallel_size"])
def test_a_size_in_megatrons_args(llama, tmp_path, refused, key):
    write_megatron(open_model(llama), tmp_path / "model", Layout())
    edit_ranks(tmp_path / "model", lambda content: setattr(content["args"], key, HUGE))
    assert f"{key}={HUGE}. That is over the limit" in refused(describe, tmp_path / "model")


@pytest.mark.parametrize("name", ["context/model.yaml", "model_config.yaml"])
def test_a_size_in_nemos_configs(llama, tmp_path, refused, name):
    write_nemo(open_model(llama), model := tmp_path / "model")
    (model / "model_config.yaml").write_text(yaml.safe_dump(SIZES))
    (model / name).write_text((model / name).read_text().replace("num_layers: 4", f"num_layers: {HUGE}"))
    assert f"num_layers={HUGE}. That is over the limit" in refused(describe, model)


@pytest.mark.parametrize("key", ["num_layers", "num_moe_experts", "num_attention_heads", "kv_channels"])
def test_a_size_of_a_student_from_scratch(llama, tmp_path, refused, key):
    keys = [f"teacher.path={llama}", f"student.architecture.{key}={HUGE}"]
    assert f"student.architecture.{key} is {HUGE}. That is over the limit" in refused(train, *dry_run(tmp_path, *keys))


@pytest.mark.parametrize("depth", [100, 100_000])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_deep_json(llama, tmp_path, refused, name, depth):
    file = writable_copy(llama, tmp_path / "model") / name
    file.write_text('{"extra": ' + "[" * depth + "]" * depth + "," + file.read_text()[1:])
    assert f"{name} is nested too deeply" in refused(describe, file.parent)


@pytest.mark.parametrize("depth", [40, 200])
def test_a_deep_model_config(llama, tmp_path, refused, depth):
    write_nemo(open_model(llama), model := tmp_path / "model")
    (model / "model_config.yaml").write_text(yaml.safe_dump(SIZES) + "extra: " + "{a: " * depth + "1" + "}" * depth)
    assert re.search("model_config.yaml.*(deep|nest)", refused(describe, model))


def test_references_that_multiply(llama, tmp_path, refused):
    write_nemo(open_model(llama), model := tmp_path / "model")
    chain = {f"level{n}": f"${{level{n + 1}}}" * 10 for n in range(12)} | {"level12": 1, "num_layers": "${level0}"}
    (model / "model_config.yaml").write_text(yaml.safe_dump(SIZES | chain))
    assert "has num_layers=" in refused(describe, model)


def test_a_graph_that_multiplies(llama, tmp_path, refused):
    write_nemo(open_model(llama), model := tmp_path / "model")
    (model / "context/model.yaml").unlink()
    lists = {
        str(n): {"type": {"name": "list"}, "items": [["", {"type": "ref", "key": str(n + 1)}]] * 10} for n in range(12)
    }
    edit_json(model / "context/io.json", root={"type": "ref", "key": "0"}, objects=lists | {"12": 1})
    assert "io.json expands to over" in refused(describe, model)


def test_cache_dir_is_obeyed(llama, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_KD_CACHE", str(tmp_path / "default"))
    folder = unpacked(upstream / "megatron_core_llama_tp2_pp2", tmp_path / "model")
    (folder / "model_config.yaml").write_text(CONFIG)
    lone = shutil.copy(llama / "tokenizer.json", tmp_path / "lone.json")
    edit_json(writable_copy(llama, tmp_path / "new") / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    keys = [f"teacher.path={packed(folder)}", f"teacher.tokenizer={lone}", f"student.path={tmp_path / 'new'}"]
    assert train.main(dry_run(tmp_path, *keys, "data.tokenizer=student", f"cache_dir={tmp_path / 'mine'}")) == 0
    assert not (tmp_path / "default").exists()
    assert [len(list(tmp_path.glob(f"mine/{kind}/*/.seal"))) for kind in ("archives", "tokenizers")] == [1, 2]
