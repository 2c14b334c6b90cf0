"""What a run leaves behind, and what it can start from."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from nemo_kd import convert, prepare, prune, train
from nemo_kd.checkpoints import open_model
from tests.checkpoints.helpers import LANGUAGE_MODELS, TOKENS, hf_logits, writable_copy
from tests.permissions import modes, umask
from tests.training_runs import arguments, assert_same_run, rows, run_train

pytestmark = pytest.mark.stack


def test_metrics_and_tensorboard(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert [row["step"] for row in rows(finished)] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in rows(finished, "val")] == [0, 6]
    assert rows(finished)[-1]["consumed_tokens"] == sum(row["step_tokens"] for row in rows(finished))
    assert "lm" not in rows(finished)[0]
    board = EventAccumulator(str(finished / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([row["loss"] for row in rows(finished)])


def test_a_new_run_in_the_path_of_a_deleted_one_has_curves_of_its_own(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

    def ids(steps):
        run = run_train(tmp_path / "run", job, {"log.wandb_project": "tests", "trainer.max_steps": steps})
        records = list(run.glob("wandb/offline-run-*/*.wandb"))
        assert all(b"val_kd_logits" in record.read_bytes() for record in records)
        return {record.name for record in records}

    first = ids(1)
    assert ids(2) == first
    shutil.rmtree(tmp_path / "run")
    assert len(first | ids(1)) == 2


def test_the_saved_config_repeats_the_run(finished, tmp_path):
    assert train.main(["--config-name", str(finished / "config.yaml"), f"out_dir={tmp_path / 'again'}"]) == 0
    assert_same_run(tmp_path / "again", finished)


def test_any_step_exports_after_the_teacher_is_gone(job, tmp_path):
    teacher = shutil.copytree(job["teacher.path"], tmp_path / "teacher")
    keys = {"teacher.path": teacher, "cache_dir": tmp_path / "cache", "checkpoint.every_n_steps": 1}
    run = run_train(tmp_path / "run", job, keys, {"trainer.max_steps": 2})
    shutil.rmtree(teacher)
    shutil.rmtree(tmp_path / "cache")
    command = [sys.executable, "-m", "nemo_kd.convert", run / "checkpoints/step_00000001", tmp_path / "1", "--to", "hf"]
    subprocess.run(command, check=True)
    assert convert.main([str(run), str(tmp_path / "2"), "--to", "hf"]) == 0

    first, second, final = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "1", tmp_path / "2", run / "hf")
    )
    assert set(first) == set(load_file(job["student.path"] / "model.safetensors"))
    torch.testing.assert_close(second, final, atol=0, rtol=0)
    assert not torch.equal(first["lm_head.weight"], final["lm_head.weight"])


def test_a_finished_run_exports_again_in_another_type(job, finished, tmp_path, capsys):
    run, weights = shutil.copytree(finished, tmp_path / "run"), load_file(finished / "hf/model.safetensors")
    for name, dtype in (("bf16", torch.bfloat16), ("float16", torch.float16), (None, torch.float32)):
        run_train(run, job, {"export.dtype": name})
        assert "has finished its 6 steps" in capsys.readouterr().err
        expected = {key: tensor.to(dtype) for key, tensor in weights.items()}
        torch.testing.assert_close(load_file(run / "hf/model.safetensors"), expected, atol=0, rtol=0)
        assert transformers.AutoConfig.from_pretrained(run / "hf").dtype == dtype
        assert f"weights are {str(dtype).removeprefix('torch.')}." in (run / "hf/README.md").read_text()
        assert ("dtype: null" in (run / "config.yaml").read_text()) == (name is None)


def test_a_bf16_model_that_trains_in_fp32_is_exported_in_bf16(job, tmp_path, capsys):
    assert convert.main([str(job["teacher.path"]), str(tmp_path / "teacher"), "--dtype", "bf16"]) == 0
    keys = {"teacher.path": tmp_path / "teacher", "student.path": None, "student.prune.num_layers": 2}
    run = run_train(tmp_path / "run", job, keys, {"student.prune.refit": False, "trainer.max_steps": 1})
    assert (open_model(run).dtype, open_model(run / "hf").dtype) == (torch.float32, torch.bfloat16)
    parameters, size = re.search(r"student / teacher +(\d+)% +(\d+)%", capsys.readouterr().out).groups()
    assert parameters == size


def test_an_export_without_a_card_gets_one_and_is_otherwise_left_alone(job, finished, tmp_path):
    run, card = shutil.copytree(finished, tmp_path / "run"), (finished / "hf/README.md").read_text()
    assert f"| student after | {rows(run, 'val')[-1]['val_lm']:.3f} |" in card and "`pairs=minitron`" in card
    assert str(job["teacher.path"].parent) not in card
    (run / "hf/README.md").rename(run / "hf/mine.md")
    (run / "run.json").write_text('{"format": 1, "exported_step": 6}')  # as release 0.1.0 left it
    run_train(run, job)
    without_sizes = re.sub(r"## Size\n.*?(?=## )", "", (run / "hf/mine.md").read_text(), flags=re.DOTALL)
    assert (run / "hf/README.md").read_text() == without_sizes  # which that release didn't note


@pytest.mark.parametrize("target", ["hf", "nemo", "megatron"])
def test_what_convert_and_prune_write_follows_the_umask(job, tmp_path, target):
    source = writable_copy(job["teacher.path"], tmp_path / "source")
    for file in source.iterdir():
        file.chmod(0o600)
    with umask(0o002):
        assert convert.main([str(source), str(tmp_path / "converted"), "--to", target]) == 0
        cut = ["--data", str(job["data.path"]), "--num-layers", "2", "--to", target]
        assert prune.main([str(source), str(tmp_path / "pruned"), *cut]) == 0
    assert modes(tmp_path / "converted") == modes(tmp_path / "pruned") == {0o664, 0o775}


def test_a_weight_too_large_for_fp16_is_refused_and_the_training_is_kept(job, tmp_path, capsys):
    student = shutil.copytree(job["student.path"], tmp_path / "student")
    weights = load_file(student / "model.safetensors")
    weights["model.embed_tokens.weight"][7, 3] = 1e5
    save_file(weights, student / "model.safetensors")
    keys = {"student.path": student, "trainer.max_steps": 1}
    run = run_train(tmp_path / "run", job, keys, {"export.dtype": "fp16"}, status=2)
    assert "export.dtype=bf16" in capsys.readouterr().err
    assert not [*run.glob("hf"), *run.glob(".*")]
    run_train(run, job, keys, {"export.dtype": "bf16"})
    assert "has finished its 1 steps" in capsys.readouterr().err
    assert load_file(run / "hf/model.safetensors")["model.embed_tokens.weight"][7, 3] == 99840  # bf16 has 8 bits


@pytest.mark.exhaustive
def test_stock_nemo_opens_a_checkpoint_as_a_plain_student(finished, tmp_path):
    shutil.copytree(finished / "checkpoints/step_00000006", tmp_path / "student")
    torch.save(TOKENS, tmp_path / "tokens.pt")
    script = Path(__file__).parents[1] / "checkpoints/stock_nemo.py"
    result = subprocess.run([sys.executable, script, "tokens.pt", "student"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    logits = torch.load(tmp_path / "student.pt")["logits"]
    torch.testing.assert_close(logits, hf_logits(finished / "hf"), atol=1e-4, rtol=0)


def _one_step(tmp_path, ids, keys):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in ids.tolist()))
    data = {"data.path": tmp_path / "rows.jsonl", "data.val_path": tmp_path / "rows.jsonl", "data.seq_length": 16}
    more = {"data.global_batch_size": 2, "trainer.max_steps": 1, "trainer.precision": "fp32", "log.tensorboard": False}
    return run_train(tmp_path / "run", data, more, keys)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_upstream_checkpoints_teach_and_nemos_own_learns(shared_data, tmp_path, name):
    folder = shared_data / "checkpoints"
    teacher = load_file(folder / f"{name}.expected.safetensors")
    ids = teacher["input_ids"]
    run = _one_step(tmp_path, ids, {"teacher.path": folder / name, "student.path": folder / "nemo2_llama"})

    log_t = teacher["logits"][:, :-1].flatten(0, 1).log_softmax(-1)
    log_s = hf_logits(folder / "hf_llama", ids)[:, :-1].flatten(0, 1).log_softmax(-1)
    before = rows(run, "val")[0]
    assert before["val_teacher_lm"] == pytest.approx(float(cross_entropy(log_t, ids[:, 1:].flatten())), abs=1e-4)
    assert before["val_lm"] == pytest.approx(float(cross_entropy(log_s, ids[:, 1:].flatten())), abs=1e-4)
    assert rows(run)[0]["kd_logits"] == pytest.approx(float((log_t.exp() * (log_t - log_s)).sum(-1).mean()), abs=1e-4)
    assert open_model(run / "hf").architecture == open_model(folder / "hf_llama").architecture


def test_an_indexed_pair_trains(job, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    ids = torch.randint(50, (33,), generator=torch.Generator().manual_seed(0))
    builder = IndexedDatasetBuilder(str(tmp_path / "corpus.bin"))
    for document in ids.split([20, 13]):
        builder.add_document(document, [len(document)])
    builder.finalize(str(tmp_path / "corpus.idx"))
    keys = {"data.path": tmp_path / "corpus", "data.val_fraction": 0, "data.global_batch_size": 2}
    run = run_train(tmp_path / "run", job, keys, {"balancer.alpha": 0.5, "trainer.max_steps": 1})

    logits = hf_logits(job["student.path"], ids[:-1].view(2, 16))
    labels = ids.index_fill(0, torch.tensor(20), -100)[1:]  # nothing predicts a document's first token
    assert rows(run)[0]["lm"] == pytest.approx(float(cross_entropy(logits.flatten(0, 1), labels)), abs=1e-5)


def test_text_trains_a_pruned_student_that_generates(job, tmp_path):
    text = tmp_path / "my notes (é), v2.txt"
    text.write_text("the cat sat on the mat.\n" * 200)
    keys = {"student.path": None, "student.prune.num_layers": 2, "student.prune.hidden_size": 32, "data.path": text}
    run = run_train(tmp_path / "out [1]", job, keys, {"trainer.max_steps": 20, "student.prune.refit": False})

    before, *_, after = (row["val_kd_logits"] for row in rows(run, "val"))
    assert after < 0.5 * before
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "hf")
    prompt = transformers.AutoTokenizer.from_pretrained(run / "hf")("the cat", return_tensors="pt")
    assert model.generate(**prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 10)
    assert (model.config.num_hidden_layers, model.config.hidden_size) == (2, 32)


def test_after_prepare_a_run_adds_nothing_to_the_cache(job, tmp_path):
    keys = {"cache_dir": tmp_path / "cache", "trainer.max_steps": 1}
    assert prepare.main(arguments(job, keys, {"pairs": None, "teacher.logits": tmp_path / "not yet"})) == 0
    prepared = sorted((tmp_path / "cache").rglob("*"))
    run_train(tmp_path / "run", job, keys)
    assert sorted((tmp_path / "cache").rglob("*")) == prepared
