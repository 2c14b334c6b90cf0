"""What a release stored opens, whole, with today's code."""

import functools
import json
import shutil

import pytest
import torch

from nemo_kd import record
from nemo_kd.checkpoints import open_model
from nemo_kd.files.owned import files_in
from nemo_kd.runs.folder import RunFolder
from nemo_kd.verification.inputs import write_rows
from tests import training_runs
from tests.checkpoints.helpers import assert_same
from tests.released.conftest import run_with
from tests.tiny import tiny_hf
from tests.training_runs import OUT_OF_TIME, arguments, rows, run_train, tiny_job

assert_same_run = functools.partial(training_runs.assert_same_run, without=["val_kl", "val_tokens"])  # newer columns

pytestmark = pytest.mark.stack
TOLERANCE = 1e-4  # a later release may round differently
RECORDED = {"pairs": None, "student.path": None, "student.prune.num_layers": 2, "record.shard_size": 16}
AS_RELEASED = {"06febca": {"student.prune.refit": False}}
QUANTIZED = {"student.quantize": "int8"}
FORMATS = {"hf": [], "nemo": [], "megatron": ["--tp", "2", "--pp", "3"]}


def apart(folder):
    """Validation data that is given leaves no choice of rows, so a new run equals one of the release."""
    return {"data.val_path": folder / "val.jsonl", "data.val_fraction": 0}


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    """The folder of all that the release wrote, and the keys of its runs. Tests copy what they change."""
    folder = tmp_path_factory.mktemp("stored")
    job = tiny_job(folder) | {"cache_dir": folder / "cache", "trainer.accelerator": "cpu"}
    recorded = RECORDED | {"teacher.logits": folder / "logits"}
    commands = [({}, ["record", *arguments(job, recorded)])]
    for name, keys in (("pairs", {}), ("quantized", QUANTIZED), ("recorded", recorded)):
        train = ["train", *arguments(job, keys)]
        commands.append(({}, [*train, f"out_dir={folder / name}_whole"]))
        commands += [(OUT_OF_TIME, [*train, f"out_dir={folder / name}"])] * 2  # each makes one step
    write_rows(folder / "val.jsonl", [9, 12, 5], seed=2)
    commands.append(({}, ["train", *arguments(job, apart(folder), {"out_dir": folder / "apart"})]))
    for name, flags in FORMATS.items():
        commands.append(({}, ["convert", str(job["teacher.path"]), str(folder / name), "--to", name, *flags]))
    run_with(release, "run_commands.py", json.dumps(commands))
    return folder, job


@pytest.mark.parametrize("name", ["pairs", "quantized", "recorded"])
def test_a_run_that_stopped_midway_resumes(stored, tmp_path, name):
    folder, job = stored
    keys = {"pairs": {}, "quantized": QUANTIZED, "recorded": RECORDED | {"teacher.logits": folder / "logits"}}[name]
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


def test_a_recording_is_completed_and_trains_a_new_student(release, stored, tmp_path):
    folder, job = stored
    keys = RECORDED | {"teacher.logits": shutil.copytree(folder / "logits", tmp_path / "logits")}
    (tmp_path / "logits/shard_000001.safetensors").unlink()
    assert record.main(arguments(job, keys)) == 0
    run = run_train(tmp_path / "run", job, keys, AS_RELEASED.get(release.name, {}))
    assert_same_run(run, folder / "recorded_whole", TOLERANCE)


@pytest.mark.parametrize("name", FORMATS)
def test_a_converted_checkpoint_opens_and_teaches(stored, tmp_path, name):
    folder, job = stored
    assert_same(open_model(folder / name), open_model(job["teacher.path"]))
    run = run_train(tmp_path / "run", job, {"teacher.path": folder / name}, apart(folder))
    assert_same_run(run, folder / "apart", TOLERANCE)


@pytest.mark.parametrize("name", ["pairs", "recorded"])
def test_a_copy_of_the_teacher_still_matches_and_another_teacher_does_not(stored, tmp_path, name):
    folder, job = stored
    keys = job | (RECORDED | {"teacher.logits": folder / "logits"} if name == "recorded" else {})
    run = shutil.copytree(folder / name, tmp_path / "run")
    run_train(run, keys, {"teacher.path": tiny_hf(tmp_path / "other", hidden_size=40, num_hidden_layers=3)}, status=2)
    copy = shutil.copytree(job["teacher.path"], tmp_path / "copy", copy_function=shutil.copyfile)
    assert_same_run(run_train(run, keys, {"teacher.path": copy}), folder / f"{name}_whole", TOLERANCE)
