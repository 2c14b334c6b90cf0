"""A student that `transformers` runs, through each command. The matrix holds its gradients to float64."""

import json
import re
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from nemo_kd import convert, describe, evaluate, record, train
from nemo_kd.export.casting import narrowed
from tests.checkpoints.helpers import edit_json
from tests.every_family import save_tiny, tiny_config
from tests.generation.helpers import alone, answers_in, greedy, load, read_rows, run_generate, write_rows
from tests.tiny import tiny_hf
from tests.training_runs import OUT_OF_TIME, arguments, assert_same_run, on_this_machine, rows, run_train, saved_state

pytestmark = pytest.mark.stack
IDS = torch.arange(3, 19)[None]
SHORT = {"trainer.max_steps": 2, "pairs": "final"}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return tiny_hf(tmp_path_factory.mktemp("granite"), "granite")


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def settings(folder):
    return {key: value for key, value in json.loads((folder / "config.json").read_text()).items() if "dtype" not in key}


@pytest.mark.parametrize(
    "keys",
    [
        {"data.pack": True, "data.val_fraction": 0.2},
        {
            "student.lora.rank": 3,
            "student.lora.tokens": "[2,7]",
            "on_policy.fraction": 0.5,
            "on_policy.max_new_tokens": 4,
        },
    ],
    ids=["packed", "LoRA, on-policy"],
)
def test_a_llama_gives_the_same_run_through_both_backends(job, tmp_path, keys):
    """Its padding's token is one that the data has, whose row `transformers` would leave untrained."""
    student = tiny_hf(tmp_path / "student", num_hidden_layers=3, pad_token_id=7)
    keys = keys | {"student.path": student, "trainer.max_steps": 4}
    ours, theirs = (
        run_train(tmp_path / each, job, keys, {"student.backend": each}) for each in ("megatron", "transformers")
    )
    for split in ("train", "val"):
        ignored = {"split": 0}
        torch.testing.assert_close(
            *([row | ignored for row in rows(run, split)] for run in (ours, theirs)), atol=1e-4, rtol=1e-4
        )
    torch.testing.assert_close(weights(ours / "hf"), weights(theirs / "hf"), atol=1e-4, rtol=0)
    assert read_rows(ours / "samples.jsonl") == read_rows(theirs / "samples.jsonl")


@pytest.mark.container
@pytest.mark.parametrize("family", ["granite", "gpt_oss"])
def test_it_resumes_at_another_number_of_ranks_though_its_source_is_gone(job, tmp_path, monkeypatch, family):
    keys = {"student.path": tiny_hf(tmp_path / "student", family), "trainer.max_steps": 3}
    unbroken, source = run_train(tmp_path / "unbroken", job, keys), settings(tmp_path / "student")
    with monkeypatch.context() as short_of_time:
        for name, value in OUT_OF_TIME.items():
            short_of_time.setenv(name, value)
        train.main(
            arguments(job, keys, {"trainer.devices": 2, "trainer.accelerator": "cpu", "out_dir": tmp_path / "run"})
        )
    assert len(rows(tmp_path / "run")) == 1
    names = set(weights(tmp_path / "student"))
    shutil.rmtree(tmp_path / "student")
    run = run_train(tmp_path / "run", job, keys)
    assert_same_run(run, unbroken, tolerance=1e-4)
    assert settings(run / "hf") == source and set(weights(run / "hf")) == names


def test_weights_that_stay_in_fp32_beside_bf16_resume_with_their_own_state(job, tmp_path, monkeypatch):
    keys = {"student.path": tiny_hf(tmp_path / "student", "deepseek_v3"), "trainer.precision": "bf16"}
    keys |= {"trainer.max_steps": 3, "trainer.devices": 2, "log.samples": 0}
    with monkeypatch.context() as short_of_time:
        for name, value in OUT_OF_TIME.items():
            short_of_time.setenv(name, value)
        train.main(on_this_machine(job, keys, {"out_dir": tmp_path / "run"}))
    assert len(rows(tmp_path / "run")) == 1
    assert_same_run(run := run_train(tmp_path / "run", job, keys), run_train(tmp_path / "unbroken", job, keys))
    state = saved_state(run)
    trained = [key for key in state if f"optimizer.state.exp_avg.{key}" in state]
    assert {state[key].dtype for key in trained} == {torch.float32, torch.bfloat16}


