"""Scores in `train` and `evaluate`, against the greedy answers of `transformers`."""

import json
import shutil
import statistics

import pytest

from nemo_kd import compare, evaluate, train
from nemo_kd.runs.folder import RunFolder
from nemo_kd.verification.texts import make_tokenizer
from tests.generation.helpers import greedy, load, read_rows, write_rows
from tests.permissions import modes, umask
from tests.tiny import tiny_hf, tiny_tokenizer
from tests.training_runs import OUT_OF_TIME, also_on_gpus, assert_same_run, on_this_machine, rows, run_train

pytestmark = pytest.mark.stack
OURS, LONGEST = "tests.scoring.functions:", 20  # beyond data.seq_length
PROMPTS = [[1, *range(4 + number, 6 + 3 * number)] for number in range(7)]


@pytest.fixture(scope="module")
def scored(job, tmp_path_factory):
    """The row's own answer is the teacher's for every second prompt, as far as it fits."""
    teacher, held_out = load(job["teacher.path"]), []
    for number, prompt in enumerate(PROMPTS):
        answer = [9, 9] if number % 2 else greedy(teacher, prompt, 2)
        held_out.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer, "number": number})
    file = write_rows(tmp_path_factory.mktemp("scored") / "val.jsonl", held_out)
    keys = {"data.val_path": file, "data.val_fraction": 0, "trainer.val_check_interval": 2, "log.samples": 0}
    return job | keys | {"score.function": OURS + "of_the_ids", "score.max_new_tokens": LONGEST}


def expected(model):
    answers = [greedy(load(model), prompt, LONGEST) for prompt in PROMPTS]
    texts = tiny_tokenizer().batch_decode(answers, skip_special_tokens=True)
    return texts, statistics.fmean(sum(ids) % 97 / 97 for ids in answers[:3] + answers[4:])


def stored(run, step):
    return json.loads((run / f"scores/step_{step:08d}.json").read_text())


@pytest.fixture(scope="module")
def whole(scored, tmp_path_factory):
    return run_train(tmp_path_factory.mktemp("whole") / "run", scored)


