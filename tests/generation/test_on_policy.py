"""On-policy runs through the real command. The matrix holds their numbers to float64."""

import json
import shutil
import signal

import pytest
import torch
import transformers

from nemo_kd import evaluate, record, train
from nemo_kd.config.training import OnPolicyConfig
from nemo_kd.runs.folder import RunFolder
from tests.generation.helpers import alone, greedy, load, read_rows, write_rows
from tests.ranks import run_ranks
from tests.tiny import tiny_hf
from tests.training_runs import arguments, assert_same_run, rows, run_train, start_train, wait_for

SAMPLED = {"on_policy.fraction": 1, "on_policy.max_new_tokens": 8, "trainer.max_steps": 5}
PROMPTS = [[5 + (7 * row + at) % 40 for at in range(1 + row % 6)] for row in range(20)]


def _samples(run):
    return read_rows(run / "samples.jsonl")


def _on_own_answers(student, teacher, limit=8, stops=(2,)):
    """The student's greedy answers to `PROMPTS`, and both models' log-probabilities there."""
    student, teacher = load(student), load(teacher)
    answers = [greedy(student, prompt, limit, stops) for prompt in PROMPTS]
    pairs = [(torch.tensor([prompt + answer]), len(prompt)) for prompt, answer in zip(PROMPTS, answers, strict=True)]
    s, t = (
        torch.cat([model(ids).logits[0, start - 1 : -1] for ids, start in pairs]).double().log_softmax(-1)
        for model in (student, teacher)
    )
    metrics = {
        "answer_length": len(s) / len(answers),
        "truncated_share": sum(answer[-1] not in stops for answer in answers) / len(answers),
    }
    return s, t, metrics


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", alone(PROMPTS))


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return run_train(tmp_path_factory.mktemp("unbroken") / "run", job, SAMPLED)


@pytest.mark.parametrize(
    ("fraction", "start", "steps"),
    [(0, 1, []), (1, 8, [8, 9, 10]), (0.5, 1, [1, 3, 5, 7, 9]), (0.3, 1, [1, 4, 7]), (0.25, 3, [3, 7])],
)
def test_on_policy_steps_are_evenly_spread(fraction, start, steps):
    assert list(filter(OnPolicyConfig(fraction=fraction, start_step=start).includes, range(1, 11))) == steps


def test_rollouts_grow_to_their_full_length():
    settings = OnPolicyConfig(fraction=1, start_step=3, max_new_tokens=10, ramp_steps=4)
    assert list(map(settings.longest_rollout, range(3, 9))) == [3, 5, 8, 10, 10, 10]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"on_policy.ramp_steps": 5}, "on_policy.ramp_steps has no effect without on-policy steps"),
        ({"on_policy.temperature": 0.5}, "on_policy.temperature has no effect without on-policy steps"),
        ({"on_policy.max_new_tokens": 5, "log.samples": 0}, "on_policy.* has no effect"),
        (SAMPLED | {"on_policy.temperature": 0, "on_policy.top_p": 0.9}, "on_policy.top_p has no effect"),
        (SAMPLED | {"teacher.logits": "recorded", "pairs": None}, "teacher.logits holds only the data's"),
        (SAMPLED | {"balancer.alpha": 0.5}, "balancer.alpha has no effect when every step is on-policy"),
        (SAMPLED | {"balancer": "matched"}, "balancer=matched has no effect when every step is on-policy"),
        ({"on_policy.fraction": 0.5, "balancer.alpha": 0, "teacher.path": None, "pairs": None}, "need a teacher"),
        ({"on_policy.fraction": 1.5}, "on_policy.fraction=1.5"),
    ],
)
def test_settings_without_an_effect_are_refused(job, tmp_path, capsys, keys, message):
    assert train.main(arguments(job, keys, {"out_dir": tmp_path / "run"})) == 2
    assert message in capsys.readouterr().err


def test_nothing_is_recorded_for_a_run_that_could_not_use_it(job, tmp_path, capsys):
    assert record.main(arguments(job, SAMPLED, {"teacher.logits": tmp_path / "recorded", "pairs": None})) == 2
    assert "teacher.logits holds only the data's" in capsys.readouterr().err
    assert not (tmp_path / "recorded").exists()


@pytest.mark.parametrize(
    "keys", [{}, {"on_policy.fraction": 0.5}, {"on_policy.fraction": 1, "on_policy.start_step": 2}]
)
def test_prompts_alone_in_ordinary_steps_name_the_two_ways_on(job, prompts, tmp_path, capsys, keys):
    assert train.main(arguments(job, keys, {"data.path": prompts, "out_dir": tmp_path / "run"})) == 2
    error = capsys.readouterr().err
    assert "on_policy.fraction=1" in error and "nemo-kd generate" in error


