"""Running the same command again."""

import json
import shutil

import pytest

from nemo_kd.config.keys import fixed_settings
from nemo_kd.config.schema import RunConfig
from nemo_kd.runs.folder import RunFolder
from nemo_kd.verification.inputs import write_rows
from tests.tiny import tiny_hf
from tests.training_runs import assert_same_run, rows, run_train, saved_state

pytestmark = [pytest.mark.stack, pytest.mark.gpu]
OVERLAPPED = {"trainer.devices": 2, "parallel.bucket_size": 3000}


def halfway(run, destination):
    """The run as a job that died after saving step 3, and logging more, would have left it."""
    shutil.copytree(run, destination)
    shutil.rmtree(destination / "checkpoints/step_00000006")
    shutil.rmtree(destination / "hf")
    return destination


@pytest.mark.container
def test_three_and_three_steps_equal_six(job, finished, tmp_path):
    run = run_train(halfway(finished, tmp_path / "run"), job)
    assert_same_run(run, finished)
    assert {"kd_projections", "exp_avg_sq"} <= {part for key in saved_state(run) for part in key.split(".")}


@pytest.mark.parametrize(
    "keys",
    [
        OVERLAPPED | {"checkpoint.async_save": True},
        {"parallel.pp": 2, "parallel.vpp": 2, "student.hidden_dropout": 0.2, "student.attention_dropout": 0.2},
        {"trainer.precision": "bf16"},
    ],
    ids=["DP=2, overlapped, async", "interleaved, dropout", "bf16"],
)
def test_resuming_is_exact(job, finished, tmp_path, keys):
    whole = run_train(tmp_path / "whole", job, keys, {"checkpoint.keep_every": 3})
    assert_same_run(run_train(halfway(whole, tmp_path / "run"), job, keys), whole)
    if "parallel.bucket_size" not in keys:
        assert rows(whole)[0]["loss"] != rows(finished)[0]["loss"]


@pytest.fixture(scope="module")
def saved_at_tp2(job, tmp_path_factory):
    return run_train(tmp_path_factory.mktemp("tp2") / "run", job, {"parallel.tp": 2, "checkpoint.keep_every": 3})


@pytest.mark.parametrize("layout", [{"parallel.pp": 2}, {"data.micro_batch_size": 1}, OVERLAPPED], ids=str)
def test_another_layout_continues(job, finished, saved_at_tp2, tmp_path, layout):
    assert_same_run(run_train(halfway(saved_at_tp2, tmp_path / "run"), job, layout), finished, tolerance=1e-4)


def test_a_padded_vocabulary_continues_in_another_layout(job, tmp_path):
    keys = {"student.path": tiny_hf(tmp_path / "odd", vocab_size=51, num_hidden_layers=2), "checkpoint.keep_every": 3}
    whole = run_train(tmp_path / "whole", job, keys, {"parallel.tp": 2})
    run = run_train(halfway(whole, tmp_path / "run"), job, keys)
    assert [row["loss"] for row in rows(run)] == pytest.approx([row["loss"] for row in rows(whole)], rel=1e-4)


def test_a_finished_run_changes_nothing(job, finished, tmp_path, capsys):
    run = shutil.copytree(finished, tmp_path / "run")
    before = {file: file.stat().st_mtime_ns for file in run.rglob("*")}
    run_train(run, job)
    assert "has finished its 6 steps" in capsys.readouterr().err
    assert {file: file.stat().st_mtime_ns for file in run.rglob("*")} == before


def test_more_steps_replay_no_data(job, finished, tmp_path, capsys):
    run = run_train(shutil.copytree(finished, tmp_path / "run"), job, {"trainer.max_steps": 9})
    assert "went from 6 to 9. The learning-rate schedule follows it" in capsys.readouterr().err
    longer = run_train(tmp_path / "longer", job, {"trainer.max_steps": 9, "checkpoint.every_n_steps": 2})
    assert [row["step_tokens"] for row in rows(run)] == [row["step_tokens"] for row in rows(longer)]
    assert rows(run)[6]["lr"] == rows(longer)[6]["lr"]
    assert RunFolder(longer).steps() == [8, 9]