@pytest.mark.parametrize(
    "layout",
    [
        {"trainer.devices": 2},
        {"parallel.pp": 2},
        *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ({}, {"parallel.tp": 2})),
    ],
    ids=str,
)
def test_scores_are_those_of_transformers_also_after_a_resume(scored, whole, layout, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in OUT_OF_TIME.items():
            patch.setenv(name, value)
        run = run_train(tmp_path / "run", scored, layout)
    first = (run / "scores/teacher.json").stat()
    assert RunFolder(run).steps() == [1]
    run_train(run, scored, layout)
    assert (run / "scores/teacher.json").stat().st_mtime_ns == first.st_mtime_ns

    theirs, teacher_score = expected(scored["teacher.path"])
    validations = {row["step"]: row for row in rows(run, "val")}
    assert list(validations) == [0, 2, 4, 6]
    for step, model in {0: scored["student.path"], 6: run / "hf"}.items():
        ours, score = expected(model)
        examples = stored(run, step)["examples"]
        assert [(each["answer"], each["teacher_answer"]) for each in examples] == list(zip(ours, theirs, strict=True))
        assert [validations[step][name] for name in ("val_score", "teacher_score")] == [score, teacher_score]
    assert_same_run(run, whole, tolerance=1e-4 if layout else 0)


@also_on_gpus(1, pytest.mark.exhaustive)
def test_scoring_changes_no_number_of_training(scored, tmp_path):
    keys = {"student.hidden_dropout": 0.1, "on_policy.fraction": 0.5, "on_policy.max_new_tokens": 4}
    plain = run_train(tmp_path / "plain", scored, keys, {"score.function": None, "score.max_new_tokens": None})
    assert_same_run(run_train(tmp_path / "run", scored, keys), plain, without=["val_score", "teacher_score"])


@pytest.mark.parametrize("layout", ["", "trainer.devices=4 parallel.pp=2 teacher.backend=transformers"])
def test_evaluate_gives_the_runs_scores_and_every_answer(scored, whole, layout, tmp_path, capfd):
    options = [whole, "--data", scored["data.val_path"], "--teacher", scored["teacher.path"], "--json", *layout.split()]
    options.insert(1, "trainer.precision=fp32")
    options += ["--score", OURS + "of_the_ids", "--max-new-tokens", LONGEST, "--answers", tmp_path / "answers.jsonl"]
    capfd.readouterr()
    assert evaluate.main(list(map(str, options))) == 0
    result, last = json.loads(capfd.readouterr().out), rows(whole, "val")[-1]
    assert (result["score"], result["teacher_score"]) == (last["val_score"], last["teacher_score"])
    for name in ("score", "teacher_score", "score_share"):
        assert result[f"{name}_low"] < result[name] < result[f"{name}_high"]
    assert result["scored_examples"] == 6
    assert read_rows(tmp_path / "answers.jsonl") == [{"version": 1} | each for each in stored(whole, 6)["examples"]]


def test_evaluate_scores_prompts_alone_and_replaces_only_its_own_file(scored, whole, tmp_path, capsys):
    texts = expected(whole / "hf")[0]
    given = [
        {"input_ids": prompt, "labels": [-100] * len(prompt), "reference": text if number < 3 else "other"}
        for number, (prompt, text) in enumerate(zip(PROMPTS, texts, strict=True))
    ]
    file, answers = write_rows(tmp_path / "prompts.jsonl", given), tmp_path / "answers.jsonl"
    options = [str(each) for each in (whole, "--data", file, "--score", "exact", "--max-new-tokens", LONGEST)]
    options.insert(1, "trainer.precision=fp32")
    before = file.read_bytes()
    assert evaluate.main([*options, "--answers", str(file)]) == 2 and file.read_bytes() == before
    assert "holds something else" in capsys.readouterr().err
    write_rows(answers, [{"version": 1} | each for each in stored(whole, 6)["examples"]])
    assert evaluate.main([*options, "--answers", str(answers), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == 3 / 7
    assert [row["score"] for row in read_rows(answers)] == [1, 1, 1, 0, 0, 0, 0]


def test_opening_a_run_never_imports_its_function(scored, whole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text("open('imported', 'w')")
    config = shutil.copytree(whole, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace(OURS, "theirs:"))
    assert evaluate.main(["run", "--data", str(scored["data.val_path"])]) == compare.main(["run"]) == 0
    assert train.main(["--config-name", str(config), "--cfg", "job"]) == 0
    assert not (tmp_path / "imported").exists()


def scripted(tmp_path, monkeypatch, *entries):
    """The first two calls are the trial and step 0. With no teacher, each validation makes one."""
    (tmp_path / "script.json").write_text(json.dumps(entries))
    monkeypatch.setenv("SCRIPT", str(tmp_path / "script.json"))
    keys = {"teacher.path": None, "balancer.alpha": 0, "pairs": None, "score.function": OURS + "scripted"}
    return keys | {"trainer.val_check_interval": 1, "score.max_new_tokens": 2}


def test_the_best_step_and_patience_go_by_the_score(scored, whole, tmp_path, monkeypatch, capsys):
    keys = scripted(tmp_path, monkeypatch, 0, 0.9, 0.25, 0.5, 0.375, 0.25, 0, 0.75, 0.25)
    keys |= {"export.step": "best", "trainer.patience": 2, "trainer.devices": 2}
    run = run_train(tmp_path / "run", scored, keys)
    assert RunFolder(run).steps()[-1] == 4 and RunFolder(run).state["exported_step"] == 2
    assert "The student scores 0.500" in capsys.readouterr().out
    run_train(run, scored, keys)
    assert "Raise trainer.patience to go on" in capsys.readouterr().err and len(rows(run)) == 4
    run_train(run, scored, keys, {"trainer.patience": 3})
    assert len(rows(run)) == 6 and RunFolder(run).state["exported_step"] == 5

    capsys.readouterr()
    assert compare.main([str(whole), str(run), "--json", "--out", str(tmp_path / "page.html")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [each["metrics"]["val_score"] for each in result["runs"]] == [0.75, rows(whole, "val")[-1]["val_score"]]
    assert any("scores can't be compared" in note for note in result["notes"])


def test_a_function_that_fails_later_loses_no_step(scored, tmp_path, monkeypatch, capsys):
    keys = scripted(tmp_path, monkeypatch, 0, 0, 0.5, "raise", "crash", None, 0.25, "raise")
    run = run_train(tmp_path / "run", scored, keys)
    assert [row.get("val_score") for row in rows(run, "val")] == [0, 0.5, None, None, None, 0.25, None]
    printed = capsys.readouterr()
    assert all(cause in printed.err for cause in ("ZeroDivisionError", "ended its process", "left out every example"))
    assert "The scores of step 6 are missing" in printed.out and (run / "hf/config.json").exists()


def test_a_function_beside_the_config_is_tried_before_training(scored, tmp_path, capsys):
    (tmp_path / "mine_to_try.py").write_text(
        "def check(completions, **_):\n    return [completions[0][0]['content']]\n"
    )
    keys = on_this_machine(scored, {"score.function": "mine_to_try:check", "out_dir": tmp_path / "run"})
    for more in ([], ["dry_run=true"]):
        assert train.main([*keys, *more, "--config-dir", str(tmp_path)]) == 2
        assert "raised TypeError" in capsys.readouterr().err and not (tmp_path / "run/logs").exists()


@also_on_gpus()
def test_each_model_is_asked_in_its_own_template_and_private_data_stays_so(tmp_path):
    """The held-out rows are prompts alone, so the score is all that a validation has."""
    keys = {"teacher.cross_tokenizer": True, "teacher.system_prompt": "Be brief", "trainer.max_steps": 1}
    asked = [[{"role": "user", "content": text}] for text in ("the year?", "then", "café 12")]
    answers = {}
    for role, kind in {"teacher": "pieces", "student": "bytes"}.items():
        tokenizer = make_tokenizer(kind)
        keys[f"{role}.path"] = folder = tiny_hf(tmp_path / role, tokens=len(tokenizer), eos_token_id=0, bos_token_id=0)
        for file in folder.glob("*token*"):
            file.unlink()
        tokenizer.save_pretrained(folder)
        rules = [{"role": "system", "content": "Be brief"}] * (role == "teacher")
        prompts = [
            tokenizer.apply_chat_template(rules + each, add_generation_prompt=True, return_dict=False) for each in asked
        ]
        answers[role] = [greedy(load(folder), prompt, 6, stops=(0, 1)) for prompt in prompts]
    keys["data.path"] = write_rows(tmp_path / "train.jsonl", [{"prompt": "Say", "completion": "there"}])
    held_out = [{"messages": each, "number": 0} for each in asked]
    keys["data.val_path"] = write_rows(tmp_path / "val.jsonl", held_out)
    keys |= {"score.function": OURS + "of_the_ids", "on_policy.max_new_tokens": 6, "data.global_batch_size": 1}
    with umask(0o022):
        run = run_train(tmp_path / "run", keys, {"data.seq_length": 48, "trainer.precision": "fp32"})
    first = rows(run, "val")[0]
    ours, theirs = (statistics.fmean(sum(ids) % 97 / 97 for ids in answers[role]) for role in ("student", "teacher"))
    assert first == {"split": "val", "step": 0, "val_score": ours, "teacher_score": theirs}
    assert modes(run / "scores") | modes(run / "report.html") == {0o700, 0o600}
    assert "café" not in (run / "hf/README.md").read_text()