def test_the_memory_plan_has_the_cache(job, tmp_path, capsys):
    def plan(keys):
        sizes = {"data.seq_length": 2**17, "data.global_batch_size": 64, "dry_run": True, "out_dir": tmp_path}
        assert train.main(arguments(job, sizes, keys)) == 0
        lines = capsys.readouterr().out.splitlines()
        at = next(index for index, line in enumerate(lines) if "activations" in line)
        return dict(zip(lines[at].split(), map(float, lines[at + 1].split()), strict=True))

    ordinary, few, many = plan({}), plan(SAMPLED | {"on_policy.batch_size": 2}), plan(SAMPLED)
    assert "cache" not in ordinary and few["total"] == ordinary["total"] < many["total"]
    layers, keys_and_values = 2, 2 * 2 * 8
    assert many["cache"] - few["cache"] == pytest.approx(62 * 2**17 * layers * keys_and_values * 4 / 1e9, abs=0.01)


@pytest.mark.stack
@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        {"trainer.devices": 2, "data.micro_batch_size": 1, "on_policy.batch_size": 1},
        {"parallel.tp": 2, "parallel.sp": True, "parallel.cp": 2},
    ],
    ids=["DP=2", "TP=2, SP x CP=2"],
)
def test_five_sampled_steps_are_the_same_in_any_layout(job, unbroken, tmp_path, layout):
    run = run_train(tmp_path / "run", job, SAMPLED, layout)
    assert_same_run(run, unbroken, tolerance=2e-5)
    assert [row["answer_length"] for row in rows(run)] == [row["answer_length"] for row in rows(unbroken)]
    assert len({row["answer_length"] for row in rows(run)}) > 1 and "lm" not in rows(run)[0]
    assert _samples(run) == _samples(unbroken)


@pytest.mark.stack
@pytest.mark.gpu
def test_a_killed_run_goes_on_with_the_same_tokens(job, tmp_path):
    keys = SAMPLED | {"trainer.max_steps": 16, "trainer.val_check_interval": 3, "on_policy.fraction": 0.75}
    run = tmp_path / "run"
    process = start_train(run, job, keys, {"checkpoint.every_n_steps": 2})
    wait_for(lambda: len(rows(run)) >= 4 and RunFolder(run).steps())
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(rows(run)) < 16
    whole = run_train(tmp_path / "whole", job, keys)
    assert_same_run(run_train(run, job, keys), whole)
    assert _samples(run) == _samples(whole)


@pytest.mark.stack
def test_rollouts_use_the_latest_output_rows_of_lora(job, tmp_path):
    """A validation or a save brings those up to date too, so a run with one after each step is the reference."""
    keys = SAMPLED | {
        "student.lora.rank": 2,
        "student.lora.tokens": "[3,4,5,6]",
        "optim.lr": 0.5,
        "trainer.max_steps": 3,
    }
    runs = [run_train(tmp_path / str(each), job, keys, {"trainer.val_check_interval": each}) for each in (1, 3)]
    often, once = ([row["loss"] for row in rows(run)] for run in runs)
    assert once == often


@pytest.mark.stack
@pytest.mark.container
def test_a_run_on_prompts_alone_validates_on_its_own_answers_with_both_models_stop_tokens(job, prompts, tmp_path):
    teacher = shutil.copytree(job["teacher.path"], tmp_path / "teacher")
    own_stop = greedy(load(job["student.path"]), PROMPTS[0], 3)[-1]
    (teacher / "generation_config.json").write_text(json.dumps({"eos_token_id": [own_stop]}))
    keys = {"teacher.path": teacher, "data.path": prompts, "data.val_path": prompts, "data.val_fraction": 0}
    keys |= {"on_policy.temperature": 0, "data.pack": True, "trainer.devices": 2, "trainer.max_steps": 1}
    run = run_train(tmp_path / "run", job, SAMPLED, keys)

    for row, student in zip(rows(run, "val"), (job["student.path"], run / "hf"), strict=True):
        s, t, expected = _on_own_answers(student, teacher, stops=(2, own_stop))
        expected["val_kd_logits"] = (t.exp() * (t - s)).sum(-1).mean().item()
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < rows(run, "val")[0]["truncated_share"] < 1
    assert set(load(run / "hf").generation_config.eos_token_id) == {2, own_stop}


