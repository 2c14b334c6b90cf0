"""The matrix holds LoRA's gradients to float64. These tests are of what a run leaves, and what it refuses."""

import json
import shutil

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import nemo_kd
from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import CheckpointFiles
from tests.checkpoints.helpers import edit_json
from tests.tiny import tiny_hf
from tests.training_runs import on_this_machine, run_train, tiny_job

LORA = {"student.lora.rank": 2, "student.lora.alpha": 6, "trainer.max_steps": 3, "pairs": None, "log.samples": 0}
TOKENS = torch.arange(3, 19)[None]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@torch.no_grad()
def check_with_peft(run):
    """`peft` finds the base model by the name in the adapter's config."""
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter", attn_implementation="eager")
    merged = AutoModelForCausalLM.from_pretrained(run / "hf", attn_implementation="eager")
    with adapted.disable_adapter():
        assert (adapted(TOKENS).logits - merged(TOKENS).logits).abs().max() > 0.01
    assert_close(adapted(TOKENS).logits, merged(TOKENS).logits, atol=1e-4, rtol=0)
    assert_close(adapted.merge_and_unload().state_dict(), merged.state_dict(), atol=1e-6, rtol=0)
    return json.loads((run / "adapter/adapter_config.json").read_text())


@pytest.mark.stack
@pytest.mark.parametrize(
    ("family", "keys"),
    [("phi3", {"parallel.tp": 2}), ("gpt2", {"student.lora.targets": "[linear_qkv,linear_fc2]"}), ("gemma3_text", {})],
)
def test_hf_is_the_base_model_with_the_adapter(family, keys, tmp_path):
    student = tiny_hf(tmp_path / family, family)
    run = run_train(tmp_path / "run", tiny_job(tmp_path), LORA, {"student.path": student}, keys)
    shutil.rmtree(student)
    assert check_with_peft(run)["base_model_name_or_path"].startswith("./run/.base_")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (run / "adapter" / name).read_bytes() == (run / "hf" / name).read_bytes()
    assert ModelCard.load(run / "adapter/README.md").data.library_name == "peft"


@pytest.mark.stack
def test_an_adapter_never_loads_the_base_of_a_run_that_took_its_place(tmp_path):
    job = tiny_job(tmp_path) | LORA
    moved = run_train(tmp_path / "run", job).rename(tmp_path / "moved")
    run_train(tmp_path / "run", job, {"student.path": tiny_hf(tmp_path / "other", seed=5, num_hidden_layers=2)})
    with pytest.raises((OSError, ValueError), match="base_"):
        peft.AutoPeftModelForCausalLM.from_pretrained(moved / "adapter")
    check_with_peft(run_train(moved, job))


@pytest.mark.stack
def test_a_base_from_the_hub_is_named_by_its_id_and_commit(tmp_path, monkeypatch):
    commit = "0123456789" * 4
    snapshot = tiny_hf(tmp_path / f"hub/models--lab--small/snapshots/{commit}")
    edit_json(snapshot / "config.json", rope_parameters=..., rope_theta=1e4)  # as both releases read it
    run = run_train(tmp_path / "run", tiny_job(tmp_path), LORA, {"student.path": snapshot})
    config = json.loads((run / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("lab/small", commit)
    assert not (run / "base").exists()
    assert not [file for file in (run / "adapter").iterdir() if str(tmp_path).encode() in file.read_bytes()]


@pytest.mark.stack
def test_a_save_merges_each_weight_once(tmp_path):
    import lightning.pytorch as pl

    class Merged(pl.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            saved = [model.core_module.sharded_state_dict() for _ in range(2)]
            weights = [each["decoder.layers.0.mlp.linear_fc2.weight"].data for each in saved]
            self.steps = [*getattr(self, "steps", []), (weights[0] is weights[1], float(weights[0].sum()))]

    nemo_kd.run(*on_this_machine(tiny_job(tmp_path), LORA, {"out_dir": "run"}), callbacks=[merged := Merged()])
    are_same, sums = zip(*merged.steps, strict=True)
    assert all(are_same) and len(set(sums)) == 3


@pytest.mark.stack
def test_a_pruned_student_comes_with_its_base_and_only_adapters_have_optimizer_state(tmp_path, capsys):
    job = tiny_job(tmp_path) | LORA | {"student.path": None, "student.prune.num_layers": 2}
    run = run_train(tmp_path / "run", job)
    check_with_peft(run)
    tensors, _ = read_chunked(CheckpointFiles.of(run / "checkpoints/step_00000003/weights"))
    states = [key for key in tensors if key.startswith("optimizer.")]
    assert states and all(key.endswith(("lora.a", "lora.b")) for key in states)

    shutil.rmtree(run / "adapter")
    check_with_peft(run_train(run, job))
    run_train(run, job, {"student.lora.rank": 4, "resume.allow_changes": True, "trainer.max_steps": 4}, status=2)
    assert "student.lora.rank can't change within a run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"student.lora.rank": None}, "student.lora.alpha has no effect without student.lora.rank"),
        ("llama", {"student.lora.targets": "[q_proj]"}, "'linear_qkv', 'linear_proj'"),
        ("llama", {"student.quantize": "int8"}, "can't be used with student.quantize"),
        ("llama", {"parallel.pp": 5}, "no adapter to train"),
        ("mixtral", {"student.lora.targets": "linear_fc1"}, "can't adapt experts"),
        ("mamba2", {}, "a student that is a Mamba stack"),
    ],
)
def test_refusals(family, keys, message, tmp_path, capsys):
    student = {"student.path": tiny_hf(tmp_path / family, family), "dry_run": True}
    run_train(tmp_path / "run", tiny_job(tmp_path), LORA, student, keys, status=2)
    assert message in capsys.readouterr().err
