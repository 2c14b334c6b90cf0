"""What d5843d1 was the first to store, and what it stored wrongly."""

import shutil

import peft
import pytest
import torch

from nemo_kd import train
from nemo_kd.runs.folder import RunFolder
from tests.checkpoints.helpers import TOKENS, hf_logits, packed_logits
from tests.generation.helpers import read_rows, run_generate
from tests.released.conftest import unpacked
from tests.released.releases import ANSWERING, WRITTEN_IN, job_in, overlapping, short_runs
from tests.training_runs import arguments, assert_same_run, run_train

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = unpacked("d5843d1", tmp_path_factory)
    return folder, job_in(folder)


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
    run_train(run, job, short_runs(folder)["awq"])
    torch.testing.assert_close(hf_logits(run / "hf"), trained, atol=1e-3, rtol=0)
    assert not list(run.glob("hf*/*.pth")) and not list(run.glob("*/*.new"))


def test_an_adapter_gets_its_base(stored, tmp_path, monkeypatch):
    folder, job = stored
    monkeypatch.chdir(tmp_path)
    run = run_train(shutil.copytree(folder / "lora", tmp_path / "run"), job, short_runs(folder)["lora"])
    config = (run / "adapter/adapter_config.json").read_text()
    assert str(folder) not in config and str(WRITTEN_IN) not in config
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, hf_logits(folder / "lora/hf"), atol=1e-4, rtol=0)


def test_a_lora_run_goes_on_with_no_token_rows(stored, tmp_path):
    folder, job = stored
    run = run_train(
        shutil.copytree(folder / "lora", tmp_path / "run"), job, short_runs(folder)["lora"], {"trainer.max_steps": 3}
    )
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
