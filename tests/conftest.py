import contextlib
import gc
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

# For tiny models, threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With torch imported, a full collection walks a million objects.
gc.set_threshold(50_000)

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Before its fixtures, so that a test gets the same random weights on every run."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    """Public files that upstream code wrote. They live outside the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the public test files in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def build_case(shared_data, tmp_path, monkeypatch):
    """Writes a case of `shared/data/inputs`, and gives its folder, the model as it was meant, and its keys."""
    monkeypatch.chdir(tmp_path)

    def build(number):
        (case,) = (shared_data / "inputs").glob(f"{number}_*")
        model = runpy.run_path(str(case.parent / "build.py"))["build"](case, tmp_path / "case")
        keys = (case / "keys.txt").read_text().split() if (case / "keys.txt").exists() else []
        return tmp_path / "case", model.eval(), dict(key.split("=") for key in keys)

    return build


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Keeps tests out of the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEMO_KD_CACHE", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def device(request):
    """The marker `simulated_gpu(count)` gives a test so many GPUs: real ones if there are enough, else simulated.

    Without a count, they are always simulated.
    """
    marker = request.node.get_closest_marker("simulated_gpu")
    with contextlib.ExitStack() as stack:
        if marker:
            import torch

            from tests.simulation import simulated_gpus

            if torch.cuda.device_count() < (marker.args or [math.inf])[0]:
                stack.enter_context(simulated_gpus())
        yield


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    from tests.training_runs import tiny_job

    return tiny_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="session")
def finished(job, tmp_path_factory):
    """`job`, run without a break on one rank. Copy it before changing it."""
    from tests.training_runs import run_train

    keys = {"checkpoint.keep_every": 3, "log.tensorboard": True}
    return run_train(tmp_path_factory.mktemp("finished") / "run", job, keys)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture(scope="session")
def slurm():
    from tests.slurm import running_slurm

    with running_slurm() as environment:
        yield environment
