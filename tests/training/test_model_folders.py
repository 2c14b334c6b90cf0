"""A model's folder means the same to each backend and command. The numbered cases are in `shared/data/inputs`."""

import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

from nemo_kd import convert, describe, evaluate, generate, prune, train
from nemo_kd.backends import open_for
from nemo_kd.backends.transformers import TransformersBackend
from nemo_kd.checkpoints import open_model
from nemo_kd.errors import UserError
from tests.checkpoints.helpers import edit_json
from tests.checkpoints.in_transformers import FOREIGN, LONG_TOKENS
from tests.checkpoints.test_transformers_5 import in_transformers
from tests.environments import only_in_4
from tests.every_family import save_tiny, tiny_config
from tests.generation.helpers import answers_in, greedy, load, read_rows, run_generate
from tests.generation.test_every_family import logits_together, on_the_device
from tests.launching.loopback_hub import NAME, TOKEN, LoopbackHub
from tests.ranks import run_ranks
from tests.tiny import YARN, tiny_hf
from tests.training_runs import arguments, run_train

ROPE = {"rope_type": "default", "rope_theta": 70.0}


def evaluate_line(case, teacher):
    options = ["--teacher", teacher, "--data", case / "data.jsonl", "--seq-length", 200, "--json"]
    return list(map(str, [case / "student/model", *options, "trainer.precision=fp32"]))


def loss_on(case, model):
    ids = torch.tensor([row["input_ids"] for row in read_rows(case / "data.jsonl")])
    return model(ids, labels=ids).loss.item()


@pytest.mark.stack
def test_24_a_teacher_keeps_the_rope_that_5_saved(build_case, capsys):
    case, model, _ = build_case(24)
    assert evaluate.main(evaluate_line(case, case / "model")) == 0
    assert json.loads(capsys.readouterr().out)["teacher_loss"] == pytest.approx(loss_on(case, model), abs=1e-5)


def _logits(folders):
    return [logits_together(on_the_device(folder), LONG_TOKENS)[0] for folder in folders]


@pytest.mark.stack
@pytest.mark.container
def test_models_that_5_saved_give_the_logits_that_5_gives(tmp_path):
    expected = in_transformers(5, "save_foreign", tmp_path)
    (logits,) = run_ranks(
        _logits, 1, [TransformersBackend().open(str(tmp_path / name)).path for name in FOREIGN], on_gpu=False
    )
    torch.testing.assert_close(dict(zip(FOREIGN, map(torch.tensor, logits), strict=True)), expected, atol=1e-4, rtol=0)


@only_in_4
@pytest.mark.container
@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("olmo2", {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}, "has rope_parameters"),
        ("olmo3", {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE | YARN}}, "has rope_param"),
        ("olmo3", {"rope_parameters": {"full_attention": ROPE, "sliding_attention": {"rope_theta": 9}}}, "has rope_p"),
        (
            "modernbert-decoder",
            {"rope_parameters": {"full_attention": ROPE | YARN, "sliding_attention": ROPE}},
            "rope_p",
        ),
        ("granite", {"rope_parameters": ROPE, "rope_scaling": YARN}, "Merge the two"),
        ("llama", {"rope_parameters": ROPE, "rope_scaling": YARN}, "Merge the two"),
        ("nemotron", {"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2.0}}, "leaves out"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "has swiglu_limit"),
        ("gemma", {"use_bidirectional_attention": True}, "has use_bidirectional_attention"),
        ("olmo2", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "has layer_types"),
    ],
)
def test_what_4_would_pass_over_is_refused(tmp_path, family, settings, message):
    save_tiny(tmp_path, tiny_config(family))
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(UserError, match=message):
        open_for("auto", str(tmp_path), None, tmp_path / "cache")


def test_both_backends_refuse_to_tie_weights_that_differ(tmp_path):
    edit_json(tiny_hf(tmp_path) / "config.json", tie_word_embeddings=True)
    with pytest.raises(UserError, match="differ"):
        open_model(tmp_path).tensors["embedding.word_embeddings.weight"]
    with pytest.raises(UserError, match="tie_word_embeddings"):
        TransformersBackend().open(str(tmp_path))
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert TransformersBackend().open(str(tmp_path)).architecture.vocab_size == 50


@pytest.mark.parametrize(("family", "stated", "expected"), [("gemma3", [2, 9], [2, 9]), ("llama", None, [])])
def test_both_backends_take_the_stop_tokens_that_the_config_states(tmp_path, family, stated, expected):
    save_tiny(tmp_path, tiny_config(family))
    (tmp_path / "generation_config.json").unlink()
    settings = json.loads((tmp_path / "config.json").read_text()) | {"eos_token_id": stated}
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
    assert [read(str(tmp_path)).stop_tokens for read in (open_model, TransformersBackend().open)] == [expected] * 2


