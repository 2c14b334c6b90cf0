"""What d5843d1 was the first to store, and what it stored wrongly."""

import json
import shutil

import peft
import pytest
import torch

from nemo_kd import train
from nemo_kd.runs.folder import RunFolder
from nemo_kd.verification.inputs import write_rows as write_token_rows
from tests.checkpoints.helpers import TOKENS, hf_logits, packed_logits
from tests.generation.helpers import alone, command_line, read_rows, run_generate, write_rows
from tests.released.conftest import package_of, run_with
from tests.training_runs import OUT_OF_TIME, arguments, assert_same_run, run_train, tiny_job

pytestmark = pytest.mark.stack

ANSWERING = ["--max-new-tokens", "4", "--batch-size", "1"]
SHORT = {"pairs": None, "trainer.max_steps": 2}
RUNS = {
    "awq": SHORT | {"student.quantize": "int4_awq", "student.calibration_sequences": 2},
    "lora": SHORT | {"student.lora.rank": 2},
    "kept": SHORT | {"checkpoint.keep_every": 1},
}


def overlapping(folder):
    """Today, these rows are refused for their length, and the validation rows among them are not trained on."""
    return {"data.path": folder / "d", "data.val_path": folder / "d/val.jsonl", "data.val_fraction": 0}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    job = tiny_job(folder) | {"cache_dir": folder / "cache", "trainer.accelerator": "cpu"}
    (folder / "d").mkdir()
    write_token_rows(folder / "d/val.jsonl", [9] * 4, seed=3)
    write_rows(folder / "d/long.jsonl", [{"input_ids": [5 + row] * 30} for row in range(8)])
    prompts = write_rows(folder / "prompts.jsonl", alone([[5 + row % 7] * (1 + row % 4) for row in range(40)]))

    def answering(name):
        return ["generate", *command_line(job["teacher.path"], prompts, folder / name, *ANSWERING)]

    (folder / ".begun.jsonl.partial").symlink_to(folder / "absent/file")  # so that the job ends before its last step
    commands = [({}, answering("whole.jsonl")), ({"STATUS": "1"}, answering("begun.jsonl"))]
    commands += [({}, ["train", *arguments(job, keys, {"out_dir": folder / name})]) for name, keys in RUNS.items()]
    for variables, name in (({}, "whole"), (OUT_OF_TIME, "begun")):
        commands.append((variables, ["train", *arguments(job, overlapping(folder), {"out_dir": folder / name})]))
    commands.append(({}, ["train", "-m", *arguments(job, {"trainer.max_steps": "2,3", "out_dir": folder / "sweep"})]))
    run_with(package_of("d5843d1", tmp_path_factory), "run_commands.py", json.dumps(commands))
    return folder, job


def test_a_journal_is_finished(stored, capsys):
    folder, job = stored
    header, first, *rest = (journal := folder / ".begun.jsonl.journal").read_text().splitlines(keepends=True)
    journal.write_text(header + first)
    expected = read_rows(folder / "whole.jsonl")
    for name, message in (("begun", "Going on after"), ("whole", "is finished already")):
        assert (
            run_generate(job["teacher.path"], folder / "prompts.jsonl", folder / f"{name}.jsonl", *ANSWERING)
            == expected
        )
        assert rest and message in "".join(capsys.readouterr())


def test_a_run_goes_on_with_the_rows_that_it_began_with(stored, tmp_path):
    folder, job = stored
    run_train(tmp_path / "new", job, overlapping(folder), status=2)
    run = run_train(shutil.copytree(folder / "begun", tmp_path / "run"), job, overlapping(folder))
    assert_same_run(run, folder / "whole", 1e-4)
    assert (run / "samples.jsonl").read_text() == (folder / "whole/samples.jsonl").read_text()


def test_an_export_without_awqs_factors_is_mended_by_the_same_command(stored, tmp_path):
    folder, job = stored
    run, trained = shutil.copytree(folder / "awq", tmp_path / "run"), packed_logits(folder / "awq/hf_quantized")
    assert (hf_logits(run / "hf", strict=False) - trained).abs().max() > 0.1
    run_train(run, job, RUNS["awq"])
    torch.testing.assert_close(hf_logits(run / "hf"), trained, atol=1e-3, rtol=0)
    assert not list(run.glob("hf*/*.pth")) and not list(run.glob("*/*.new"))


def test_an_adapter_gets_its_base(stored, tmp_path, monkeypatch):
    folder, job = stored
    monkeypatch.chdir(tmp_path)
    run = run_train(shutil.copytree(folder / "lora", tmp_path / "run"), job, RUNS["lora"])
    assert str(folder) not in (run / "adapter/adapter_config.json").read_text()
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, hf_logits(folder / "lora/hf"), atol=1e-4, rtol=0)


def test_a_lora_run_goes_on_with_no_token_rows(stored, tmp_path):
    folder, job = stored
    run = run_train(shutil.copytree(folder / "lora", tmp_path / "run"), job, RUNS["lora"], {"trainer.max_steps": 3})
    assert RunFolder(run).steps()[-1] == 3
    assert "trainable_token_indices" not in (run / "adapter/adapter_config.json").read_text()


def test_kept_checkpoints_stay_without_the_key(stored, tmp_path):
    folder, job = stored
    keys = {"pairs": None, "checkpoint.keep": 1, "checkpoint.every_n_steps": 1}
    assert RunFolder(run_train(shutil.copytree(folder / "kept", tmp_path / "run"), job, keys)).steps() == [1, 2, 6]


def test_a_sweeps_jobs_keep_their_folders(stored, tmp_path):
    folder, job = stored
    sweep = shutil.copytree(folder / "sweep", tmp_path / "sweep")
    assert train.main(["-m", *arguments(job, {"trainer.max_steps": "1,2,3", "out_dir": sweep})]) == 0
    assert [RunFolder(sweep / name).steps()[-1] for name in "012"] == [2, 3, 1]