@pytest.mark.stack
def test_samples_are_both_models_greedy_answers_and_change_no_number(job, tmp_path, capsys, monkeypatch):
    answered = [{"input_ids": [*prompt, 7, 2], "labels": [-100] * len(prompt) + [7, 2]} for prompt in PROMPTS[2:5]]
    keys = {"data.val_path": write_rows(tmp_path / "val.jsonl", answered), "data.val_fraction": 0}
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)  # a log shows no text from a closed folder
    keys |= {"trainer.max_steps": 4, "trainer.val_check_interval": 2, "student.hidden_dropout": 0.1}
    run = run_train(tmp_path / "run", job, keys, {"trainer.devices": 2})
    shown = capsys.readouterr().err
    assert_same_run(
        run, without := run_train(tmp_path / "without", job, keys, {"trainer.devices": 2, "log.samples": 0})
    )
    assert not (without / "samples.jsonl").exists()

    tokenizer, samples = transformers.AutoTokenizer.from_pretrained(job["student.path"]), _samples(run)
    assert [row["step"] for row in samples] == [0] * 3 + [2] * 3 + [4] * 3
    for role, folder, written in (
        ("teacher", job["teacher.path"], samples[6:]),
        ("student", job["student.path"], samples[:3]),
        ("student", run / "hf", samples[6:]),
    ):
        for prompt, row in zip(PROMPTS[2:5], written, strict=True):
            answer = greedy(load(folder), prompt, 17 - len(prompt))
            text = tokenizer.decode(answer[: -1 if answer[-1] == 2 else None], clean_up_tokenization_spaces=False)
            assert (row["prompt"], row[role], row[f"{role}_truncated"]) == (
                tokenizer.decode(prompt),
                text,
                answer[-1] != 2,
            )
    assert "teacher" in shown and samples[0]["prompt"].strip() in shown


@pytest.mark.stack
@pytest.mark.parametrize("layout", ["", "parallel.pp=2 parallel.vpp=2 trainer.devices=4"], ids=["one rank", "VPP x DP"])
def test_evaluate_adds_the_reverse_kl_on_the_models_own_answers(job, prompts, tmp_path, capsys, layout):
    s, t, expected = _on_own_answers(job["student.path"], job["teacher.path"])
    expected["rollout_kl"] = (s.exp() * (s - t)).sum(-1).mean().item()
    answered = [{"input_ids": [*prompt, 7], "labels": [-100] * len(prompt) + [7]} for prompt in PROMPTS]
    data = prompts if layout else write_rows(tmp_path / "answered.jsonl", answered)
    options = [job["student.path"], "--teacher", job["teacher.path"], "--data", data, "--on-policy", "--json"]
    keys = ["on_policy.temperature=0", "on_policy.max_new_tokens=8", "trainer.precision=fp32", *layout.split()]
    assert evaluate.main([*map(str, options), *keys]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert result.get("tokens") == (None if layout else len(PROMPTS))


@pytest.mark.parametrize(
    ("options", "message"), [(["--on-policy"], "--teacher"), (["on_policy.top_p=0.5"], "without --on-policy")]
)
def test_evaluate_refuses_half_of_a_request(job, capsys, options, message):
    assert evaluate.main([str(job["student.path"]), *options, "--data", str(job["data.path"])]) == 2
    assert message in capsys.readouterr().err


def _answers_through_modelopt(store, folder):
    import modelopt.torch.opt as mto

    mto.enable_huggingface_checkpointing()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return [greedy(model, prompt, 8) for prompt in PROMPTS[:4]]


@pytest.mark.stack
def test_a_quantized_student_writes_with_its_quantizers(job, tmp_path):
    model = tiny_hf(tmp_path / "model", num_hidden_layers=2, hidden_size=128, head_dim=64, intermediate_size=256)
    keys = {"teacher.path": model, "student.path": model, "student.quantize": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG"}
    keys |= {
        "data.val_path": write_rows(tmp_path / "val.jsonl", alone(PROMPTS[:4])),
        "data.val_fraction": 0,
        "pairs": None,
    }
    keys |= {"trainer.max_steps": 2, "student.calibration_sequences": 2, "optim.lr": 1e-4, "parallel.pp": 2}
    run = run_train(tmp_path / "run", job, SAMPLED, keys)

    (answers,) = run_ranks(_answers_through_modelopt, 1, run / "hf", join=False)
    tokenizer, last = transformers.AutoTokenizer.from_pretrained(model), _samples(run)[-4:]
    texts = [tokenizer.decode(each, clean_up_tokenization_spaces=False).removesuffix("</s>") for each in answers]
    assert [row["student"] for row in last] == texts != [row["teacher"] for row in last]
    assert all(row["grad_norm"] > 0 for row in rows(run))
