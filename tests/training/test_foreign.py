"""Models that `transformers` runs, through each command. The matrix holds their gradients to float64."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from nemo_kd import evaluate, generate, record, train
from nemo_kd.architecture.tensors import forward_flops
from nemo_kd.backends.transformers import TransformersBackend
from nemo_kd.checkpoints import open_model
from tests.generation.helpers import alone, answers_in, command_line, greedy, load, read_rows, run_generate, write_rows
from tests.generation.test_every_family import logits_together, on_the_device
from tests.ranks import run_ranks
from tests.tiny import tiny_hf
from tests.training_runs import arguments, assert_same_run, rows, run_train

PROMPTS = [[3 + (11 * row + 5 * at) % 47 for at in range(size)] for row, size in enumerate([1, 9, 2, 14, 2, 3])]
NO_PAIRS = {"pairs": None, "trainer.max_steps": 2}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Gemma 2's arithmetic, capped scores and logits included, in a class that has no native family."""
    return tiny_hf(tmp_path_factory.mktemp("gemma"), "vaultgemma")


def _edited(model, folder, **settings):
    file = shutil.copytree(model, folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


@pytest.mark.stack
def test_a_llama_teacher_gives_the_same_run_on_both_backends(job, tmp_path):
    runs = [
        run_train(tmp_path / name, job, NO_PAIRS, {"teacher.backend": name}) for name in ("megatron", "transformers")
    ]
    assert_same_run(*runs, tolerance=2e-5)
    ours, theirs = (read_rows(run / "samples.jsonl") for run in runs)
    assert ours == theirs and all(row["teacher"] for row in ours)


@pytest.mark.stack
def test_its_recording_teaches_as_it_does_itself(job, gemma, tmp_path):
    keys = NO_PAIRS | {"teacher.path": gemma, "log.samples": 0}
    recorded = {"teacher.logits": tmp_path / "logits", "record.kind": "top_k"}
    assert record.main(arguments(job, keys, recorded, {"student.path": None, "trainer.devices": 2})) == 0
    live, replayed = run_train(tmp_path / "live", job, keys), run_train(tmp_path / "replayed", job, keys, recorded)
    for name in ("kd_logits", "grad_norm"):
        assert [row[name] for row in rows(replayed)] == pytest.approx([row[name] for row in rows(live)], rel=3e-3)


@pytest.mark.stack
@pytest.mark.parametrize("is_teacher", [True, False], ids=["as the teacher, at PP=2", "as the model, at DP=2"])
def test_evaluate_gives_its_loss_and_kl(job, gemma, tmp_path, capsys, is_teacher):
    models = [job["student.path"], gemma][:: 1 if is_teacher else -1]
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [*prompt, 7]} for prompt in PROMPTS])
    layout = "parallel.pp=2" if is_teacher else "trainer.devices=2"
    options = [models[0], "--teacher", models[1], "--data", data, "--json", "trainer.precision=fp32", layout]
    assert evaluate.main(list(map(str, options))) == 0
    result = json.loads(capsys.readouterr().out)

    s, t = (torch.cat([load(each)(torch.tensor([p])).logits[0] for p in PROMPTS]).log_softmax(-1) for each in models)
    labels = torch.tensor([token for prompt in PROMPTS for token in [*prompt[1:], 7]])
    expected = {"kl": (t.exp() * (t - s)).sum(-1).mean().item(), "loss": torch.nn.functional.nll_loss(s, labels).item()}
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.stack
@pytest.mark.parametrize("family", ["vaultgemma", "gpt_oss", "deepseek_v3", "mamba"])
def test_generate_writes_its_greedy_answers_whatever_its_own_settings_for_sampling(tmp_path, family):
    model = tiny_hf(tmp_path / "model", family, seed=3)
    expected = [greedy(load(model), prompt, min(9, 16 - len(prompt))) for prompt in PROMPTS]
    transformers.GenerationConfig(eos_token_id=2, no_repeat_ngram_size=1).save_pretrained(model)
    data, flags = write_rows(tmp_path / "prompts.jsonl", alone(PROMPTS)), ["--temperature", 0, "--max-new-tokens", 9]
    written = run_generate(model, data, tmp_path / "out.jsonl", *flags, "--batch-size", 4, "data.seq_length=16")
    assert answers_in(written) == expected


@pytest.mark.stack
def test_both_backends_sample_the_same_tokens(job, tmp_path):
    data, flags = write_rows(tmp_path / "prompts.jsonl", alone(PROMPTS)), ["--max-new-tokens", 20, "--top-p", 0.9]
    ours, theirs = (
        run_generate(job["teacher.path"], data, tmp_path / f"{name}.jsonl", *flags, f"teacher.backend={name}")
        for name in ("megatron", "transformers")
    )
    assert ours == theirs and len({row["truncated"] for row in ours}) == 2


@torch.no_grad()
def _states_alone_and_together(folder, lengths):
    model, examples = on_the_device(folder), [torch.arange(3, 3 + length) for length in lengths]
    return [logits_together(model, [each])[0] for each in examples], logits_together(model, examples)