def test_fp8_weights_are_refused_and_a_bound_that_is_infinite_is_exported(granite, tmp_path, capsys):
    edit_json(shutil.copytree(granite, tmp_path / "fp8") / "config.json", quantization_config={"quant_method": "fp8"})
    assert convert.main([str(tmp_path / "fp8"), str(tmp_path / "out"), "--to", "hf"]) == 2
    assert "with fp8 weights can only teach" in capsys.readouterr().err
    assert narrowed("Gemma 4's input_max", torch.tensor(torch.inf), torch.bfloat16).isinf()


def test_a_target_that_only_experts_have_is_refused(job, tmp_path, capsys):
    keys = {"student.path": tiny_hf(tmp_path / "student", "gpt_oss"), "student.lora.rank": 2}
    run_train(tmp_path / "run", job, keys, {"student.lora.targets": "[linear_qkv,linear_fc1]"}, status=2)
    assert "finds no linear_fc1 to adapt" in capsys.readouterr().err


def test_a_run_opens_in_every_command(job, granite, tmp_path, capsys):
    run = run_train(tmp_path / "run", job, SHORT, {"student.path": granite, "export.dtype": "bf16"})
    assert {tensor.dtype for tensor in weights(run / "hf").values()} == {torch.bfloat16}
    assert convert.main([str(run), str(tmp_path / "exact"), "--to", "hf"]) == 0
    assert convert.main([str(run), str(tmp_path / "native"), "--to", "nemo"]) == 2
    assert "converts only with --to hf" in capsys.readouterr().err
    model = load(tmp_path / "exact")

    assert describe.main([str(run), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["family"], facts["backend"], facts["parameters"]) == (
        "granite",
        "transformers",
        model.num_parameters(),
    )
    assert "decoder.layers.3.mlp" in facts["pair_layers"]

    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": IDS[0].tolist()}])
    assert evaluate.main([str(run), "--data", str(data), "--json", "trainer.precision=fp32"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(model(IDS, labels=IDS).loss.item(), rel=1e-5)

    prompts, flags = (
        write_rows(tmp_path / "prompts.jsonl", alone([[5, 6]])),
        ["--temperature", 0, "--max-new-tokens", 5],
    )
    assert answers_in(run_generate(run, prompts, tmp_path / "out.jsonl", *flags)) == [greedy(model, [5, 6], 5)]

    again = run_train(tmp_path / "again", job, SHORT, {"student.path": run})
    assert rows(again, "val")[0]["val_lm"] == pytest.approx(rows(run, "val")[-1]["val_lm"], rel=1e-6)


def test_its_answers_are_scored(job, granite, tmp_path):
    keys = {"student.path": granite, "score.function": "exact", "score.max_new_tokens": 3, "trainer.devices": 2}
    run = run_train(tmp_path / "run", job, SHORT, keys, {"teacher.backend": "transformers"})
    assert all({"val_score", "teacher_score"} <= set(row) for row in rows(run, "val"))


def test_it_is_cut_from_its_teacher_and_resumes(job, tmp_path):
    teacher = tiny_hf(tmp_path / "teacher", "gpt_oss")
    keys = {
        "teacher.path": teacher,
        "student.path": None,
        "student.prune.num_layers": 3,
        "student.prune.num_experts": 3,
    }
    run = run_train(tmp_path / "run", job, SHORT, keys)
    run_train(run, job, SHORT, keys, {"trainer.max_steps": 3})
    config, kept = load(run / "hf").config, json.loads((run / "pruning.json").read_text())
    assert (config.num_local_experts, len(rows(run))) == (3, 3) and "num_experts" in (run / "report.html").read_text()
    assert config.layer_types == [load(teacher).config.layer_types[layer] for layer in kept["layers"]]


@pytest.mark.parametrize(
    "family", ["lfm2", "gpt2", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("phi", "gemma3_text"))]
)
def test_peft_gives_the_merged_model_from_its_adapters(job, tmp_path, family):
    save_tiny(tmp_path / "student", tiny_config(family))
    for file in job["student.path"].glob("token*"):
        shutil.copy(file, tmp_path / "student")
    keys = {"student.path": tmp_path / "student", "student.backend": "transformers", "student.lora.rank": 2}
    run = run_train(tmp_path / "run", job, SHORT, keys, {"student.lora.tokens": "[5,9]" if family != "phi" else "[]"})
    merged, base = load(run / "hf")(IDS).logits, load(run / "base")
    torch.testing.assert_close(base(IDS).logits, load(tmp_path / "student")(IDS).logits, atol=0, rtol=0)
    assert (merged - base(IDS).logits).abs().max() > 0.01
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, run / "adapter")(IDS).logits, merged, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("family", "keys"), [("qwen3_5", {"student.prune.num_layers": 3}), ("gemma3", {})])
def test_the_text_of_a_vision_language_model_trains_and_its_export_is_whole(job, tmp_path, family, keys):
    config = tiny_config(family)
    config.get_text_config().vocab_size = 50
    config.vision_config.update({"depth": 1, "out_hidden_size": 32} if family == "qwen3_5" else {})
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.save_pretrained(source := tmp_path / "student")
    (source / "preprocessor_config.json").write_text('{"patch_size": 16, "_name_or_path": "/a/path", "auto_map": {}}')
    keys = keys | {"student.path": source, "student.backend": "transformers", "optim.weight_decay": 0.5}
    run = run_train(tmp_path / "run", job, SHORT, keys)

    exported, found = transformers.AutoModelForImageTextToText.from_pretrained(run / "hf", output_loading_info=True)
    assert type(exported) is type(whole) and not any(found.values())
    assert len({frozenset(re.sub(r"\d+", "N", name) for name in weights(each)) for each in (source, run / "hf")}) == 1
    before = whole.state_dict()
    for name, weight in exported.named_parameters():
        is_of_text = "language_model" in name or "lm_head" in name
        assert is_of_text != (name in before and weight.equal(before[name])), name
    assert json.loads((run / "hf/preprocessor_config.json").read_text()) == {"patch_size": 16}
    assert exported.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 18)


