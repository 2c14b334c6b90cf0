"""Several teachers, through each command. The matrix holds their gradients to float64."""

import json
import pickle
from functools import partial

import lightning.pytorch as pl
import pytest
import yaml

from nemo_kd import evaluate, train
from nemo_kd.jobs.train import supervise
from nemo_kd.verification.cases import TWO, Case
from nemo_kd.verification.check import arguments_for, planned, train_quietly, write_inputs
from tests.generation.helpers import greedy, load, write_rows
from tests.tiny import tiny_hf, tiny_tokenizer
from tests.training_runs import arguments, rows, run_train

SCORED = {"score.function": "exact", "score.max_new_tokens": 3, "on_policy.max_new_tokens": 3}


@pytest.fixture(scope="module")
def keys(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for first, name in ((3, "train"), (20, "val")):
        ids = {
            "code": [[first + at, 5, 6, 7, at] for at in range(4)],
            "math": [[first, 8 + at, 9, 10] for at in range(2)],
        }
        given = (
            {"input_ids": each, "labels": [-100, -100, *each[2:]], "teacher_id": own}
            for own in ids
            for each in ids[own]
        )
        write_rows(folder / f"{name}.jsonl", given)
    teachers = {"teachers.code.path": job["teacher.path"], "teachers.math.path": tiny_hf(folder / "granite", "granite")}
    data = {"data.path": folder / "train.jsonl", "data.val_path": folder / "val.jsonl", "data.val_fraction": None}
    return job | teachers | data | SCORED | {"teacher.path": None, "pairs": None, "trainer.max_steps": 3}


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    return run_train(tmp_path_factory.mktemp("run") / "run", keys)


@pytest.mark.stack
def test_each_teacher_answers_its_own_prompts_and_has_its_own_figures(keys, run):
    last, tokenizer = rows(run, "val")[-1], tiny_tokenizer()
    assert last["val_tokens"] == last["val_tokens/code"] + last["val_tokens/math"]
    assert {f"{name}/math" for name in ("val_kl", "val_teacher_lm", "val_score", "teacher_score")} <= set(last)
    examples = json.loads((run / "scores/step_00000003.json").read_text())["examples"]
    given = [json.loads(line) for line in keys["data.val_path"].read_text().splitlines()]
    assert {each["teacher_id"] for each in examples} == {"code", "math"}
    for example in examples:
        row = given[int(example["place"].split()[-1]) - 1]
        answer = greedy(load(keys[f"teachers.{row['teacher_id']}.path"]), row["input_ids"][:2], 3)
        assert example["teacher_answer"] == tokenizer.decode(answer, skip_special_tokens=True)
    report, card = (run / "report.html").read_text(), (run / "hf/README.md").read_text()
    assert all(
        words in report for words in ("math: student after", "KL, by teacher", "prompts of code", "teacher math")
    )
    assert card.count("**Teacher:**") == 2 and str(keys["teachers.math.path"].parent) not in card


@pytest.mark.stack
def test_evaluate_gives_the_figures_of_the_runs_validation(keys, run, capsys):
    teachers = arguments({key: value for key, value in keys.items() if key.startswith("teachers.")})
    assert (
        evaluate.main([str(run), "--data", str(keys["data.val_path"]), *teachers, "--json", "--on-policy", "--speed"])
        == 0
    )
    found, last = json.loads(capsys.readouterr().out), rows(run, "val")[-1]
    for suffix in ("", "/code", "/math"):
        assert found[f"kl{suffix}"] == pytest.approx(last[f"val_kl{suffix}"], rel=1e-4)
        assert 0 < found[f"acceptance{suffix}"] < 1 and found[f"rollout_kl{suffix}"] > 0


@pytest.mark.stack
def test_its_config_resumes_it_and_a_changed_teacher_does_not(keys, run, tmp_path, capsys):
    stored = ["--config-name", str(run / "config.yaml"), "dry_run=true"]
    assert train.main([*stored, "teachers.code.backend=transformers"]) == 0
    assert train.main([*stored, f"teachers.math.path={keys['teachers.code.path']}"]) == 2
    assert "the teacher (teachers.math.path) has changed" in capsys.readouterr().err
    assert train.main([*stored, "teachers.math.real_quant_cfg=fp8_real_quant"]) == 2
    assert "teachers.math.real_quant_cfg was null" in capsys.readouterr().err


class CountRows(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        self.rows = {}
        for name, teacher in zip("ab", trainer.datamodule.teacher._teachers, strict=True):
            teacher.model.module(0).embedding.register_forward_pre_hook(partial(self.count, name))

    def count(self, name, _, inputs):
        self.rows[name] = self.rows.get(name, 0) + len(inputs[0])

    def on_train_batch_end(self, trainer, *_):
        assert self.rows == {"a": 7, "b": 1}, self.rows


@pytest.mark.stack
def test_each_teacher_computes_only_its_own_rows(tmp_path):
    write_inputs(case := Case("counted", 1, others=TWO), tmp_path)
    plan = planned(arguments_for(case, tmp_path), 1)
    train_quietly(plan, 1, partial(supervise, callbacks=pickle.dumps([CountRows()])))
    assert len(rows(tmp_path / "run")) == 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"teachers.math.pth": "x"}, "teachers.math.pth is not a key. Did you mean teachers.math.path?"),
        ({"teachers.math.shards": "many"}, "teachers.math.shards=many is not valid"),
        ({"teachers.math.path": "/no/such/model"}, "teachers.math.path: "),
        ({"teachers.math.top_k": 5}, "teachers.math.top_k has no effect without teachers.math.url"),
        ({"teachers.law.backend": "auto"}, "teachers.law.path is not set"),
        ({"teachers.law": "a/model"}, "teachers.law is a group of keys, such as teachers.law.path"),
        ({"teachers": "[a,b]"}, "teachers=['a', 'b'] is not valid"),
        ({"teachers.Math.path": "a/model"}, "differs in more than its case"),
        ({"teacher.system_prompt": "Be kind"}, "teacher.* has no effect beside teachers.*"),
        ({"parallel.tp": 4}, "doesn't divide the teacher code's 2 query groups"),
    ],
)
def test_a_mistake_is_named_by_its_teacher(keys, tmp_path, capsys, more, message):
    assert train.main(arguments(keys, more, {"out_dir": tmp_path, "dry_run": True})) == 2
    assert message in capsys.readouterr().err


def test_names_may_be_numbers_and_a_prompt_needs_no_quotes(capsys, tmp_path):
    (tmp_path / "kd.yaml").write_text("teachers:\n  1: {path: a/model}\n")
    prompt = "teachers.2.system_prompt=Be brief, [and] kind: 1"
    assert (
        train.main(
            ["-cn", str(tmp_path / "kd.yaml"), "teachers.2.path=007", prompt, "teachers.2.data=[a,b]", "--cfg", "job"]
        )
        == 0
    )
    found = yaml.safe_load(capsys.readouterr().out)["teachers"]
    assert found["1"]["path"] == "a/model" and found["2"]["path"] == "007" and found["2"]["data"] == ["a", "b"]
    assert found["2"]["system_prompt"] == prompt.partition("=")[2]
