"""`nemo_kd.run`."""

import os
import signal
import subprocess
import sys
import threading

import pytest

import nemo_kd
from nemo_kd.runs.folder import RunFolder
from tests.training_runs import assert_same_run, on_this_machine, rows, wait_for

pytestmark = pytest.mark.stack


def test_the_package_shows_its_names_without_loading_them():
    code = "import sys, nemo_kd; print(*dir(nemo_kd), nemo_kd.__version__, nemo_kd.run and 'torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert {"run", "distill", "recipes", "UserError"} < set(printed)
    assert printed[-2:] == [nemo_kd.__version__, "False"]


def test_it_is_train_and_its_callbacks_see_each_step(job, finished, tmp_path, capsys):
    import lightning.pytorch as pl

    class Watch(pl.Callback):
        def __init__(self):
            self.losses, self.kls = [], []

        def on_train_batch_end(self, trainer, *_):
            self.losses.append(float(trainer.callback_metrics["loss"]))
            self.lock = threading.Lock()

        def on_validation_end(self, trainer, _):
            self.kls.append(float(trainer.callback_metrics["val_kl"]))

    keys, watch = on_this_machine(job, {"out_dir": tmp_path / "run"}), Watch()
    result = nemo_kd.run(*keys, callbacks=[watch])
    assert (result.out_dir, result.model, result.step) == (tmp_path / "run", tmp_path / "run/hf", 6)
    assert result.metrics == rows(result.out_dir, "val")[-1]
    assert_same_run(result.out_dir, finished)
    assert watch.losses == pytest.approx([row["loss"] for row in rows(finished)], abs=1e-4)
    assert watch.kls == pytest.approx([row["val_kl"] for row in rows(finished, "val")], abs=1e-4)
    assert "Watch.lock can't be pickled" in capsys.readouterr().err
    assert nemo_kd.run(*keys) == result


def test_early_stopping_ends_every_rank_and_exports(job, tmp_path):
    import lightning.pytorch as pl

    early = pl.callbacks.EarlyStopping("val_kl", min_delta=100, patience=2)
    keys = on_this_machine(job, {"out_dir": tmp_path / "run", "trainer.val_check_interval": 2, "parallel.pp": 2})
    result = nemo_kd.run(*keys, callbacks=[early])
    assert (result.step, result.metrics["step"], result.model.name, early.wait_count) == (4, 4, "hf", 2)
    exported = (result.model / "model.safetensors").read_bytes()
    assert nemo_kd.run(*keys, callbacks=[early]) == result
    assert (result.model / "model.safetensors").read_bytes() == exported
    assert nemo_kd.run(*keys, "trainer.max_steps=7").step == 7
    at_once = pl.callbacks.EarlyStopping("val_kl", stopping_threshold=100)
    assert nemo_kd.run(*on_this_machine(job, {"out_dir": tmp_path / "other"}), callbacks=[at_once]).step == 1


def test_an_interrupt_saves_and_is_passed_on(job, tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt():
        wait_for(lambda: rows(tmp_path / "run"))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        nemo_kd.run(*on_this_machine(job, {"out_dir": tmp_path / "run", "trainer.max_steps": 10_000}))
    assert RunFolder(tmp_path / "run").steps() == [len(rows(tmp_path / "run"))]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optim.rl=1"], "Did you mean optim.lr"),
        ([["seed=1"]], "Unpack a list"),
        (["--nothing"], "not arguments of `train`"),
        (["-m", "seed=1,2"], "in a loop"),
        (["dry_run=true"], "for a dry run"),
    ],
)
def test_mistakes_are_raised(overrides, message):
    with pytest.raises(nemo_kd.UserError, match=message):
        nemo_kd.run(*overrides)


CELL = """
import lightning.pytorch as pl, nemo_kd

class Count(pl.Callback):
    steps = 0
    def on_train_batch_end(self, *_):
        self.steps += 1

count = Count()
result = nemo_kd.run(*{keys}, callbacks=[count])
print("RESULT", result.step, count.steps)
"""


@pytest.mark.exhaustive
def test_from_standard_input(job, finished, tmp_path):
    code = CELL.format(keys=on_this_machine(job, {"out_dir": "run"}))
    result = subprocess.run([sys.executable, "-"], input=code, capture_output=True, text=True, cwd=tmp_path)
    assert "RESULT 6 6" in result.stdout, result.stderr
    assert_same_run(tmp_path / "run", finished)


@pytest.mark.exhaustive
def test_twice_in_a_jupyter_kernel(job, finished, tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "jupyter"))
    kernel = KernelManager(ip="127.0.0.1")
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for name in ("first", "second"):
            outputs = []
            cell = CELL.format(keys=on_this_machine(job, {"out_dir": name}))
            reply = client.execute_interactive(cell, output_hook=outputs.append, timeout=300)["content"]
            assert reply["status"] == "ok", reply
            shown = "".join(output["content"].get("text", "") for output in outputs)
            assert "RESULT 6 6" in shown and "Validating, batch 1 of" in shown and "Traceback" not in shown
            assert_same_run(tmp_path / name, finished)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
