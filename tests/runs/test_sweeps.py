"""Sweeps, epochs, and the choice of the step to export."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from nemo_kd import compare, train
from nemo_kd.checkpoints import open_model
from nemo_kd.runs.folder import RunFolder
from tests.tiny import tiny_hf
from tests.training_runs import arguments, assert_same_run, rows, run_train

pytestmark = pytest.mark.stack


def test_a_sweep_has_one_measure_and_ends_with_its_table(job, tmp_path, capsys):
    keys = {"out_dir": tmp_path, "loss": "forward_kl,jsd", "loss.temperature": "1,2", "trainer.max_steps": 3}
    assert train.main([*arguments(job, keys, {"log.samples": 0}), "--multirun"]) == 0
    printed = capsys.readouterr()
    assert f"Job 4 of 4, in {tmp_path / '3'}: loss=jsd loss.temperature=2\n" in printed.err

    first, last = zip(*(rows(tmp_path / name, "val") for name in "0123"), strict=True)
    assert [row["val_kl"] for row in first] == pytest.approx([first[0]["val_kd_logits"]] * 4, rel=1e-6)
    assert len({row["val_kd_logits"] for row in first}) == len({row["val_kl"] for row in last}) == 4

    assert compare.main([str(tmp_path)]) == 0
    table = capsys.readouterr().out
    header, *lines = (line.split() for line in table.splitlines())
    assert table in printed.out and header[:5] == ["run", "loss.name", "loss.temperature", "step", "val_kl"]
    assert [int(line[0]) for line in lines] == sorted(range(4), key=lambda job: last[job]["val_kl"])
    assert [line[4] for line in lines] == [f"{value:.4f}" for value in sorted(row["val_kl"] for row in last)]


def test_a_sweep_that_is_widened_runs_the_new_job_alone(job, tmp_path, capsys):
    for steps in ("2,4", "1,2,4"):
        keys = {"out_dir": tmp_path, "trainer.max_steps": steps, "log.samples": 0}
        capsys.readouterr()
        assert train.main([*arguments(job, keys), "--multirun"]) == 0
    assert [RunFolder(tmp_path / name).steps()[-1] for name in "012"] == [2, 4, 1]
    assert capsys.readouterr().err.count("has finished its") == 2


def test_runs_whose_teacher_was_replaced_under_one_path_are_told_apart(job, tmp_path, capsys):
    for seed in (1, 2):
        teacher = tiny_hf(tmp_path / "teacher", seed=seed, hidden_size=40, num_hidden_layers=3)
        run_train(tmp_path / f"runs/{seed}", job, {"teacher.path": teacher, "trainer.max_steps": 1})
    assert compare.main([str(tmp_path / "runs")]) == 0
    assert "These runs had different teachers" in capsys.readouterr().out


def test_epochs_prepare_the_data_once(job, tmp_path, capsys):
    keys = {"trainer.max_steps": None, "trainer.max_epochs": 1, "dry_run": True, "out_dir": tmp_path}
    assert train.main(arguments(job, keys)) == 0
    assert capsys.readouterr().err.count("Validation rests on only") == 1


def test_epochs_are_rounded_up_to_steps_and_may_be_raised(job, finished, tmp_path, capsys):
    keys = {"trainer.max_steps": None, "optim.decay_steps": 6}
    assert train.main(arguments(job, {"dry_run": True, "out_dir": tmp_path / "run"})) == 0
    epochs = float(re.search(r"([\d.]+) epoch", capsys.readouterr().out)[1])  # of six steps
    run = run_train(tmp_path / "run", job, keys, {"trainer.max_epochs": epochs * 2.1 / 6})
    assert RunFolder(run).steps() == [3]
    run_train(run, job, keys, {"trainer.max_epochs": epochs * 5.9 / 6})
    assert [row["loss"] for row in rows(run)] == pytest.approx([row["loss"] for row in rows(finished)], abs=1e-6)


ALONE = {"teacher.path": None, "pairs": None, "optim.lr": 5}  # at 0.5, rounding decides which step is its best


@pytest.mark.parametrize(("measure", "more"), [("val_kl", {}), ("val_lm", ALONE)])
def test_the_best_step_is_kept_and_exported(job, tmp_path, capsys, measure, more):
    """The learning rate rises until it does harm."""
    keys = job | {"optim.lr": 0.5, "optim.warmup_steps": 8, "trainer.max_steps": 8, "log.samples": 0} | more
    keys |= {"trainer.val_check_interval": 1, "checkpoint.keep": 1, "balancer.alpha": 0 if more else None}
    run = run_train(tmp_path / "run", keys, {"export.step": "best", "trainer.max_steps": 5, "optim.decay_steps": 9})
    run_train(run, keys, {"export.step": "best", "optim.decay_steps": 9})
    best = min(rows(run, "val")[1:], key=lambda row: row[measure])
    folder, printed = RunFolder(run), capsys.readouterr().out
    assert best["step"] < 8 and folder.steps() == [best["step"], 8]
    assert f"that of step {best['step']}, the best" in printed
    assert f"| student after | {best['val_lm']:.3f} |" in (run / "hf/README.md").read_text()

    def exports(step):
        head = open_model(folder.checkpoint(step)).tensors["output_layer.weight"]
        is_opened = torch.equal(open_model(run).tensors["output_layer.weight"], head)
        return is_opened and torch.equal(load_file(run / "hf/model.safetensors")["lm_head.weight"], head)

    assert exports(best["step"])
    run_train(run, keys, {"optim.decay_steps": 9})
    assert exports(8)
    shutil.rmtree(folder.checkpoint(best["step"]))
    run_train(run, keys, {"export.step": "best", "optim.decay_steps": 9})
    assert exports(8) and f"Step {best['step']} validated best, but" in capsys.readouterr().err


def test_choosing_the_best_changes_no_weight_and_needs_validation(job, finished, tmp_path, capsys):
    run = run_train(tmp_path / "run", job, {"export.step": "best", "parallel.pp": 2})
    assert_same_run(run, finished, tolerance=1e-4)
    assert json.loads((run / "run.json").read_text())["best_step"] == 6
    run_train(tmp_path / "other", job, {"export.step": "best", "data.val_fraction": 0}, status=2)
    assert "export.step=best needs validation data" in capsys.readouterr().err