@pytest.mark.stack
def test_a_longer_neighbour_does_not_switch_an_examples_rotary_scaling(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0] * 2, "long_factor": [4.0] * 2}
    model = tiny_hf(tmp_path, "phi3", rope_scaling=scaling, original_max_position_embeddings=12)
    ((apart, together),) = run_ranks(_states_alone_and_together, 1, model, [9, 12, 13, 16, 1])
    torch.testing.assert_close(together, apart, atol=1e-5, rtol=0)


def test_the_plan_has_it_on_the_last_stage_and_shared_by_its_ranks(job, tmp_path, capsys):
    teacher = tiny_hf(tmp_path / "teacher", "olmo2", intermediate_size=2**14, num_hidden_layers=16)
    keys = {"teacher.path": teacher, "parallel.pp": 2, "parallel.tp": 2, "dry_run": True, "out_dir": tmp_path / "run"}
    assert train.main(arguments(job, NO_PAIRS, keys)) == 0
    printed = capsys.readouterr()
    lines = printed.out.splitlines()
    at = next(index for index, line in enumerate(lines) if "activations" in line)
    held = [float(line.split()[lines[at].split().index("teacher")]) for line in lines[at + 1 : at + 3]]
    assert held == [0, round((0.5 + 2 / 16) * 4 * load(teacher).num_parameters() / 1e9, 2)]
    assert "each 2 ranks of the last stage share" in printed.out and "transformers will run" in printed.err


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_its_flops_are_those_of_the_native_description(tmp_path, family):
    folder = str(tiny_hf(tmp_path, family))
    native, outline = (
        forward_flops(read(folder).architecture, 64) for read in (open_model, TransformersBackend().open)
    )
    assert outline == pytest.approx(native, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "keys", "message"),
    [
        ({}, {"student.path": None, "student.architecture.num_layers": 2}, "Name a student with student.path"),
        ({}, {"parallel.ep": 2}, "parallel.ep"),
        ({}, {"teacher.path": None, "teacher.backend": "transformers", "balancer.alpha": 0}, "teacher.backend has no"),
        ({"model_type": "olmo2"}, {"teacher.backend": "megatron"}, "The supported values are"),
        ({"model_type": "own_code"}, {}, "has no causal language model of that type"),
        ({"architectures": ["VaultGemmaForSequenceClassification"]}, {}, "no causal language model"),
        ({"num_hidden_layers": 10**9}, {}, "over the limit"),
        ({"hidden_size": "wide"}, {}, "transformers can't run"),
        ({"model_type": "llama", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, {}, "config.json"),
    ],
)
def test_what_cant_work_is_refused_before_training(job, gemma, tmp_path, capsys, settings, keys, message):
    given = {"teacher.path": _edited(gemma, tmp_path / "teacher", **settings), "out_dir": tmp_path / "run"}
    assert train.main(arguments(job, NO_PAIRS, {"teacher.backend": "auto"}, given, keys)) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_layout_that_would_split_it_is_refused(gemma, tmp_path, capsys):
    data = write_rows(tmp_path / "prompts.jsonl", alone(PROMPTS))
    assert generate.main(command_line(gemma, data, tmp_path / "out.jsonl", "parallel.tp=2")) == 2
    assert "Use trainer.devices" in capsys.readouterr().err


def _with_tensors(model, folder, change):
    file = shutil.copytree(model, folder) / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(file)), file, {"format": "pt"})


def _bidirectional(_, folder):
    tiny_hf(folder, "bert")


def _lacking(model, folder):
    _with_tensors(model, folder, lambda tensors: {k: v for k, v in tensors.items() if "1.mlp.up" not in k})


def _with_scales(model, folder):
    _with_tensors(model, folder, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)})


@pytest.mark.stack
@pytest.mark.parametrize(
    ("make", "message"),
    [(_bidirectional, "isn't causal"), (_lacking, "lacks model.layers.1.mlp"), (_with_scales, "has no place for")],
)
def test_a_model_that_would_teach_something_else_is_refused_as_it_loads(job, gemma, tmp_path, capsys, make, message):
    make(gemma, tmp_path / "teacher")
    run_train(tmp_path / "run", job, NO_PAIRS, {"teacher.path": tmp_path / "teacher"}, status=2)
    assert message in capsys.readouterr().err


def _load_with_a_twist(folder):
    from nemo_kd.errors import UserError

    def twist(module, _, output):
        if isinstance(module, transformers.GenerationMixin):
            output.logits[..., 5] -= 1

    with torch.nn.modules.module.register_module_forward_hook(twist), pytest.raises(UserError) as refusal:
        on_the_device(folder)
    return str(refusal.value)


@pytest.mark.stack
def test_logits_that_are_more_than_scaled_and_capped_are_refused(gemma):
    assert "does more to its output layer's products" in run_ranks(_load_with_a_twist, 1, gemma)[0]


@pytest.mark.stack
def test_a_models_own_code_never_runs(job, gemma, tmp_path, capsys):
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own")
    teacher = _edited(gemma, tmp_path / "teacher", auto_map=classes, _attn_implementation_internal="no such kernel")
    (teacher / "custom_generate").mkdir()
    for file in ["own.py", "custom_generate/generate.py"]:
        (teacher / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run_train(tmp_path / "run", job, NO_PAIRS, {"teacher.path": teacher})
    assert "which is never run" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_its_size_is_that_of_its_stored_weights(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_hf(tmp_path, "olmo2"), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    assert TransformersBackend().open(str(tmp_path)).dtype == torch.bfloat16
