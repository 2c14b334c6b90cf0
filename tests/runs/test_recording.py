"""`record`, and training from what it stored."""

import shutil

import pytest
import torch

from nemo_kd import record
from nemo_kd.losses import Head, fused_head
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.targets import Targets
from nemo_kd.verification.inputs import write_rows
from tests.tiny import tiny_hf, tiny_tokenizer
from tests.training_runs import also_on_gpus, assert_same_run, on_this_machine, rows, run_train

PLAIN = {"pairs": None, "trainer.max_steps": 3}
NO_TEACHER = {"teacher.path": None}


def run_record(folder, *keys, status=0):
    assert record.main(on_this_machine(*keys, {"teacher.logits": folder, "student.path": None})) == status
    return {"teacher.logits": folder}


@pytest.fixture(scope="module")
def draws(job, tmp_path_factory):
    return run_record(tmp_path_factory.mktemp("draws") / "logits", job, PLAIN, {"record.shard_size": 8})


@pytest.mark.parametrize("key", ["student.lora.rank=2", "student.quantize=int8", "student.prune.num_layers=1"])
def test_a_key_for_the_student_is_refused(job, tmp_path, capsys, key):
    keys = [f"{name}={job[name]}" for name in ("teacher.path", "data.path")]
    assert record.main([*keys, f"teacher.logits={tmp_path}", key]) == 2
    assert f"{key.partition('=')[0]} has no effect on `record`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "said"), [("student.pth=x", "Did you mean student.path?"), ("loss._target_=no.Such", "can't be used")]
)
def test_a_mistake_is_named_once_before_anything_is_recorded(job, tmp_path, capsys, key, said):
    keys = [f"{name}={job[name]}" for name in ("teacher.path", "data.path")]
    assert record.main([*keys, f"teacher.logits={tmp_path / 'logits'}", key]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and not (tmp_path / "logits").exists()


def test_the_mean_of_sampled_gradients_converges_to_the_full_one():
    generator = torch.Generator().manual_seed(0)
    teacher, student = 2 * torch.randn(2, 1, 50, generator=generator)

    def errors(count):
        logits = student.repeat(count, 1).requires_grad_()
        offsets = torch.rand(count, generator=generator)
        drawn = Recorded.of(teacher.repeat(count, 1), torch.zeros(count).long(), 4, 1.0, offsets)
        loss = fused_head(Head(logits, torch.eye(50)), Targets(recorded=drawn)).loss
        loss.backward()
        t, s = teacher.softmax(-1), student.softmax(-1)
        return (logits.grad.mean(0) - (s - t)).norm().item(), abs(loss / count - (t * (t / s).log()).sum()).item()

    (few, _), (many, in_value) = errors(16), errors(40_000)
    assert many < few / 15 and many < 0.003 and in_value < 0.01


@pytest.mark.stack
@pytest.mark.parametrize(
    ("k", "recorded_at", "trained_at", "loss"),
    [
        (999, {"parallel.cp": 2, "trainer.devices": 4}, {"parallel.pp": 2, "data.micro_batch_size": 1}, {}),
        (7, {"parallel.tp": 2, "parallel.sp": True}, {"parallel.cp": 2}, {"loss": "jsd", "loss.temperature": 2}),
        (7, {"parallel.pp": 2, "parallel.vpp": 2}, {"parallel.tp": 2}, {"loss": "reverse_kl", "balancer.alpha": 0.5}),
    ],
)
def test_top_k_gives_the_online_run(job, tmp_path, k, recorded_at, trained_at, loss):
    logits = run_record(tmp_path / "logits", job, PLAIN, loss, recorded_at, {"record.kind": "top_k", "record.k": k})
    online = run_train(tmp_path / "online", job, PLAIN, loss, {"seed": 5, "loss.top_k": k if k < 50 else None})
    recorded = run_train(tmp_path / "run", job, PLAIN, loss, logits, trained_at, NO_TEACHER, {"seed": 5})
    assert_same_run(recorded, online, tolerance=2e-3, without=["val_kl"] * (k < 50))
    estimate, exact = (rows(run, "val")[-1].get("val_kl") for run in (recorded, online))
    assert estimate is None if "loss.temperature" in loss else 0 < estimate < exact + 2e-3


@pytest.mark.stack
@also_on_gpus(4)
def test_draws_estimate_the_online_run_in_any_layout(job, draws, tmp_path):
    online = run_train(tmp_path / "online", job, PLAIN)
    one = run_train(tmp_path / "one", job, PLAIN, draws, NO_TEACHER)
    assert rows(one)[0]["loss"] == pytest.approx(rows(online)[0]["loss"], rel=0.03)
    again = run_record(
        tmp_path / "logits", job, PLAIN, {"parallel.cp": 2, "trainer.devices": 4, "record.shard_size": 8}
    )
    assert_same_run(run_train(tmp_path / "two", job, PLAIN, again, {"parallel.tp": 2}), one, tolerance=1e-3)


@pytest.mark.stack
def test_recording_goes_on_where_it_stopped(job, draws, tmp_path, capsys):
    folder = shutil.copytree(draws["teacher.logits"], tmp_path / "logits")
    first, second = (folder / f"shard_00000{index}.safetensors" for index in (0, 1))
    written, content = first.stat().st_mtime_ns, second.read_bytes()
    second.unlink()
    run_train(tmp_path / "run", job, PLAIN, {"teacher.logits": folder}, status=2)
    assert "lacks 1 file(s)" in capsys.readouterr().err
    run_record(folder, job, PLAIN, {"record.shard_size": 8, "record.k": 9}, status=2)
    assert "begun with another k" in capsys.readouterr().err
    other = tiny_hf(tmp_path / "other", hidden_size=40, num_hidden_layers=3)
    run_record(folder, job, PLAIN, {"record.shard_size": 8, "teacher.path": other}, status=2)
    assert "was not recorded from teacher.path" in capsys.readouterr().err
    copy = shutil.copytree(job["teacher.path"], tmp_path / "copy", copy_function=shutil.copyfile)
    run_record(folder, job, PLAIN, {"record.shard_size": 8, "teacher.path": copy})
    assert (first.stat().st_mtime_ns, second.read_bytes()) == (written, content)

    for shard in folder.glob("shard_*"):
        shard.write_bytes(shard.read_bytes()[:-5] + b"wrong")
    run_train(tmp_path / "run", job, PLAIN, {"teacher.logits": folder}, status=2)
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.stack
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pairs": "final"}, "holds no hidden states"),
        ({"loss": "jsd"}, "only loss=forward_kl"),
        ({"loss.temperature": 2}, "only loss.temperature=1"),
        ({"loss.top_k": 5}, "loss.top_k"),
        ({"record.k": 5}, "record.k=50"),
        ({"data.seq_length": 8}, "recorded from other data"),
        ("data", "recorded from other data"),
        ("tokenizer", "token"),
    ],
)
def test_what_a_recording_cannot_serve(job, draws, tmp_path, capsys, keys, message):
    if keys == "data":
        write_rows(tmp_path / "rows.jsonl", [16, 3, 9, 14, 5, 12, 2, 7] * 5, seed=2)
        keys = {"data.path": tmp_path / "rows.jsonl"}
    elif keys == "tokenizer":
        keys = {"student.path": tiny_hf(tmp_path / "student", vocab_size=60)}
        tiny_tokenizer(60).save_pretrained(tmp_path / "student")
    run_train(tmp_path / "run", job, PLAIN, draws, NO_TEACHER, keys, status=2)
    assert message in capsys.readouterr().err


@pytest.mark.stack
def test_ids_above_131072_survive(job, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "vocab_size": 140_000}
    models = {
        f"{role}.path": tiny_hf(tmp_path / role, seed=len(role) + at, **sizes)
        for at, role in enumerate(("teacher", "student"))
    }
    for file in tmp_path.glob("*/*token*"):
        file.unlink()
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [139999, 131073, 5, 135000]}\n')
    keys = PLAIN | models | {"data.path": tmp_path / "rows.jsonl", "data.val_fraction": 0, "trainer.max_steps": 1}
    logits = run_record(tmp_path / "logits", job, keys, {"record.kind": "top_k", "record.k": 200})
    online = run_train(tmp_path / "online", job, keys, {"loss.top_k": 200})
    assert_same_run(run_train(tmp_path / "run", job, keys, logits, NO_TEACHER), online, tolerance=1e-3)