def test_mxfp4_experts_are_expanded_and_exported_so(job, tmp_path):
    """As GPT-OSS is published. Each byte holds two values, here 1 and -2, and a scale of 127 is 1."""
    source = tiny_hf(tmp_path / "student", "gpt_oss", intermediate_size=32)
    tensors = weights(source)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0xC2, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, source / "model.safetensors", {"format": "pt"})
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    run = run_train(tmp_path / "run", job, SHORT, {"student.path": source, "optim.lr": 1e-4})
    change = load(run / "hf").model.layers[0].mlp.experts.down_proj - torch.tensor([1.0, -2.0]).repeat(16)[:, None] / 16
    assert 0 < change.abs().max() < 1e-3 and "quantization_config" not in settings(run / "hf")


def test_a_recording_made_for_it_by_a_sharded_teacher_teaches_it(job, granite, tmp_path):
    keys = {"teacher.path": granite, "student.path": granite, "teacher.logits": tmp_path / "logits", "pairs": None}
    keys |= {"record.kind": "top_k", "record.shard_size": 7, "trainer.max_steps": 1}
    assert record.main(arguments(job, keys, {"trainer.devices": 2, "trainer.accelerator": "cpu"})) == 0
    assert rows(run_train(tmp_path / "run", job, keys))[0]["kd_logits"] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parallel.tp": 2}, "Use trainer.devices instead"),
        ({"student.quantize": "int8"}, "choose a student of a native family"),
        ({"student.hidden_dropout": 0.1}, "student.hidden_dropout has no effect"),
        ({"parallel.bucket_size": 100}, "parallel.bucket_size has no effect"),
        ({"student.router_loss_weight": 0.1}, "has no experts"),
        ({"student.backend": "megatron"}, "The supported values are"),
        ({"student.prune.hidden_size": 16}, "Choose from student.prune.num_layers, student.prune.ffn_hidden_size"),
        ({"pairs": None, "pairs.layers": "[[decoder.layers.9,embedding]]"}, "has no layer decoder.layers.9"),
        ({"teacher.shards": 1}, "teacher.shards has no effect"),
        ({"teacher.backend": "transformers", "teacher.shards": 2}, "must divide the 1 rank"),
    ],
)
def test_what_cant_work_is_refused_before_training(job, granite, tmp_path, capsys, keys, message):
    assert train.main(arguments(job, {"student.path": granite, "out_dir": tmp_path / "run"}, keys)) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_run_keeps_its_backend(job, tmp_path, capsys):
    run = run_train(tmp_path / "run", job, SHORT, {"student.backend": "transformers"})
    run_train(run, job, SHORT, {"trainer.max_steps": 3}, status=2)
    assert "Set student.backend=transformers" in capsys.readouterr().err


def test_a_checkpoint_of_a_later_version_is_refused(job, granite, tmp_path, capsys):
    run = run_train(tmp_path / "run", job, SHORT, {"student.path": granite})
    edit_json(next(run.glob("checkpoints/*/context/nemo_kd.json")), version=2)
    assert describe.main([str(run)]) == 2 and "Upgrade nemo-kd" in capsys.readouterr().err
