"""What a release stored opens, whole, with today's code."""

import functools
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nemo_kd import record
from nemo_kd.checkpoints import open_model, write_hf
from nemo_kd.files.owned import files_in
from nemo_kd.pruning.plan import PruningPlan
from nemo_kd.pruning.student import apply_plan
from nemo_kd.runs.folder import RunFolder
from tests import training_runs
from tests.checkpoints.helpers import assert_same
from tests.released.conftest import unpacked
from tests.released.releases import FORMATS, QUANTIZED, RECORDED, TEACHER, WRITTEN_IN, apart, job_in, resumed_runs
from tests.tiny import tiny_hf
from tests.training_runs import arguments, rows, run_train

assert_same_run = functools.partial(training_runs.assert_same_run, without=["val_kl", "val_tokens"])  # newer columns

pytestmark = pytest.mark.stack
TOLERANCE = 1e-4  # a later release may round differently
AS_RELEASED = {"06febca": {"student.prune.refit": False}}


@pytest.fixture
def stored(release):
    """The folder of all that the release wrote, and the keys of its runs."""
    return release, job_in(release)


@pytest.mark.parametrize("name", ["pairs", "quantized", "recorded"])
def test_a_run_that_stopped_midway_resumes(stored, tmp_path, name):
    folder, job = stored
    keys = resumed_runs(folder)[name]
    run, whole = shutil.copytree(folder / name, tmp_path / "run"), folder / f"{name}_whole"
    assert RunFolder(run).steps() == [1, 2]
    assert_same_run(run_train(run, job, keys), whole, TOLERANCE)
    assert {file.name for file in whole.glob("[!.]*")} <= {file.name for file in run.iterdir()}
    assert set(files_in(whole / "hf")) - set(files_in(run / "hf")) <= {"modelopt_state.pth"}


def test_a_finished_run_is_still_finished_and_serves_as_a_teacher(stored, tmp_path, capsys):
    folder, job = stored
    run = run_train(shutil.copytree(folder / "quantized_whole", tmp_path / "run"), job, QUANTIZED)
    assert "has finished its 6 steps" in capsys.readouterr().err
    assert not (run / "hf/modelopt_state.pth").exists()
    torch.testing.assert_close(dict(open_model(run / "hf").tensors), dict(open_model(run).tensors))
    run_train(run, job, QUANTIZED, apart(folder), {"trainer.max_steps": 7, "optim.lr": 0, "resume.allow_changes": True})
    keys = {"teacher.path": folder / "quantized_whole", "pairs": None, "trainer.max_steps": 1}
    taught = run_train(tmp_path / "taught", job, keys, apart(folder))
    assert rows(taught, "val")[0]["val_teacher_lm"] == pytest.approx(rows(run, "val")[-1]["val_lm"], abs=TOLERANCE)


def test_a_users_files_in_an_export_outlast_the_next(stored, tmp_path):
    folder, job = stored
    export = shutil.copytree(folder / "pairs_whole", tmp_path / "run") / "hf"
    edited = {"LICENSE": "mine", "README.md": "# Mine", "generation_config.json": '{"temperature": 0.5}'}
    for name, text in edited.items():
        (export / name).write_text(text)
    run_train(export.parent, job, {"trainer.max_steps": 7})
    kept = {"generation_config.json": export.with_name("earlier_hf")}  # nothing tells the release's from the user's
    assert {name: (kept.get(name, export) / name).read_text() for name in edited} == edited


def refitted_by(release, out):
    """The keys to start from the student in that release's cache. Today's refit would give another."""
    (cached,) = (release / "cache/pruning").iterdir()
    fitted = {name: each.clone for file in cached.glob("*.safetensors") for name, each in load_file(file).items()}
    plan = PruningPlan.model_validate_json((cached / "plan.json").read_bytes())
    write_hf(apply_plan(open_model(release / "teacher"), plan, fitted).model, out)
    return {"student.path": out, "student.prune.num_layers": None}


def test_a_recording_is_completed_and_trains_a_new_student(release, stored, tmp_path):
    folder, job = stored
    keys = RECORDED | {"teacher.logits": shutil.copytree(folder / "logits", tmp_path / "logits")}
    (tmp_path / "logits/shard_000001.safetensors").unlink()
    assert record.main(arguments(job, keys)) == 0
    as_released = AS_RELEASED.get(release.name) or refitted_by(release, tmp_path / "student")
    run = run_train(tmp_path / "run", job, keys, as_released)
    assert_same_run(run, folder / "recorded_whole", TOLERANCE)
    untouched = run_train(tmp_path / "untouched", job, keys, {"teacher.logits": folder / "logits"}, as_released)
    assert_same_run(run, untouched, TOLERANCE)


@pytest.mark.parametrize("name", FORMATS)
def test_a_converted_checkpoint_opens_and_teaches(stored, tmp_path, name):
    folder, job = stored
    assert_same(open_model(folder / name), open_model(job["teacher.path"]))
    run = run_train(tmp_path / "run", job, {"teacher.path": folder / name}, apart(folder))
    assert_same_run(run, folder / "apart", TOLERANCE)


@pytest.mark.parametrize("name", ["pairs", "recorded"])
def test_a_copy_of_the_teacher_still_matches_and_another_teacher_does_not(stored, tmp_path, name):
    folder, job = stored
    keys = job | resumed_runs(folder)[name]
    run = shutil.copytree(folder / name, tmp_path / "run")
    other = tiny_hf(tmp_path / "other", **TEACHER)
    run_train(run, keys, {"teacher.path": other}, status=2)
    copy = shutil.copytree(job["teacher.path"], tmp_path / "copy", copy_function=shutil.copyfile)
    assert_same_run(run_train(run, keys, {"teacher.path": copy}), folder / f"{name}_whole", TOLERANCE)


@pytest.mark.parametrize("name", ["pairs", "recorded"])
def test_without_its_cache_06febca_knows_the_models_where_it_left_them(tmp_path_factory, tmp_path, monkeypatch, name):
    """It stored a hash of their files' paths and times. The archive keeps the times, and `resolve` gives the paths."""
    folder, resolve = unpacked("06febca", tmp_path_factory), Path.resolve
    keys = job_in(folder) | resumed_runs(folder)[name] | {"cache_dir": tmp_path / "cache"}
    run_train(folder / name, keys, status=2)
    as_written = {
        resolve(folder / file): WRITTEN_IN / folder.name / file
        for file in ("teacher/model.safetensors", "student/model.safetensors")
    }
    monkeypatch.setattr(Path, "resolve", lambda *args, **more: as_written.get(path := resolve(*args, **more), path))
    assert_same_run(run_train(folder / name, keys), folder / f"{name}_whole", TOLERANCE)
