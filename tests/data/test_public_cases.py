"""The cases of `shared/data/inputs` that are about rows and templates, through the commands that their README gives."""

import json

import pytest

from nemo_kd import evaluate, generate, train
from tests.training_runs import arguments, rows, run_train

ACROSS = {"teacher.cross_tokenizer": True}
ASKED = "<|user|>Ready?<|end|><|assistant|>"


def student_of(case):
    return case / "student/model" if (case / "student").exists() else case / "model"


def job_of(case):
    models = {"teacher.path": case / "model", "student.path": student_of(case), "data.path": next(case.glob("data*"))}
    sizes = {"data.seq_length": 200, "data.global_batch_size": 1, "data.val_fraction": 0, "trainer.max_steps": 1}
    return models | sizes | {"log.tensorboard": False}


def dry_run(case, capsys, *keys):
    capsys.readouterr()
    assert train.main(arguments(job_of(case), *keys, {"dry_run": True, "out_dir": case / "run"})) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("number", "example"),
    [
        (27, "<|assistant|>⟦Wren, robin, star⟧"),
        (30, "<|assistant|>⟦Hello.<|user|>⟧Bye.<|assistant|>⟦Goodbye.<|user|>⟧"),
        (35, "<|end|><|assistant|>The colour is⟦ green.<|end|>⟧"),
        (38, "⟦<think>Three divides it.</think>No.<|end|>⟧"),
        (39, "\n<|user|>What is 2 and 3?<|end|><|assistant|>⟦the student's answer⟧"),
        (
            40,
            "<|system|>Answer in one word.<|end|><|user|>Is the tide in?<|end|><|assistant|>"
            '⟦<|call|>tide {"port": "Hull"}<|end|>⟧<|tool|>low<|end|><|assistant|>⟦No.<|end|>⟧',
        ),
        (41, "\n<|user|>Name a tree.<|end|><|assistant|>⟦the student's answer⟧"),
    ],
)
def test_the_dry_run_shows_the_right_example(build_case, capsys, number, example):
    case, _, keys = build_case(number)
    printed = dry_run(case, capsys, keys)
    assert example + "\n" in printed and " lost " not in printed and "unused" not in printed


@pytest.mark.stack
@pytest.mark.parametrize(
    ("number", "keys", "example"),
    [
        (28, {}, "<|assistant|>⟦<|call|>tide<|wait|>⟧"),
        (33, ACROSS, ASKED + "⟦<think>hm</think>Yes<|end|>⟧"),
        (34, ACROSS, ASKED + "⟦Yes⟧"),
    ],
)
def test_generated_answers_are_trained_on_as_they_were_meant(build_case, capsys, number, keys, example):
    case, _, own = build_case(number)
    files = ["--data", case / "data.jsonl", "--out", case / "answers.jsonl", "--temperature", 0]
    assert generate.main(list(map(str, [case / "model", *files, "data.seq_length=200", *arguments(own)]))) == 0
    printed = dry_run(case, capsys, keys, {"data.path": case / "answers.jsonl"})
    assert example + "\n" in printed and "\n0.0% of the student's positions align" not in printed


@pytest.mark.stack
def test_29_the_export_stops_after_a_call(build_case):
    case, _, _ = build_case(29)
    settings = json.loads((run_train(case / "run", job_of(case)) / "hf/generation_config.json").read_text())
    assert sorted(settings["eos_token_id"]) == [256, 262, 263]


@pytest.mark.stack
def test_36_only_the_teacher_sees_the_privileged_context(build_case, capsys):
    case, _, keys = build_case(36)
    assert "ferry" not in (printed := dry_run(case, capsys, keys)) and "teacher_context of 1 row" in printed
    assert rows(run_train(case / "run", job_of(case), keys))[0]["loss"] > 0.01


@pytest.mark.stack
def test_37_an_answer_aligns_again_after_a_character_that_is_normalized(build_case, capsys):
    case, _, _ = build_case(37)
    options = ["--teacher", case / "model", "--data", case / "data.jsonl", "--seq-length", 200, "--json"]
    assert evaluate.main(list(map(str, [student_of(case), *options, *arguments(ACROSS)]))) == 0
    assert json.loads(capsys.readouterr().out)["aligned_share"] == pytest.approx(66 / 69)  # but for e and its accent
