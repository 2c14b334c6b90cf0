"""A command deletes or replaces only what this package wrote, and never one of its own inputs."""

import importlib
import random
import shutil
import subprocess
import sys

import pytest

from nemo_kd.files.owned import files_in
from nemo_kd.runs.folder import RunFolder
from nemo_kd.verification.inputs import write_rows
from tests.training_runs import OUT_OF_TIME, arguments, assert_same_run, run_train

pytestmark = pytest.mark.stack

LORA = {"student.lora.rank": 2, "pairs": None}
# Some that nothing of ours has, and the names of what each command writes.
HARMLESS = ["notes.md", "LICENSE", "src/main.py", "logs/mine.log", "tensorboard/mine", ".env", ".mine.partial"]
CLASHING = [
    *("run.json", "config.yaml", "metrics.jsonl", "samples.jsonl", "report.html", "pruning.json", "compare.html"),
    *("README.md", "config.json", "recording.json", "answers.jsonl", "logs/rank_0.log", "weights/mine", "context/mine"),
    *("hf/LICENSE", "hf/README.md", "hf/README.md.new", "adapter/mine", "base/mine", "hf_quantized/mine"),
    *("checkpoints/mine.pt", "damaged_hf/mine", "release/mine", "shard_000000.safetensors"),
]


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def command_for(folder, job, draw):
    """A command line that writes into the folder."""
    model, rows, to = str(job["teacher.path"]), str(job["data.path"]), draw.choice(["hf", "nemo", "megatron"])
    training = {"out_dir": folder, "trainer.accelerator": "cpu"}
    training |= {"trainer.max_steps": RunFolder(folder).progress().step + draw.choice([0, 1, 1, 2]) or 1}
    training |= {"checkpoint.keep": 1, "log.samples": 1, "log.tensorboard": True}
    training |= {"export.dtype": draw.choice([None, "bf16"])} | (LORA if folder.name == "b" else {})
    recording = {"teacher.logits": folder, "student.path": None, "pairs": None, "trainer.accelerator": "cpu"}
    choices = {
        "train": arguments(job, training),
        "convert": [model, str(folder), "--to", to, *["--overwrite"] * (draw.random() < 0.8)],
        "prune": [model, str(folder), "--num-layers", "2", "--no-refit", "--data", rows, "--to", to],
        "record": arguments(job, recording),
        "generate": [model, "--data", rows, "--out", str(folder / "answers.jsonl"), "--max-new-tokens", "2"],
        "compare": [str(folder.parent), "--out", str(folder / "compare.html")],
    }
    usual = "convert" if folder.name == "c" else "train"
    name = usual if draw.random() < 0.6 else draw.choice(list(choices))
    return name, choices[name]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))])
def test_random_commands_leave_a_users_files_unchanged(job, tmp_path, seed):
    draw, planted, statuses = random.Random(seed), {}, []

    def plant(folder, name):
        file = folder / name
        if not file.exists() and not any(parent.is_file() for parent in file.parents):
            file.parent.mkdir(parents=True, exist_ok=True)
            planted[file] = draw.choice([b"{}", b'{"format": 1}', b"mine: 1\n", b"", draw.randbytes(20)])
            file.write_bytes(planted[file])

    folders = [tmp_path / name for name in "abcde"]
    for folder, names in zip(folders, (HARMLESS, HARMLESS, [], CLASHING[:8], CLASHING), strict=True):
        for name in draw.sample(names, min(len(names), 3)):
            plant(folder, name)
    for _ in range(30):
        folder = draw.choice(folders + folders[:3])
        name, command = command_for(folder, job, draw)
        statuses.append(importlib.import_module(f"nemo_kd.{name}").main(command))
        assert {file: file.read_bytes() for file in planted} == planted, (name, command)
        within = [f"{step.relative_to(folder)}/mine" for step in folder.glob("checkpoints/step_*")]
        if statuses[-1] == 0:
            for name in draw.sample(HARMLESS + CLASHING + within * 4, 2):
                plant(folder, name)
    assert set(statuses) == {0, 2} and statuses.count(0) >= 8, statuses


@pytest.mark.parametrize("content", ["{}", '{"format": 1, "name": "mine"}', "mine"])
def test_a_folder_with_the_users_own_run_json_is_refused(job, tmp_path, capsys, content):
    for name in ("run.json", "config.yaml", "metrics.jsonl"):
        (tmp_path / name).write_text(content)
    before = contents(tmp_path)
    assert contents(run_train(tmp_path, job, status=2)) == before
    assert "holds run.json, which no run wrote" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "place"),
    [("teacher.path", "base"), ("teacher.path", "hf"), ("student.path", "."), ("student.path", "link")],
)
def test_an_output_that_overlaps_an_input_is_refused_on_every_start(job, tmp_path, capsys, key, place):
    run = tmp_path / "exp"
    if place == "link":
        (model := tmp_path / "link").symlink_to(shutil.copytree(job[key], run / "hf"))
    else:
        model = shutil.copytree(job[key], run / place)
    RunFolder(run).note()  # as a job that was killed early leaves it
    before = contents(run)
    run_train(run, job, LORA, {key: model, "student.prune.num_layers": 1}, status=2)
    assert f"would be written over {key}=" in capsys.readouterr().err and contents(run) == before