@pytest.mark.parametrize(
    "change", ["teacher.path", "data.path", "loss.temperature", "optim.beta2", "data.global_batch_size", "seed"]
)
def test_a_changed_setting_is_named(job, finished, tmp_path, capsys, change):
    write_rows(tmp_path / "other.jsonl", [9] * 20, seed=5)
    others = {
        "teacher.path": tiny_hf(tmp_path / "other", seed=7, hidden_size=40, num_hidden_layers=3),
        "data.path": tmp_path / "other.jsonl",
        "optim.beta2": 0.9,
    }
    run = run_train(halfway(finished, tmp_path / "run"), job, {change: others.get(change, 2)}, status=2)
    assert change in capsys.readouterr().err
    assert rows(run) == rows(finished)


def test_an_accepted_change_has_its_effect(job, finished, tmp_path):
    keys = {"optim.lr": 0, "resume.allow_changes": True}
    run = run_train(halfway(finished, tmp_path / "run"), job, keys, {"checkpoint.keep": 9})
    after = saved_state(run)["module.output_layer.weight"]
    shutil.rmtree(run / "checkpoints/step_00000006")
    assert after.equal(saved_state(run)["module.output_layer.weight"])


def test_another_copy_of_the_teacher_is_the_same_teacher(job, finished, tmp_path):
    keys = {"cache_dir": tmp_path / "cache", "checkpoint.keep_every": 3}
    run = halfway(run_train(tmp_path / "whole", job, keys), tmp_path / "run")
    copies = {f"{role}.path": shutil.copytree(job[f"{role}.path"], tmp_path / role) for role in ("teacher", "student")}
    (tmp_path / "teacher/model.safetensors").touch()
    assert_same_run(run_train(run, job, keys, copies), finished)
    assert len(list(tmp_path.glob("cache/weights/*/weights"))) == 2


@pytest.mark.parametrize(
    "keys", [{}, {"student.prune.num_layers": 1, "pairs": None}, {"student.quantize": "int8"}], ids=str
)
def test_the_starting_student_may_be_gone(job, tmp_path, keys):
    keys = keys | {"student.path": shutil.copytree(job["student.path"], tmp_path / "student")}
    whole = run_train(tmp_path / "whole", job, keys, {"checkpoint.keep_every": 3})
    shutil.rmtree(tmp_path / "student")
    assert_same_run(run_train(halfway(whole, tmp_path / "run"), job, keys), whole)
    run_train(tmp_path / "new", job, keys, status=2)


@pytest.mark.parametrize("change", ["data.val_max_tokens", "data.val_path", "data.val_fraction"])
def test_other_validation_data_leaves_training_as_it_was(job, finished, tmp_path, change):
    write_rows(tmp_path / "other.jsonl", [9] * 3, seed=5)
    values = {"data.val_max_tokens": 17, "data.val_path": tmp_path / "other.jsonl", "data.val_fraction": 0}
    keys = {"data.val_fraction": 0 if change == "data.val_path" else 0.1, change: values[change]}
    run = run_train(halfway(finished, tmp_path / "run"), job, keys)
    assert [row["loss"] for row in rows(run)] == pytest.approx([row["loss"] for row in rows(finished)], rel=1e-5)
    assert rows(run, "val")[-1] != rows(finished, "val")[-1]


def test_a_run_keeps_the_split_that_it_began_with(job, finished, tmp_path, capsys):
    assert_same_run(run_train(halfway(finished, tmp_path / "run"), job, {"data.val_fraction": 0.4}), finished)
    assert "data.val_fraction" in capsys.readouterr().err


def test_what_moves_the_position_is_announced(job, finished, tmp_path, capsys):
    run = run_train(halfway(finished, tmp_path / "data"), job, {"data.seq_length": 12, "resume.allow_changes": True})
    assert "the position of 12 sequences is reset" in capsys.readouterr().err
    assert RunFolder(run).progress().consumed_samples == 12


def test_a_new_key_must_stay_as_it_was_and_an_older_checkpoint_had_its_default(job, finished, tmp_path, capsys):
    class Later(RunConfig):
        label_smoothing: float = 0

    assert fixed_settings(Later(label_smoothing=0.1))["label_smoothing"] == 0.1
    run = shutil.copytree(finished, tmp_path / "run")
    file = RunFolder(run).checkpoint(6) / "progress.json"
    progress = json.loads(file.read_text())
    del progress["settings"]["student.hidden_dropout"]
    file.write_text(json.dumps(progress))
    file.with_name("checksums.json").unlink()
    run_train(run, job)
    run_train(run, job, {"student.hidden_dropout": 0.1}, status=2)
    assert "student.hidden_dropout was 0.0 and is now 0.1" in capsys.readouterr().err
