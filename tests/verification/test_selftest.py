import json
import re
import socket
import traceback
from pathlib import Path

import pytest

from nemo_kd import selftest
from nemo_kd.jobs import starting
from nemo_kd.portable import versions
from nemo_kd.verification import formulas
from nemo_kd.verification.findings import failure, public
from nemo_kd.verification.machine import describe_machine

pytestmark = pytest.mark.stack
SECRET = "correct horse battery"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def findings():
    """Of the last selftest, which has left one file."""
    (file,) = Path().glob("nemo_kd_selftest_*.json")
    found = json.loads(file.read_text())
    file.unlink()
    return found


def test_selftest_prints_a_line_a_case_and_notices_a_wrong_result(capsys, monkeypatch):
    assert selftest.main(["--only", "selective"]) == 0
    printed = capsys.readouterr().out
    assert "ok    selective recompute" in printed
    assert re.search(r"(?s)megatron-core 0\.15.*CPU: \d+ x .*GPU: .*For a bug report, attach ", printed)
    first, *_ = findings()["cases"]
    assert (first["name"], first["passed"]) == ("selective recompute", True) and 0 < first["gradients"] < 1e-4
    distance = formulas.distance
    monkeypatch.setattr(formulas, "distance", lambda *args: 1.001 * distance(*args))
    assert selftest.main(["--only", "selective"]) == 1
    assert "FAIL  selective recompute" in capsys.readouterr().out
    first, *_ = findings()["cases"]
    assert not first["passed"] and first["losses"] > 1e-4 and "is off by" in first["error"]


def _fit_with_a_wrong_gradient(rank, *job):
    """That of one tensor is 5% too large, which the losses don't show."""
    from nemo_kd.jobs.train.loop import Loop

    def spoil(loop, trainer, model):
        model.core_module.decoder.layers[2].mlp.linear_fc2.weight.register_hook(lambda gradient: 1.05 * gradient)

    Loop.on_fit_start = spoil
    return starting._on_a_rank(rank, *job)


def _fit_without_master_weights(rank, *job):
    """Resuming takes them from the rounded weights."""
    from nemo_kd.jobs.train.loop import Loop

    start = Loop.on_train_start
    Loop.on_train_start = lambda *args: (start(*args), args[1].optimizers[0].mcore_optimizer.reload_model_params())
    return starting._on_a_rank(rank, *job)


@pytest.mark.parametrize(
    ("case", "fit", "named"),
    [
        ("bf16, one rank", _fit_with_a_wrong_gradient, "layers.2.mlp.down_proj"),
        ("bf16, resumed, DP", _fit_without_master_weights, "beside an unbroken run"),
    ],
)
def test_selftest_tells_an_error_from_the_rounding_of_bf16(capsys, monkeypatch, case, fit, named):
    monkeypatch.setattr(starting, "_on_a_rank", fit)
    assert selftest.main(["--only", case]) == 1
    assert named in capsys.readouterr().out


def test_selftest_names_a_fast_path_that_gave_way(capsys, monkeypatch, tmp_path):
    """Here, for want of a compiler. Both ranks find that, and it is said once."""
    monkeypatch.setenv("NEMO_KD_COMPILE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert selftest.main(["--cpu", "--only", "JSD"]) == 0
    assert capsys.readouterr().out.count("The loss runs uncompiled, which is slower. Compiling it failed") == 1
    (slow_path,) = findings()["slow_paths"]
    assert "The loss runs uncompiled" in slow_path and "/" not in slow_path


@pytest.mark.simulated_gpu(1)
def test_on_a_gpu_it_gives_the_speed_and_the_memory_beside_the_plan():
    assert selftest.main(["--only", "speed and memory"]) == 0
    found = findings()
    (run,) = found["cases"]
    assert found["version"] == 1 and "sm_" in found["machine"]["GPU"] and "NCCL" in found["machine"]["CUDA"]
    assert (run["device"], run["shape"]["precision"]) == ("gpu", "bf16") and run["mfu"] > 0
    assert run["planned_gb"] == pytest.approx(run["peak_gb"], rel=0.1)


def _fail_with_private_words(rank, work, inputs, *_):
    (file,) = Path().glob("nemo_kd_selftest_*.json")
    assert json.loads(file.read_text())["cases"][0]["error"] == "unfinished"  # as a job that is killed now leaves it
    raise OSError(f"'{inputs.config.out_dir}' as {SECRET} on {socket.gethostname()}, 10.1.2.3:80 and [fe80::1]:80")


def test_a_crash_is_in_the_file_without_a_path_or_a_secret(monkeypatch):
    monkeypatch.setenv("INNOCENT", SECRET)
    monkeypatch.setattr(starting, "_on_a_rank", _fail_with_private_words)
    assert selftest.main(["--cpu", "--only", "bf16, one rank"]) == 1
    found = findings()
    (case,) = found["cases"]
    assert case["error"] == "OSError: '<removed>' as <removed> on <removed>, <removed>:80 and [<removed>]:80"
    assert re.fullmatch(r"test_selftest.py:\d+ _fail_with_private_words", case["calls"][-1])
    assert "/" not in json.dumps(found)


def test_releases_that_are_refused_are_in_the_file_too(monkeypatch):
    monkeypatch.setitem(versions.SUPPORTED, "torch", "<1")
    assert selftest.main(["--cpu"]) == 2
    found = findings()
    assert found["cases"] == [] and "supports torch<1" in found["ended_by"]["error"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("no file ~/models/a.bin (errno 2)", "no file <removed> (errno 2)"),
        ("see runs/my run", "see <removed> run"),
        ("No such file: '/home/Ada Lovelace/tmp 1/x'.", "No such file: '<removed>'."),
        ("proxy=http://bob:hunter2@proxy:3128 refused", "proxy=<removed> refused"),
        ("[gpu17.hpc.example]:29500, gpu17:12:34 NCCL WARN", "[<removed>]:29500, <removed>:12:34 NCCL WARN"),
        ("fe80::1a2b:3c4d%ib0<4000> in c10d::Work, at 12:30:01", "<removed>%ib0<4000> in c10d::Work, at 12:30:01"),
        ("torchinductor_ada in /data/Top Secret Project/tmp/x", "torchinductor_<removed> in <removed>"),
        ("CUDA 13.0.1 is off by 1.5e-03 at layers.2.mlp", "CUDA 13.0.1 is off by 1.5e-03 at layers.2.mlp"),
    ],
)
def test_what_is_left_of_a_message(text, kept, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu17.hpc")
    monkeypatch.setenv("USER", "ada")
    monkeypatch.setenv("HOME", "/data/Top Secret Project")
    assert public(text) == kept


def test_the_first_of_chained_errors_is_kept():
    try:
        raise RuntimeError("wrapper\n  with details") from OSError("no libcudnn.so.9")
    except RuntimeError:
        found = failure(traceback.format_exc())
    assert re.fullmatch(r"(?s)OSError: no libcudnn.so.9\n.*RuntimeError: wrapper\n  with details", found["error"])


def test_a_library_that_raises_is_described_by_its_error(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.nccl.version", lambda: {}["cuDNN version incompatibility"])
    assert describe_machine()["CUDA"] == "unknown: 'cuDNN version incompatibility'"
