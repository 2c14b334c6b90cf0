"""A run folder that has lost something, or holds something wrong."""

import json
import shutil

import pytest

from nemo_kd import convert
from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import CheckpointFiles
from nemo_kd.config.schema import RunConfig
from nemo_kd.runs.folder import RunFolder
from nemo_kd.runs.retention import Retention
from tests.checkpoints.helpers import edit_json
from tests.training_runs import OUT_OF_TIME, assert_same_run, rows, run_train

pytestmark = [pytest.mark.stack, pytest.mark.gpu]


@pytest.fixture
def run(finished, tmp_path):
    """With the checkpoints of steps 3 and 6."""
    return shutil.copytree(finished, tmp_path / "run")


def flip_a_weight(checkpoint):
    span = read_chunked(CheckpointFiles.of(checkpoint / "weights"))[0]["module.output_layer.weight"].chunks[0].span
    content = bytearray(span.path.read_bytes())
    content[span.start + span.size // 2] ^= 1
    span.path.write_bytes(content)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _as_released(harm):
    return lambda checkpoint: ((checkpoint / "checksums.json").unlink(), harm(checkpoint))


def _move_the_position(checkpoint):
    file = checkpoint / "progress.json"
    file.write_text(file.read_text().replace('"consumed_samples": 24', '"consumed_samples": 25'))


DAMAGE = {
    "a flipped bit": flip_a_weight,
    "a flipped bit, with only CRCs": _as_released(flip_a_weight),
    "a lost file": lambda checkpoint: (checkpoint / "weights/.metadata").unlink(),
    "a lost file, with only CRCs": _as_released(lambda checkpoint: (checkpoint / "weights/.metadata").unlink()),
    "a wrong position": _move_the_position,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_kept_aside_and_the_run_goes_on_from_the_good_one(job, finished, run, capsys, kind):
    DAMAGE[kind](RunFolder(run).checkpoint(6))
    assert_same_run(run_train(run, job), finished)
    said = capsys.readouterr().err
    assert "The checkpoint of step 6 is damaged" in said and "Resuming from step 3" in said and "download" not in said
    assert (run / "checkpoints/damaged_step_00000006/context").is_dir()


def test_with_no_good_checkpoint_an_unfinished_run_starts_over_and_keeps_all(job, finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in OUT_OF_TIME.items():
            patch.setenv(name, value)
        run = run_train(tmp_path / "run", job)
    lost = shutil.copytree(run, tmp_path / "lost")
    flip_a_weight(RunFolder(run).checkpoint(1))
    assert_same_run(run_train(run, job), finished)
    assert len((run / "damaged_metrics.jsonl").read_text().splitlines()) == 2

    shutil.rmtree(lost / "checkpoints")
    assert len(rows(run_train(lost, job, status=2))) == 1


@pytest.mark.parametrize(("damaged", "keep", "left"), [(9, 1, [6]), (9, 2, [3, 6]), (6, 2, [3, 9]), (None, 2, [6, 9])])
def test_no_good_checkpoint_is_deleted_in_favour_of_a_bad_one(run, damaged, keep, left):
    folder = RunFolder(run)
    shutil.copytree(folder.checkpoint(6), folder.checkpoint(9))
    for step in folder.steps():  # as if saved with none to be kept
        edit_json(folder.checkpoint(step) / "progress.json", retention={})
        (folder.checkpoint(step) / "checksums.json").unlink()
    if damaged:
        flip_a_weight(folder.checkpoint(damaged))
    retention = Retention(folder, RunConfig(checkpoint={"keep": keep}))
    retention.after_save()
    retention.close()
    assert folder.steps() == left


def test_a_flipped_bit_reaches_no_other_command(job, run, tmp_path, capsys):
    flip_a_weight(RunFolder(run).checkpoint(6))
    assert convert.main([str(run), str(tmp_path / "hf"), "--to", "hf"]) == 2
    run_train(tmp_path / "taught", job, {"teacher.path": run}, status=2)
    assert capsys.readouterr().err.count("fails its checksum") == 2


@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_a_finished_run_without_checkpoints_is_refused_and_loses_nothing(job, run, capsys, harm):
    if harm == "deleted":
        shutil.rmtree(run / "checkpoints")
    for checkpoint in run.glob("checkpoints/step_*"):
        flip_a_weight(checkpoint)
    before = sorted(contents(run).values())
    run_train(run, job, status=2)
    assert "whose checkpoints are gone" in capsys.readouterr().err
    assert sorted(contents(run).values()) == before


@pytest.mark.parametrize("more", [{}, {"trainer.max_steps": 7}], ids=["finished", "resumed"])
def test_what_a_crashed_machine_leaves_in_the_small_files(job, finished, run, more):
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'{"split": "tr' + bytes(300) + b'{"split": "train", "step": 9}\n\xff' + bytes(300))
    for name in ("run.json", "config.yaml"):
        (run / name).write_bytes(bytes(100))
    (run / ".report.html.0123abcd.partial").touch()
    assert rows(run_train(run, job, more))[:6] == rows(finished)
    assert not list(run.glob(".*"))
    assert len(rows(run)) == json.loads((run / "run.json").read_text())["exported_step"] == 6 + bool(more)


def test_a_cut_off_export_is_made_again(job, finished, run):
    (run / "hf/model.safetensors").write_bytes(b"")
    run_train(run, job)
    assert (run / "hf/model.safetensors").read_bytes() == (finished / "hf/model.safetensors").read_bytes()
    assert (run / "damaged_hf").is_dir()


def test_a_checkpoint_of_a_later_release_is_left_alone(job, run, capsys):
    (RunFolder(run).checkpoint(6) / "progress.json").write_text('{"format": 3}')
    assert RunFolder(run_train(run, job, status=2)).steps() == [3, 6]
    assert "Upgrade nemo_kd" in capsys.readouterr().err