def test_checkpoints_that_were_saved_to_be_kept_stay_without_the_key(job, tmp_path):
    run = run_train(tmp_path / "run", job, {"checkpoint.keep_every": 1, "trainer.max_steps": 2})
    run_train(run, job, {"checkpoint.every_n_steps": 1, "checkpoint.keep": 1})
    assert RunFolder(run).steps() == [1, 2, 6]


def test_the_best_checkpoint_stays_without_the_key(job, tmp_path):
    keys = {"optim.lr": 0.5, "optim.warmup_steps": 8, "optim.decay_steps": 9, "trainer.val_check_interval": 1}
    run = run_train(tmp_path / "run", job, keys, {"checkpoint.keep": 1, "export.step": "best"})
    best, _ = RunFolder(run).steps()
    assert RunFolder(run_train(run, job, keys, {"checkpoint.keep": 1, "trainer.max_steps": 8})).steps() == [best, 8]


def test_added_and_edited_files_of_an_export_outlast_the_next(job, finished, tmp_path):
    export = shutil.copytree(finished, tmp_path / "run") / "hf"
    (export / "LICENSE").write_text("mine")
    (export / "README.md").write_text(card := (export / "README.md").read_text() + "Mine.\n")
    for steps in (7, 8):
        run_train(export.parent, job, {"trainer.max_steps": steps})
        assert ((export / "LICENSE").read_text(), (export / "README.md").read_text()) == ("mine", card)
        assert f"for {steps} step(s)" in (export / "README.md.new").read_text()
    assert set(files_in(export)) == {*files_in(finished / "hf"), "LICENSE", "README.md.new"}
    assert (export / "model.safetensors").read_bytes() != (finished / "hf/model.safetensors").read_bytes()


@pytest.mark.parametrize("renames", [3, 7, 9])
def test_an_export_that_was_killed_amid_its_exchange_is_made_again(job, finished, tmp_path, renames):
    """Seven files go out, the new ones are declared whole, and those come in."""
    run, more = shutil.copytree(finished, tmp_path / "run"), {"export.dtype": "bf16"}
    script = f"""if True:
        import itertools, os, sys
        from nemo_kd import train
        count = itertools.count()
        def kill(event, paths):
            if event == "os.rename" and ".nemo_kd." in str(paths[:2]) and "files.partial/" not in str(paths[:2]):
                if next(count) == {renames}:
                    os._exit(9)
        sys.addaudithook(kill)
        train.main(sys.argv[1:])
    """
    assert subprocess.run([sys.executable, "-c", script, *arguments(job, more, {"out_dir": run})]).returncode == 9
    expected = run_train(shutil.copytree(finished, tmp_path / "unbroken"), job, more)
    assert contents(run_train(run, job, more) / "hf") == contents(expected / "hf")


def test_an_export_on_another_disk_outlasts_a_kill_a_full_disk_and_damage(job, small_disk, tmp_path, capsys):
    (run := tmp_path / "run").mkdir()
    (run / "hf").symlink_to(small_disk)
    (small_disk / ".nemo_kd.files.partial").mkdir()
    (filler := small_disk / ".nemo_kd.filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 20_000))
    run_train(run, job, status=1)
    assert "Step 6 is saved, but exporting it failed: the disk is full" in capsys.readouterr().err
    filler.unlink()
    whole = contents(run_train(run, job) / "hf")
    for name in ("model.safetensors", "tokenizer.json"):
        (small_disk / name).write_bytes(b"")
        assert contents(run_train(run, job) / "hf") == whole


@pytest.mark.parametrize("place", ["../../data", "logs"])
def test_a_run_inside_its_data_folder_resumes(job, finished, tmp_path, monkeypatch, place):
    (run := tmp_path / "runs/first").joinpath(place).mkdir(parents=True)
    write_rows(run / place / "rows.jsonl", [16, 3, 9, 14, 5, 12, 2, 7] * 5, seed=1)
    with monkeypatch.context() as patch:
        for name, value in OUT_OF_TIME.items():
            patch.setenv(name, value)
        run_train(run, job, {"data.path": tmp_path})
    assert_same_run(run_train(run, job, {"data.path": tmp_path}), finished)