@pytest.mark.stack
@pytest.mark.container
@pytest.mark.parametrize(
    ("place", "rope"),
    [
        ("local", None),
        (f"hub/models--lab--small/snapshots/{'0123456789' * 4}", None),
        (
            f"hub/models--lab--far/snapshots/{'0123456789' * 4}",
            {"rope_type": "linear", "factor": 8, "rope_theta": 1e4},
        ),
    ],
)
def test_25_an_adapter_names_a_base_that_4_reads_as_training_did(build_case, tmp_path, place, rope):
    case, _, keys = build_case(25)
    student = shutil.copytree(case / "student/model", tmp_path / place)
    config = json.loads((student / "config.json").read_text())
    (student / "config.json").write_text(json.dumps(config | {"rope_parameters": rope or config["rope_parameters"]}))
    keys |= {"teacher.path": case / "model", "student.path": student, "data.path": case / "data.jsonl"}
    keys |= {"data.seq_length": 200, "data.global_batch_size": 1, "data.val_fraction": 0, "log.tensorboard": False}
    run = run_train(case / "run", keys, {"trainer.precision": "fp32"})
    assert json.loads((run / "adapter/adapter_config.json").read_text())["base_model_name_or_path"].startswith("./")
    adapted, ids = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter"), torch.arange(40, 100)[None]
    torch.testing.assert_close(adapted(ids).logits, load(run / "hf")(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.stack
def test_26_an_adapter_beside_weights_is_refused_with_a_way_out_that_works(build_case, tmp_path, capsys):
    case, meant, _ = build_case(26)
    assert evaluate.main(evaluate_line(case, case / "model")) == 2
    said = capsys.readouterr().err
    assert "adapter_config.json" in said

    names = {"BASE": case / "model", "ADAPTER": tmp_path / "adapter", "NEW": tmp_path / "merged"}
    names["ADAPTER"].mkdir()
    for file in list(names["BASE"].glob("adapter_*")):
        shutil.move(file, names["ADAPTER"])
    exec(said[said.index("peft.") : said.index(", and save")], {"peft": peft, "transformers": transformers} | names)
    transformers.AutoTokenizer.from_pretrained(names["BASE"]).save_pretrained(names["NEW"])
    assert evaluate.main(evaluate_line(case, names["NEW"])) == 0
    assert json.loads(capsys.readouterr().out)["teacher_loss"] == pytest.approx(loss_on(case, meant), abs=1e-5)


def with_adapter(folder, family, is_alone):
    """In a pickle, as older releases of `peft` wrote it."""
    adapted = peft.get_peft_model(load(tiny_hf(folder, family)), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.save_pretrained(folder, safe_serialization=False)
    for name in ("config.json", "model.safetensors") * is_alone:
        (folder / name).unlink()
    return folder


@pytest.mark.parametrize(("family", "is_alone"), [("llama", False), ("olmo2", False), ("llama", True)])
def test_every_command_refuses_an_adapter(job, tmp_path, capsys, family, is_alone):
    model, data, out = with_adapter(tmp_path / "model", family, is_alone), job["data.path"], tmp_path / "out.jsonl"
    roles = [{"teacher.path": model, "teacher.backend": name} for name in ("auto", "megatron", "transformers")]
    lines = [(train, arguments(job, role, {"out_dir": out})) for role in [*roles, {"student.path": model}]]
    lines += [
        (evaluate, [model, "--data", data]),
        (generate, [model, "--data", data, "--out", out]),
        (convert, [model, out, "--to", "nemo"]),
        (prune, [model, out, "--data", data, "--num-layers", 1]),
        (describe, [model]),
    ]
    for command, line in lines:
        assert command.main(list(map(str, line))) == 2
        assert "adapter_config.json" in capsys.readouterr().err and not out.exists()


@pytest.mark.parametrize(("is_alone", "advice"), [(False, f"hf download {NAME} --revision"), (True, "and no model")])
def test_an_adapter_on_the_hub_is_refused_before_any_weights_are_fetched(tmp_path, is_alone, advice):
    with LoopbackHub() as hub:
        hub.push(with_adapter(tmp_path / "model", "llama", is_alone))
        environment = os.environ | hub.variables | {"HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home")}
        command = [sys.executable, "-m", "nemo_kd.describe", NAME]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "adapter_config.json" in result.stderr and advice in result.stderr
    assert not [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))]


@pytest.mark.stack
def test_32_padding_changes_no_answer(build_case):
    case, model, keys = build_case(32)
    written = run_generate(case / "model", case / "data.jsonl", case / "out.jsonl", "--temperature", 0, keys=keys)
    prompts = [row["input_ids"] for row in read_rows(case / "data.jsonl")]
    assert answers_in(written) == [greedy(model, prompt, 8, [model.config.eos_token_id]) for prompt in prompts]
